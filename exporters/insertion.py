"""The correction operator and its monitor, as standard ONNX nodes of any opset from 9."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from iid_correct.activations.layout import Layout
from iid_correct.correction.monitor import GATE_FLOOR, Monitor
from iid_correct.correction.operator import Operator
from iid_correct.onnx_graph.analysis import insert_nodes
from iid_correct.onnx_graph.io import get_inputs

MONITOR_OUTPUT_NAME = "concept_scores"
AXES_INPUT_OPSET = 18  # From this opset on, ReduceMean's axes are an input and not an attribute.
POSITION_AXES = {Layout.NHWC: [1, 2], Layout.TOKENS: [1], Layout.VECTORS: []}


@dataclass
class _NodeBuilder:
    prefix: str
    nodes: list[ir.Node] = field(default_factory=list)

    def add_node(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = ir.node(
            op_type, inputs, attributes, name=f"{self.prefix}/{op_type}_{len(self.nodes)}"
        )
        self.nodes.append(node)
        node.outputs[0].name = f"{node.name}_output"
        return node.outputs[0]

    def add_constant(self, values: Tensor, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        array = values.contiguous().numpy().astype(dtype.numpy())
        return self.add_node("Constant", value=ir.tensor(array))


def insert_correction(
    model: ir.Model,
    values: Sequence[ir.Value],
    operators: Sequence[Operator],
    monitor: Monitor | None,
) -> None:
    """Insert each operator after its value. A monitor's scores become the last output."""
    pairs, opset = zip(operators, values, strict=True), model.opset_imports[""]
    gates = [_insert_operator(operator, value, opset) for operator, value in pairs]
    if monitor:
        builder = _NodeBuilder("iid_correct/monitor")
        scores = _build_monitor(builder, monitor, operators, gates)
        input_shape = get_inputs(model.graph)[0].shape
        scores.name, scores.dtype = MONITOR_OUTPUT_NAME, ir.DataType.FLOAT
        scores.shape = ir.Shape([input_shape[0] if input_shape else None, len(monitor.biases)])
        model.graph.extend(builder.nodes)
        model.graph.outputs.append(scores)


def _insert_operator(operator: Operator, value: ir.Value, opset: int) -> ir.Value:
    """Insert the nodes, and return the gates.

    The shifts are negated so that the subtraction is an Add, which ONNX Runtime fuses with the
    ReLU into the second convolution.
    """
    builder, dtype = _NodeBuilder(f"iid_correct/{operator.layer}"), value.dtype
    assert dtype is not None
    add_node, add_constant = builder.add_node, builder.add_constant

    def add_product(inputs: ir.Value, matrix: Tensor, *biases: ir.Value) -> ir.Value:
        if operator.layout.is_channels_first:
            return add_node("Conv", inputs, add_constant(matrix.T[..., None, None], dtype), *biases)
        product = add_node("MatMul", inputs, add_constant(matrix, dtype))
        return add_node("Add", product, *biases) if biases else product

    def add_gates(inputs: ir.Value, filters: Tensor, biases: Tensor) -> ir.Value:
        return add_node("Sigmoid", add_product(inputs, filters, add_constant(-biases, dtype)))

    gates = add_gates(value, operator.filters, operator.biases)
    if operator.context_filters is not None and operator.context_biases is not None:
        means = _build_position_mean(builder, value, operator.layout, opset)
        context = add_gates(means, operator.context_filters, operator.context_biases)
        gates = add_node("Mul", gates, context)
    corrected = add_node("Add", add_product(gates, -operator.shifts), value)
    if operator.clamp:
        add_node("Relu", corrected)
    insert_nodes(value, builder.nodes)
    return gates


def _build_position_mean(
    builder: _NodeBuilder, value: ir.Value, layout: Layout, opset: int
) -> ir.Value:
    """Return the mean over the positions, with the rank of `value`."""
    if layout.is_channels_first:
        return builder.add_node("GlobalAveragePool", value)
    if not (axes := POSITION_AXES[layout]):
        return value
    if opset < AXES_INPUT_OPSET:
        return builder.add_node("ReduceMean", value, axes=axes)
    axes_input = builder.add_constant(torch.tensor(axes), ir.DataType.INT64)
    return builder.add_node("ReduceMean", value, axes_input)


def _build_monitor(
    builder: _NodeBuilder,
    monitor: Monitor,
    operators: Sequence[Operator],
    gates: Sequence[ir.Value],
) -> ir.Value:
    add_node, add_constant, mean_gates = builder.add_node, builder.add_constant, []
    for operator, value in zip(operators, gates, strict=True):
        value = add_node("Cast", value, to=ir.DataType.FLOAT.value)
        if operator.layout is not Layout.NCHW:
            shape = add_constant(torch.tensor([0, -1, 1, len(operator.biases)]), ir.DataType.INT64)
            value = add_node("Transpose", add_node("Reshape", value, shape), perm=[0, 3, 1, 2])
        mean_gates.append(add_node("Flatten", add_node("GlobalAveragePool", value)))
    features = add_node("Concat", *mean_gates, axis=1)
    features = add_node("Log", add_node("Add", features, add_constant(torch.tensor([GATE_FLOOR]))))
    weights = map(add_constant, (monitor.filters, -monitor.biases))
    return add_node("Sigmoid", add_node("Gemm", features, *weights))
