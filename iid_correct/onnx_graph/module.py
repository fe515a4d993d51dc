"""An ONNX file as a PyTorch module, so that learning and the hook have one implementation."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from iid_correct.errors import ModelError
from iid_correct.onnx_graph.analysis import (
    contains_correction,
    dequantize_value,
    find_block_outputs,
    iter_node_inputs,
)
from iid_correct.onnx_graph.io import (
    get_inputs,
    get_scores_output,
    get_signature,
    get_weights,
    infer_precision,
    needs_external_data,
    read_model,
)
from iid_correct.onnx_graph.subgraph import OnnxSubgraph, extract_subgraph
from iid_correct.utils.torch_compat import get_children


def read_uncorrected_model(path: Path) -> ir.Model:
    """Read an ONNX file. Raises ModelError if it already contains a correction."""
    model = read_model(path)
    if contains_correction(model.graph):
        raise ModelError(f"{path} already contains a correction. Pass the uncorrected file.")
    return model


def read_model_with_shapes(path: Path) -> ir.Model:
    """Read an uncorrected file, and infer the dtypes and shapes of its intermediate values."""
    model = read_uncorrected_model(path)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    return model


class SubgraphModule(nn.Module):
    """One block. `input_names` are the earlier blocks whose outputs or shapes it reads."""

    def __init__(self, subgraph: OnnxSubgraph, input_names: list[str]):
        super().__init__()
        self.subgraph, self.input_names = subgraph, input_names

    def forward(self, *inputs: Tensor) -> Tensor:
        """Run the subgraph."""
        return self.subgraph(*inputs)

    def count_external_flops(self, *inputs: Tensor) -> int:
        """Return the FLOPs that torch's counter cannot observe."""
        return self.subgraph.count_flops(*inputs)


class OnnxModel(nn.Module):
    """Takes normalized NCHW images. Each layer is named after its output value."""

    runs_in_onnx_runtime = True

    def __init__(self, path: Path):
        super().__init__()
        model = read_model_with_shapes(path)
        self.path, self.signature = path, get_signature(model, path)
        self.precision = infer_precision(model)
        # Rounding has no gradient, and converting a large model would copy its weights twice.
        self._is_differentiable = self.precision != "int8" and not needs_external_data(model)
        # A bound method, because deepcopy does not copy it and so the weights stay mapped.
        self._get_weights = get_weights(model).copy
        batch_size, output = self.signature.batch_size, get_scores_output(model)
        block_outputs = [
            value
            for value in find_block_outputs(model.graph, output)
            if not batch_size or (value.shape and value.shape[0] == batch_size)
        ]
        names = {value: str(value.name) for value in get_inputs(model.graph)}
        for block_output in (*block_outputs, output):
            float_output = output if block_output is output else dequantize_value(block_output)
            dependencies = _find_dependencies(float_output, names)
            inputs = [value for value in reversed(names) if value in dependencies]
            block = extract_subgraph(model, inputs, [float_output])
            for value in block.graph.inputs:
                value.shape = value.shape and ir.Shape([batch_size, *value.shape[1:]])
            get_children(self)[str(block_output.name)] = SubgraphModule(
                OnnxSubgraph(block, batch_size, path.name), [names[value] for value in inputs]
            )
            names[float_output] = str(block_output.name)

    def forward(self, images: Tensor) -> Tensor:
        """Return the class scores."""
        values = {self.signature.name: self.signature.convert_layout(images)}
        for name, block in self.named_children():
            assert isinstance(block, SubgraphModule)
            inputs = [values[input_name] for input_name in block.input_names]
            values[name] = block(
                *(inputs if self._is_differentiable else map(Tensor.detach, inputs))
            )
        return values[name]

    def get_submodule(self, target: str) -> nn.Module:
        """Return a layer, whose name may contain dots."""
        return get_children(self).get(target) or super().get_submodule(target)

    def state_dict(self, *_args: Any, **_kwargs: Any) -> Any:
        """Return the file's weights as float32, for the fingerprint."""
        return {
            name: torch.from_numpy(np.array(tensor.numpy(), np.float32))
            for name, tensor in self._get_weights().items()
            if tensor.dtype not in (ir.DataType.INT64, ir.DataType.STRING)
        }


def _find_dependencies(value: ir.Value, boundary: dict[ir.Value, str]) -> set[ir.Value]:
    """Return the values of `boundary` from which `value` is computed."""
    visited, pending = set(), [value]
    while pending:
        if (current := pending.pop()) not in visited:
            visited.add(current)
            producer = current.producer()
            pending += iter_node_inputs(producer) if producer and current not in boundary else ()
    return visited & boundary.keys()
