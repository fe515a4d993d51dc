"""`export --into`: a correction from PyTorch, in the user's own file."""

import onnx
import onnx.parser
import onnx_ir as ir
import pytest
import timm
import torch
import torchvision
from torch import nn

import iid_correct
from iid_correct import InputError
from iid_correct.onnx_graph import io as onnx_io
from iid_correct.onnx_graph.session import OnnxClassifier
from tests.helpers import build_small_cnn, make_random_correction, make_random_images
from tests.onnx_files import (
    FromChannelsLast,
    export_float16,
    export_onnx,
    list_float_convolutions,
    quantize_onnx,
)

INPUTS = make_random_images(7, 32, seed=5) * 4 - 2


@pytest.fixture
def cnn_model():
    return build_small_cnn().requires_grad_(False)


@pytest.fixture
def correction(cnn_model):
    return make_random_correction(cnn_model, ["2"], 32)


def predict_hooked(correction, model, inputs=INPUTS):
    with torch.no_grad(), correction.attach(model):
        return model(inputs)


def read_interface(path):
    model = onnx.load(path, load_external_data=False)
    graph, opsets = model.graph, {opset.domain: opset.version for opset in model.opset_import}
    return graph.input, graph.output, opsets, model.ir_version, model.metadata_props


def build_resnet():
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, num_classes=5)
    return model, ["maxpool", "layer2"]


MODELS = {
    "cnn": build_resnet,
    "vit": lambda: (timm.create_model("deit_tiny_patch16_224", img_size=32, depth=2), ["blocks.0"]),
}


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.slow
def test_patched_file_keeps_interface_for_both_exporters(kind, dynamo, tmp_path):
    torch.manual_seed(0)
    model, layers = MODELS[kind]()
    served = export_onnx(model, tmp_path / "served.onnx", 32, dynamo=dynamo)
    proto = onnx.load(served, load_external_data=False)
    onnx.helper.set_model_props(proto, {"team": "vision"})
    onnx.save(proto, served)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    correction, path = make_random_correction(model, layers, 32), tmp_path / "out.onnx"
    iid_correct.export(correction, model, path, into=served)
    expected = predict_hooked(correction, model)
    assert not expected.allclose(model(INPUTS), atol=0.01)
    torch.testing.assert_close(OnnxClassifier(path)(INPUTS), expected, atol=1e-3, rtol=0)
    assert read_interface(path) == read_interface(served)
    assert {entry: entry.read_bytes() for entry in tmp_path.iterdir() if entry != path} == before
    onnx.checker.check_model(path, full_check=True)


def test_patched_file_keeps_nhwc_fixed_batch_and_softmax(cnn_model, correction, tmp_path):
    wrapped = nn.Sequential(FromChannelsLast(), cnn_model, nn.Softmax(1))
    served = export_onnx(wrapped, tmp_path / "served.onnx", 32, batch=3, channels_last=True)
    iid_correct.export(correction, cnn_model, path := tmp_path / "out.onnx", into=served)
    torch.testing.assert_close(
        OnnxClassifier(path)(INPUTS), predict_hooked(correction, cnn_model).softmax(1)
    )
    assert read_interface(path) == read_interface(served)


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_patched_file_keeps_low_precision(
    precision, corrected, chess_model, chess_directory, watermarked_inputs, tmp_path
):
    served, path = tmp_path / "served.onnx", tmp_path / "out.onnx"
    if precision == "float16":
        export_float16(chess_model, served, 85)
    else:
        quantize_onnx(
            export_onnx(chess_model, tmp_path / "float.onnx", 85), served, watermarked_inputs
        )
    result = iid_correct.export(
        corrected, chess_model, path, chess_directory / "images", into=served
    )
    assert result.precision == precision
    onnx.checker.check_model(path, full_check=True)
    expected = predict_hooked(corrected, chess_model, watermarked_inputs).argmax(1)
    before, after = (
        (OnnxClassifier(entry)(watermarked_inputs).argmax(1) == expected).float()
        for entry in (served, path)
    )
    assert after.mean() > 0.95 > before.mean() + 0.1
    if precision == "int8":
        floats = list_float_convolutions(path, tmp_path / "optimised.onnx")
        assert [name.partition("/")[0] for name in floats] == ["iid_correct"] * 2 * len(
            corrected.operators
        )


def test_subgraph_reads_corrected_tensor(cnn_model, correction, tmp_path):
    graph = ir.load(served := export_onnx(cnn_model, tmp_path / "served.onnx", 32))
    relu = next(node for node in graph.graph if node.op_type == "Relu")
    [(reader, _)] = relu.outputs[0].uses()

    def build_branch(name):
        node = ir.node("Identity", relu.outputs, outputs=[ir.val(name, ir.DataType.FLOAT)])
        return ir.Graph([], node.outputs, nodes=[node], name=name)

    condition = ir.node("Constant", [], {"value": ir.tensor(True)}, outputs=[ir.val("yes")])
    branches = {"then_branch": build_branch("then"), "else_branch": build_branch("else")}
    choice = ir.node("If", condition.outputs, branches, outputs=[ir.val("chosen")])
    relu.append([condition, choice])
    reader.replace_input_with(0, choice.outputs[0])
    ir.save(graph, served)
    iid_correct.export(correction, cnn_model, path := tmp_path / "out.onnx", into=served)
    torch.testing.assert_close(OnnxClassifier(path)(INPUTS), predict_hooked(correction, cnn_model))


