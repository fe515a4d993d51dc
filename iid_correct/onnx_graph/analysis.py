"""The values of a graph after which an operator can be inserted."""

from collections import Counter
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from iid_correct.onnx_graph.io import get_inputs

MATMUL_AND_CONV_OPS = frozenset(
    {"Conv", "ConvInteger", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger", "QLinearConv"}
)
_POOLING_OPS = frozenset(
    {"AveragePool", "Flatten", "Gather", "GlobalAveragePool", "ReduceMean", "Slice"}
)
# These change only a tensor's dtype or the order of its elements.
_PASSTHROUGH_OPS = frozenset(
    {"Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Reshape", "Transpose"}
)


def iter_node_inputs(node: ir.Node) -> Iterator[ir.Value]:
    """Yield a node's inputs, including the outer-scope values that its subgraphs capture."""
    yield from filter(None, node.inputs)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for inner_node in attribute.as_graph():
                yield from iter_node_inputs(inner_node)


def find_activations(graph: ir.Graph) -> dict[ir.Value, None]:
    """Return, in order, the values that depend on the input's data and not only on its shape."""
    activations = dict.fromkeys(get_inputs(graph))
    for node in graph:
        reads_activation = any(value in activations for value in iter_node_inputs(node))
        if reads_activation and node.op_type not in ("Shape", "Size"):
            activations |= dict.fromkeys(node.outputs)
    return activations


def is_insertion_point(value: ir.Value) -> bool:
    """Return whether nodes can follow `value` without breaking a quantized operator's fusion."""
    producer = value.producer()
    if producer is None or producer.op_type in ("DequantizeLinear", "QuantizeLinear"):
        return producer is not None and producer.op_type == "QuantizeLinear"
    is_quantized_next = [node.op_type for node in value.consumers()] == ["QuantizeLinear"]
    return not is_quantized_next and bool(value.dtype and value.dtype.is_floating_point())


def find_block_outputs(graph: ir.Graph, output: ir.Value) -> list[ir.Value]:
    """Return the last insertion point on all paths to `output`, before each matmul or pooling."""
    activations, required_values = find_activations(graph), {output}
    nodes: list[ir.Node] = []
    for node in reversed(graph):
        if any(value in required_values and value in activations for value in node.outputs):
            nodes.insert(0, node)
            required_values.update(iter_node_inputs(node))
    remaining_uses = Counter(
        value for node in nodes for value in iter_node_inputs(node) if value in activations
    )
    live_values = {value for value in graph.inputs if value in remaining_uses}
    block_outputs: list[ir.Value] = []
    candidate, has_seen_matmul = None, False
    for node in nodes:
        if candidate and node.op_type in MATMUL_AND_CONV_OPS | _POOLING_OPS:
            block_outputs, candidate = [*block_outputs, candidate], None
        has_seen_matmul |= node.op_type in MATMUL_AND_CONV_OPS
        remaining_uses.subtract(iter_node_inputs(node))
        live_values = {
            value for value in (*live_values, *node.outputs) if remaining_uses[value] > 0
        }
        if has_seen_matmul and len(live_values) == 1 and is_insertion_point(*live_values):
            [candidate] = live_values
    return block_outputs


def dequantize_value(value: ir.Value) -> ir.Value:
    """Return `value` in floating point. A quantized one gets a dequantize and quantize pair."""
    producer = value.producer()
    if not producer or producer.op_type != "QuantizeLinear":
        return value

    def create_quantization_node(op_type: str, node_input: ir.Value) -> ir.Node:
        keys = ("axis", "block_size") if op_type == "DequantizeLinear" else producer.attributes
        attributes = {key: item for key, item in producer.attributes.items() if key in keys}
        inputs = [node_input, *producer.inputs[1:]]
        node = ir.node(op_type, inputs, attributes, domain=producer.domain)
        node.name = node.outputs[0].name = f"iid_correct/{value.name}/{op_type}"
        return node

    dequantize_node = create_quantization_node("DequantizeLinear", value)
    [dequantized], scale = dequantize_node.outputs, producer.inputs[1]
    dequantized.dtype = (scale and scale.dtype) or ir.DataType.FLOAT
    dequantized.shape = value.shape and value.shape.copy()
    insert_nodes(value, [dequantize_node, create_quantization_node("QuantizeLinear", dequantized)])
    return dequantized


def insert_nodes(value: ir.Value, nodes: Sequence[ir.Node]) -> None:
    """Insert `nodes` after `value`, and redirect all its other uses to the last node's output."""
    producer = value.producer()
    assert producer is not None
    for consumer, input_index in value.uses():
        if consumer not in nodes:
            consumer.replace_input_with(input_index, nodes[-1].outputs[0])
    producer.append(nodes)


def contains_correction(graph: ir.Graph) -> bool:
    """Return whether a sigmoid's matrix product is added to an activation, whatever the names."""
    activations = find_activations(graph)
    return any(
        product.op_type in MATMUL_AND_CONV_OPS
        and addition.op_type in ("Add", "Sub")
        and all(value in activations for value in addition.inputs)
        for gate in graph
        if gate.op_type == "Sigmoid"
        for product in _iter_successors(gate)
        for addition in _iter_successors(product)
    )


def _is_gate(value: ir.Value | None) -> bool:
    if not (value and (producer := value.producer())):
        return False
    is_passthrough = producer.op_type in _PASSTHROUGH_OPS
    return _is_gate(producer.inputs[0]) if is_passthrough else producer.op_type == "Sigmoid"


def _iter_successors(node: ir.Node) -> Iterator[ir.Node]:
    for successor in node.successors():
        is_gate_product = successor.op_type == "Mul" and all(map(_is_gate, successor.inputs))
        is_passthrough = is_gate_product or successor.op_type in _PASSTHROUGH_OPS
        yield from _iter_successors(successor) if is_passthrough else [successor]
