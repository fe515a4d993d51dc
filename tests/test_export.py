from dataclasses import replace

import onnx
import pytest
import timm
import torch
import torchvision
from torch import nn

import iid_correct
from iid_correct import InputError
from iid_correct.exporters import insertion
from iid_correct.models.outputs import extract_output_tensor
from iid_correct.onnx_graph.session import OnnxClassifier
from tests.helpers import build_small_cnn, make_random_correction, make_random_images

FLOAT = onnx.TensorProto.FLOAT


def build_hugging_face_vit():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=2, image_size=32, patch_size=8)
    model = transformers.ViTForImageClassification(config)
    return model, [
        name for name, module in model.named_modules() if type(module).__name__ == "ViTLayer"
    ][:1]


MODELS = {
    "cnn": lambda: (torchvision.models.resnet18(num_classes=5), ["layer1", "layer3.0"]),
    "vit": lambda: (timm.create_model("deit_tiny_patch16_224", img_size=32, depth=2), ["blocks.0"]),
    "hf": build_hugging_face_vit,
    "signed": lambda: (build_small_cnn(), ["1", "6"]),
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.slow
def test_exported_file_matches_hook_at_any_batch_size(kind, tmp_path):
    torch.manual_seed(0)
    model, layers = MODELS[kind]()
    correction, path = make_random_correction(model.eval(), layers, 32), tmp_path / "m.onnx"
    assert iid_correct.export(correction, model, path).max_difference < 1e-3
    inputs, classifier = make_random_images(7, 32, seed=5) * 4 - 2, OnnxClassifier(path)
    original = extract_output_tensor(model(inputs))
    with correction.attach(model):
        hooked = extract_output_tensor(model(inputs))
    assert (hooked - original).abs().max() > 0.01
    for batch in (1, 7):
        torch.testing.assert_close(classifier(inputs[:batch]), hooked[:batch], atol=1e-3, rtol=0)

    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    assert not any(text in path.read_bytes() for text in (b"site-packages", b"helpers.py"))


def test_original_export_of_hooked_model_is_uncorrected(tmp_path):
    model, inputs = build_small_cnn(), make_random_images(3, 24)
    correction, expected = make_random_correction(model, ["2"], 24), model(inputs)
    with correction.attach(model):
        iid_correct.export(correction, model, tmp_path / "m.onnx", original=True)
    torch.testing.assert_close(OnnxClassifier(tmp_path / "m.onnx")(inputs), expected)


def test_failed_verification_keeps_existing_file(corrected, chess_model, tmp_path, monkeypatch):
    insert_operator = insertion._insert_operator

    def insert_halved_operator(operator, *rest):
        return insert_operator(replace(operator, shifts=operator.shifts / 2), *rest)

    monkeypatch.setattr(insertion, "_insert_operator", insert_halved_operator)
    (path := tmp_path / "m.onnx").write_bytes(b"earlier")
    with pytest.raises(InputError, match="differs from the hooked model"):
        iid_correct.export(
            corrected, chess_model, path
        )  # With no images, it opens the gates itself.
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_untraceable_model_gives_one_line_error(tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else 2 * x

    model = build_small_cnn().append(Branching())
    with pytest.raises(InputError, match="cannot export this model") as caught:
        iid_correct.export(make_random_correction(model, ["2"], 24), model, tmp_path / "m.onnx")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(("opset", "ir_version"), [(13, 7), (17, 8), (None, 8), (21, 10)])
def test_export_uses_requested_opset_with_oldest_ir_version(opset, ir_version, tmp_path):
    model, inputs = build_small_cnn(), make_random_images(3, 24)
    correction, path = make_random_correction(model, ["2"], 24), tmp_path / "m.onnx"
    iid_correct.export(correction, model, path, opset=opset)
    written = onnx.load(path)
    assert [opset.version for opset in written.opset_import] == [opset or 18]
    assert written.ir_version == ir_version
    onnx.checker.check_model(path, full_check=True)
    with correction.attach(model):
        torch.testing.assert_close(OnnxClassifier(path)(inputs), model(inputs))


def test_fp16_export_keeps_float32_interface(corrected, chess_model, watermarked_inputs, tmp_path):
    iid_correct.export(corrected, chess_model, path := tmp_path / "m.onnx", fp16=True)
    graph = onnx.load(path).graph
    assert {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)} == {FLOAT}
    assert FLOAT not in {value.data_type for value in graph.initializer}
    with corrected.attach(chess_model):
        torch.testing.assert_close(
            OnnxClassifier(path)(watermarked_inputs),
            chess_model(watermarked_inputs),
            atol=0.25,
            rtol=0,
        )
