"""Finding a model's layers in a third-party graph by their values, since names are unreliable."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
from torch import Tensor

from iid_correct.activations.layout import Layout
from iid_correct.activations.runner import ModelRunner
from iid_correct.correction.operator import Operator
from iid_correct.errors import ExportError
from iid_correct.exporters.config import VerificationConfig
from iid_correct.onnx_graph.analysis import dequantize_value, find_activations, is_insertion_point
from iid_correct.onnx_graph.io import get_signature
from iid_correct.onnx_graph.module import read_model_with_shapes
from iid_correct.onnx_graph.session import CPU, GraphSession
from iid_correct.onnx_graph.signature import run_with_batch_size
from iid_correct.onnx_graph.subgraph import extract_subgraph

_LAYOUTS_BY_RANK = {4: (Layout.NCHW, Layout.NHWC), 3: (Layout.TOKENS,), 2: (Layout.VECTORS,)}


def match_layers(
    model: ir.Model,
    path: Path,
    runner: ModelRunner,
    operators: Sequence[Operator],
    pixels: Tensor,
    config: VerificationConfig,
) -> tuple[list[ir.Value], list[Operator]]:
    """Return each operator's value in `model`, read from `path`, and the operator in its layout."""
    layers = [runner.layers[operator.layer] for operator in operators]
    _, activations = runner.run_forward(pixels, captured_layers=layers, stop_early=True)
    sizes = [tensor[0].numel() for tensor in activations.values()]
    candidates = _compute_candidate_values(path, runner.preprocessing.normalize(pixels), sizes)
    values_by_name = ir.convenience.create_value_mapping(model.graph)
    matched_values, matched_operators = [], []
    for operator in operators:
        expected = activations[operator.layer]
        deviation = (expected - expected.mean((0, 1))).norm()
        distances = {
            (name, layout): float((actual - expected).norm() / deviation)
            for name, tensor in candidates.items()
            for layout in _LAYOUTS_BY_RANK.get(tensor.ndim, ())
            if (actual := layout.flatten_positions(tensor)).shape == expected.shape
            and actual.isfinite().all()
        }
        min_distance = min(distances.values(), default=math.inf)
        if not min_distance <= config.max_layer_distance:
            raise ExportError(
                f"No tensor in {path} has the values of layer {operator.layer}. Pass an export of "
                "the same weights that takes the same normalized images, or learn from that file."
            )
        # Of several copies of a value, the first is the one that the others are computed from.
        max_distance = config.layer_distance_tie_factor * min_distance + 1e-6
        name, layout = next(key for key, distance in distances.items() if distance <= max_distance)
        value = dequantize_value(values_by_name[name])
        value.dtype = ir.tensor(candidates[name][:0]).dtype
        matched_values.append(value)
        matched_operators.append(replace(operator, layout=layout))
    return matched_values, matched_operators


def _compute_candidate_values(
    path: Path, inputs: Tensor, sizes: Sequence[int]
) -> dict[str, Tensor]:
    """Evaluate, in graph order, the insertion points that may have one of `sizes` per image."""
    model = read_model_with_shapes(path)
    signature = get_signature(model, path)

    def has_compatible_size(value: ir.Value) -> bool:
        dimensions = value.shape.dims if value.shape else ()
        static_sizes = [size for size in dimensions[1:] if isinstance(size, int)]
        is_static = len(static_sizes) == len(dimensions) - 1
        static_size = math.prod(static_sizes)
        return any(size == static_size if is_static else size % static_size == 0 for size in sizes)

    graph_input, *activations = find_activations(model.graph)
    values = [
        value for value in activations if is_insertion_point(value) and has_compatible_size(value)
    ]
    if not values:
        return {}
    subgraph = extract_subgraph(model, [graph_input], [*map(dequantize_value, values)])
    for value in subgraph.graph.outputs:
        value.shape = None
    inputs, session = signature.convert_layout(inputs), GraphSession(subgraph, CPU, path.name)
    outputs = run_with_batch_size(session, [inputs], signature.batch_size)
    return dict(zip((str(value.name) for value in values), outputs, strict=True))
