"""The image-level term of the mask: in the hook, the file and ONNX."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
import onnxruntime
import pytest
import torch

import iid_correct
from exporters.insertion import insert_correction
from iid_correct.activations.layout import Layout
from iid_correct.correction.monitor import Monitor
from iid_correct.correction.operator import Operator, merge_operators_by_layer
from iid_correct.numerics.statistics import create_rng
from iid_correct.onnx_graph.analysis import contains_correction
from tests.helpers import load_and_verify_pinned_format

DATA = Path(__file__).parent / "data"
SHAPES = {
    Layout.NCHW: (3, 6, 4, 5),
    Layout.NHWC: (3, 4, 5, 6),
    Layout.TOKENS: (3, 7, 6),
    Layout.VECTORS: (3, 6),
}


def make_gated_operator(layout, layer="layer", channel_count=6):
    filters, shifts, context = torch.randn(3, 4, channel_count, generator=create_rng(0))
    biases, context_biases = torch.randn(2, 4, generator=create_rng(1))
    return Operator(layer, layout, True, filters.T, biases, shifts, context.T, context_biases)


def test_context_gate_reads_each_images_mean():
    operator = make_gated_operator(Layout.TOKENS)
    activations = torch.randn(SHAPES[Layout.TOKENS], generator=create_rng(2))
    context = (activations.mean(1) @ operator.context_filters - operator.context_biases).sigmoid()
    masks = (activations @ operator.filters - operator.biases).sigmoid() * context[:, None]
    torch.testing.assert_close(
        operator(activations), (activations - masks @ operator.shifts).relu()
    )
    assert operator.raise_threshold(1e4)(activations).equal(activations.relu())


def test_merged_operator_keeps_ungated_units_open():
    gated = make_gated_operator(Layout.TOKENS)
    ungated = replace(gated, context_filters=None, context_biases=None)
    [merged] = merge_operators_by_layer([ungated, gated]).values()
    activations = torch.randn(SHAPES[Layout.TOKENS], generator=create_rng(2))
    expected = torch.cat([operator.compute_gates(activations) for operator in (ungated, gated)], 2)
    torch.testing.assert_close(merged.compute_gates(activations), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-2)])
@pytest.mark.parametrize("opset", [11, 17, 21])
@pytest.mark.parametrize("layout", Layout)
def test_onnx_nodes_match_operator_and_monitor(layout, opset, dtype, tolerance):
    operator, monitor = make_gated_operator(layout), Monitor(torch.ones(4, 1) / 4, -torch.ones(1))
    inputs = torch.randn(SHAPES[layout], generator=create_rng(2)).to(dtype)
    onnx_dtype = ir.tensor(inputs.numpy()).dtype
    first = ir.node("Identity", [graph_input := ir.val("input", onnx_dtype, inputs.shape)])
    last = ir.node("Identity", first.outputs)
    first.outputs[0].dtype = last.outputs[0].dtype = onnx_dtype
    graph = ir.Graph([graph_input], last.outputs, nodes=[first, last], opset_imports={"": opset})
    model = ir.Model(graph, ir_version=10)
    assert not contains_correction(graph)
    insert_correction(model, first.outputs, [operator], monitor)
    assert contains_correction(graph)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    corrected, scores = map(torch.from_numpy, session.run(None, {"input": inputs.numpy()}))
    expected = layout.apply_channels_last(operator, inputs.float())
    torch.testing.assert_close(corrected.float(), expected, atol=tolerance, rtol=0)
    expected_scores = monitor(
        [operator.compute_mean_gates(layout.flatten_positions(inputs.float()))]
    )
    torch.testing.assert_close(scores, expected_scores, atol=tolerance, rtol=0)


def test_hook_applies_and_removes_context_gate(cnn_model, correction, tmp_path):
    operator = make_gated_operator(Layout.NCHW, layer="2")
    replace(correction, operators=(operator,)).save(tmp_path / "gated.safetensors")
    inputs = torch.randn(2, 3, 24, 24)
    expected = cnn_model[3:](Layout.NCHW.apply_channels_last(operator, cnn_model[:3](inputs)))
    buffer_names = {*dict(cnn_model.named_buffers())}
    with iid_correct.load(tmp_path / "gated.safetensors").attach(cnn_model):
        torch.testing.assert_close(cnn_model(inputs), expected)
    assert {*dict(cnn_model.named_buffers())} == buffer_names


def test_format_2_file_reproduces_pinned_outputs():
    correction = load_and_verify_pinned_format(2)
    suspect = correction.get_suspect(*correction.suppressed)
    assert (suspect.kind, suspect.perturbation) == ("degradation", "grayscale")
    assert correction.get_concept(suspect.id).pooling == "mean"
    assert correction.operators[0].context_filters is not None
    assert correction.evaluation.measurements[0].origin == "generated"


def test_format_1_file_migrates_without_loss(tmp_path):
    original = iid_correct.load(DATA / "format-1.safetensors")
    original.save(tmp_path / "migrated.safetensors")
    migrated = iid_correct.load(tmp_path / "migrated.safetensors")
    assert b'\\"format_version\\":2' in migrated.to_bytes()
    assert (migrated.suspects, migrated.evaluation) == (original.suspects, original.evaluation)
    assert migrated.compute_digest() == original.compute_digest()
