"""A part of a graph that runs on its own."""

import math
import warnings
from collections.abc import Sequence
from typing import Self

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from iid_correct.onnx_graph.analysis import MATMUL_AND_CONV_OPS
from iid_correct.onnx_graph.session import CPU, GraphSession
from iid_correct.onnx_graph.signature import run_with_batch_size


def extract_subgraph(
    model: ir.Model, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
) -> ir.Model:
    """Return the nodes between `inputs` and `outputs`, as a model that shares the weights."""
    graph = ir.convenience.extract(model.graph, inputs, outputs)
    for node in graph:
        for value in node.outputs:
            value.shape = None  # A file whose input was edited to be dynamic has stale shapes.
    functions = list(model.functions.values())
    return ir.Model(graph, ir_version=max(model.ir_version, 4), functions=functions)


class OnnxSubgraph:
    """Runs in ONNX Runtime, or as a PyTorch conversion when an input requires gradients."""

    def __init__(self, model: ir.Model, batch_size: int | None, model_name: str):
        self._model, self._batch_size, self._model_name = model, batch_size, model_name
        self._sessions: dict[torch.device, GraphSession] = {}
        self._torch_modules: dict[torch.device, nn.Module] = {}

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __call__(self, *inputs: Tensor) -> Tensor:
        """Return the subgraph's output as float32, on the device of the inputs."""
        device = inputs[0].device
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            module = self._get_torch_module(device)
            [output] = run_with_batch_size(lambda *args: [module(*args)], inputs, self._batch_size)
        else:
            if device not in self._sessions:
                self._sessions[device] = GraphSession(self._model, device, self._model_name)
            [output] = run_with_batch_size(self._sessions[device], inputs, self._batch_size)
        return output.to(device, torch.float32)

    def count_flops(self, *inputs: Tensor) -> int:
        """Count matmul and convolution FLOPs from a run, since shape inference is incomplete."""
        graph = self._model.graph
        nodes = [node for node in graph if node.op_type in MATMUL_AND_CONV_OPS]
        if not nodes:
            return 0
        weights = [node.inputs[3 if node.op_type == "QLinearConv" else 1] for node in nodes]
        values = dict.fromkeys([*filter(None, weights), *(node.outputs[0] for node in nodes)])
        shapes = {
            value: tuple(value.const_value.shape.numpy()) for value in values if value.const_value
        }
        dynamic_values = [value for value in values if value not in shapes]
        image_count = len(inputs[0])
        indices = torch.arange(self._batch_size or image_count) % image_count
        model = extract_subgraph(self._model, list(graph.inputs), dynamic_values)
        session = GraphSession(model, CPU, self._model_name)
        outputs = session(*(tensor[indices] if self._batch_size else tensor for tensor in inputs))
        shapes |= zip(dynamic_values, (tuple(output.shape) for output in outputs), strict=True)
        flops = sum(
            2 * math.prod(shapes[node.outputs[0]]) * _get_reduction_size(node, shapes[weight])
            for node, weight in zip(nodes, weights, strict=True)
            if weight
        )
        return flops * image_count // len(indices)

    def _get_torch_module(self, device: torch.device) -> nn.Module:
        if device not in self._torch_modules:
            from onnx2pytorch import ConvertModel

            graph = self._model.graph
            model = extract_subgraph(self._model, list(graph.inputs), list(graph.outputs))
            # onnx2pytorch does not resolve weights that are shared through Identity nodes.
            passes.IdentityEliminationPass()(model)
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                module = ConvertModel(ir.to_proto(ir.external_data.load_to_model(model)))
            self._torch_modules[device] = module.eval().float().requires_grad_(False).to(device)
        return self._torch_modules[device]


def _get_reduction_size(node: ir.Node, weight_shape: tuple[int, ...]) -> int:
    """Return the number of multiplications per output element."""
    if "Conv" in node.op_type:
        return math.prod(weight_shape[1:])
    return weight_shape[-1] if node.attributes.get_int("transB") else weight_shape[-2:][0]
