"""A model of which the user has only the ONNX file."""

import json

import onnx
import onnx_ir as ir
import pytest
import timm
import torch
from torch import nn

import iid_correct
from iid_correct import InputError
from iid_correct.activations.layer_selection import find_block_layers
from iid_correct.onnx_graph.session import OnnxClassifier
from tests.helpers import (
    CHESS_OPTIONS,
    PREPROCESSING_ARGUMENTS,
    build_small_cnn,
    create_test_runner,
    make_random_correction,
    make_random_images,
)
from tests.onnx_files import FromChannelsLast, export_float16, export_onnx, quantize_onnx


def export_nhwc_fixed_batch(model, path):
    wrapped = nn.Sequential(FromChannelsLast(), model, nn.Softmax(1))
    return export_onnx(wrapped, path, 85, batch=4, channels_last=True)


@pytest.mark.parametrize("kind", ["dynamo", "fp16", "int8", "NHWC, fixed batch, probabilities"])
@pytest.mark.slow
def test_commands_correct_onnx_file_without_source_model(
    kind, run_cli, chess_model, chess_directory, watermarked_inputs, tmp_path
):
    served = tmp_path / "served.onnx"
    {
        "dynamo": lambda: export_onnx(chess_model, served, 85, dynamo=True, verbose=False),
        "fp16": lambda: export_float16(chess_model, served, 85),
        "int8": lambda: quantize_onnx(
            export_onnx(chess_model, tmp_path / "f.onnx", 85), served, watermarked_inputs
        ),
    }.get(kind, lambda: export_nhwc_fixed_batch(chess_model, served))()
    overlay = ("--overlay", chess_directory / "watermark.png")
    learned = run_cli(
        "learn",
        served.name,
        chess_directory / "images",
        *PREPROCESSING_ARGUMENTS,
        *overlay,
        "--concepts",
        8,
    )
    assert learned.exit_code == 0, learned.stderr
    assert ("has no gradients" in learned.stderr) == (kind == "int8")
    assert "served-corrected.onnx" in run_cli("export", "served.onnx").stderr
    assert run_cli("export", "out.onnx").exit_code == 0
    before, after = (onnx.load(path) for path in (served, "out.onnx"))
    assert (before.graph.input, before.graph.output) == (after.graph.input, after.graph.output)

    files = ("--a", served, "--b", "out.onnx")
    result = json.loads(
        run_cli("compare", chess_directory / "test", *files, *overlay, "--json").stdout
    )
    assert result["overlay"]["corrected"]["accuracy"] > 0.9
    assert result["overlay"]["original"]["accuracy"] < 0.75
    assert result["broken"] <= 0.02 * result["images"]
    unexported = json.loads(run_cli("compare", chess_directory / "test", *overlay, "--json").stdout)
    assert unexported["overlay"]["fixed"] == pytest.approx(result["overlay"]["fixed"], abs=2)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [("resnet10t", {}), ("deit_tiny_patch16_224", {"img_size": 64, "depth": 3})],
)
@pytest.mark.slow
def test_onnx_model_matches_source_layers_logits_and_gradients(name, options, dynamo, tmp_path):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=4, **options)
    for entry in model.parameters():  # Equal weights would be shared through Identity nodes.
        entry.data += 0.02 * torch.randn_like(entry) * dynamo + 0.1 * (entry == 0)
    path = export_onnx(model, tmp_path / "m.onnx", 64, dynamo=dynamo)
    source, graph = (
        create_test_runner(model, 64),
        create_test_runner(iid_correct.load_model(str(path)), 64),
    )
    assert graph.flops == pytest.approx(source.flops, rel=0.1)
    shapes = [
        {layer.shape for layer in find_block_layers(runner)[1:]} for runner in (source, graph)
    ]
    assert shapes[0] <= {*shapes[1], find_block_layers(graph)[0].shape}
    pixels = make_random_images(3, 64).requires_grad_()
    logits = [runner.run_forward(pixels).logits for runner in (source, graph)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-3)
    gradients = [torch.autograd.grad(values[:, 0].sum(), pixels)[0] for values in logits]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-2)


def test_onnx_model_requires_matching_preprocessing(chess_model, chess_directory, tmp_path):
    loaded = iid_correct.load_model(str(export_onnx(chess_model, tmp_path / "m.onnx", 85)))
    with pytest.raises(InputError, match="`size`, `mean`, `std`"):
        iid_correct.learn(loaded, chess_directory / "images")
    with pytest.raises(InputError, match=r"\(3, 85, 85\), not \(3, 64, 64\)"):
        iid_correct.learn(loaded, chess_directory / "images", **CHESS_OPTIONS | {"size": 64})


@pytest.mark.parametrize("kept", [0, 300])
def test_truncated_onnx_error_names_file(kept, tmp_path):
    path = export_onnx(build_small_cnn(), tmp_path / "cut.onnx", 24)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"Cannot read .*cut\.onnx"):
        iid_correct.load_model(str(path))


@pytest.mark.slow
def test_model_over_2_gb_is_patched_with_external_data(tmp_path):
    classes, width = 3, 2**24
    graph = ir.load(served := export_onnx(build_small_cnn(), tmp_path / "served.onnx", 24))
    with (tmp_path / "table").open("wb") as table:
        table.truncate(width * 33 * 4)  # Zeros, which take no room on the disk.
    size, dtype = ir.Shape([width * 11, classes]), ir.DataType.FLOAT
    zeros = ir.ExternalTensor("table", 0, width * 132, dtype, shape=size, name="table")
    graph.graph.register_initializer(table := ir.Value(name="table", const_value=zeros))
    last = graph.graph.outputs[0].producer()
    row = ir.node("ArgMax", [last.inputs[0]], {"axis": 1, "keepdims": 0}, outputs=[ir.val("row")])
    bias = ir.node("Gather", [table, row.outputs[0]], outputs=[ir.val("bias")])
    last.prepend([row, bias])
    last.replace_input_with(2, bias.outputs[0])
    ir.save(graph, served)

    model, inputs = iid_correct.load_model(str(served)), make_random_images(3, 24)
    correction = make_random_correction(model, [next(model.named_children())[0]], 24)
    iid_correct.export(correction, model, path := tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").stat().st_size > 2**31
    assert not OnnxClassifier(path)(inputs).allclose(model(inputs), atol=1e-3)
    with correction.attach(model):
        torch.testing.assert_close(OnnxClassifier(path)(inputs), model(inputs))
    (tmp_path / "out.onnx.data").unlink()