@pytest.mark.parametrize("how", ["patched", "traced with its hook", "traced with dynamo"])
def test_corrected_file_cannot_be_patched_again(how, cnn_model, correction, tmp_path):
    once = tmp_path / "once.onnx"
    if how == "patched":
        iid_correct.export(
            correction, cnn_model, once, into=export_onnx(cnn_model, tmp_path / "m.onnx", 32)
        )
    else:
        with correction.attach(cnn_model):
            export_onnx(cnn_model, once, 32, dynamo="dynamo" in how)
    torch.testing.assert_close(OnnxClassifier(once)(INPUTS), predict_hooked(correction, cnn_model))
    with pytest.raises(InputError, match="already contains a correction"):
        iid_correct.export(correction, cnn_model, tmp_path / "twice.onnx", into=once)
    assert not (tmp_path / "twice.onnx").exists()


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "efficientnet_b0", "seresnet18"])
def test_squeeze_excitation_is_not_detected_as_correction(name, tmp_path):
    served = export_onnx(timm.create_model(name), tmp_path / "m.onnx", 32)
    assert iid_correct.load_model(str(served))(INPUTS).shape == (7, 1000)


def test_file_with_other_weights_is_rejected(cnn_model, correction, tmp_path):
    served = export_onnx(build_small_cnn(seed=1), tmp_path / "served.onnx", 32)
    with pytest.raises(InputError, match="export of the same weights"):
        iid_correct.export(correction, cnn_model, tmp_path / "out.onnx", into=served)


def test_layer_is_matched_by_values_not_name(tmp_path):
    torch.manual_seed(0)
    same = [node for _ in range(3) for node in (nn.Conv2d(6, 6, 1), nn.ReLU())]
    model = nn.Sequential(nn.Conv2d(3, 6, 1), *same, *build_small_cnn()[3:]).eval()
    graph = ir.load(served := export_onnx(model, tmp_path / "served.onnx", 32))
    first, second, _ = [node.outputs[0] for node in graph.graph if node.op_type == "Relu"][:3]
    first.name, second.name = second.name, first.name
    ir.save(graph, served)
    correction = make_random_correction(model, ["2"], 32)
    iid_correct.export(correction, model, path := tmp_path / "out.onnx", into=served)
    torch.testing.assert_close(OnnxClassifier(path)(INPUTS), predict_hooked(correction, model))


def test_folded_layer_is_rejected(cnn_model, tmp_path):
    cnn_model[1].running_var.fill_(0.2)
    served = export_onnx(cnn_model, tmp_path / "served.onnx", 32)
    with pytest.raises(InputError, match=r"No tensor .* layer 0"):
        iid_correct.export(
            make_random_correction(cnn_model, ["0"], 32),
            cnn_model,
            tmp_path / "o.onnx",
            into=served,
        )


def test_input_file_is_never_overwritten(cnn_model, correction, tmp_path):
    before = (served := export_onnx(cnn_model, tmp_path / "served.onnx", 32)).read_bytes()
    (link := tmp_path / "link").symlink_to(tmp_path)
    for path in served, link / "served.onnx":
        with pytest.raises(InputError, match=r"such as .*served-corrected\.onnx"):
            iid_correct.export(correction, cnn_model, path, into=served)
    assert served.read_bytes() == before


def test_large_export_writes_separate_data_file(cnn_model, correction, tmp_path, monkeypatch):
    served = export_onnx(cnn_model, tmp_path / "served.onnx", 32, dynamo=True)
    weights = (tmp_path / "served.onnx.data").read_bytes()
    monkeypatch.setattr(onnx_io, "MAX_SINGLE_FILE_BYTES", 100)
    sizes = set()
    for _ in range(2):
        iid_correct.export(correction, cnn_model, path := tmp_path / "out.onnx", into=served)
        sizes.add((tmp_path / "out.onnx.data").stat().st_size)
    assert len(sizes) == 1
    assert (tmp_path / "served.onnx.data").read_bytes() == weights
    (tmp_path / "served.onnx.data").unlink()
    torch.testing.assert_close(OnnxClassifier(path)(INPUTS), predict_hooked(correction, cnn_model))
    with pytest.raises(InputError, match=r"served\.onnx\.data, which is missing"):
        iid_correct.export(correction, cnn_model, path, into=served)


def test_openvino_runs_patched_file(
    corrected, chess_model, chess_directory, watermarked_inputs, tmp_path
):
    from openvino import Core

    served, path = export_onnx(chess_model, tmp_path / "served.onnx", 85), tmp_path / "out.onnx"
    iid_correct.export(
        corrected, chess_model, path, chess_directory / "images", into=served, monitor=True
    )
    compiled = Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    expected = predict_hooked(corrected, chess_model, watermarked_inputs)
    assert not expected.allclose(chess_model(watermarked_inputs), atol=0.1)
    logits = torch.from_numpy(compiled(watermarked_inputs.numpy())[0])
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
