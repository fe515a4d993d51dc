"""Discovery of a model's layers from one instrumented forward pass."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from iid_correct.activations.layer import Layer
from iid_correct.activations.layout import Layout, get_main_tensor
from iid_correct.utils.torch_compat import map_leaves

# A pair of axes is spatial if its aspect ratio is within this relative error of the input's.
MAX_ASPECT_RATIO_ERROR = 0.25
MAX_PREFIX_TOKEN_COUNT = 8


@dataclass(frozen=True)
class ModuleCall:
    """One module's output, and the cumulative FLOPs when it returned."""

    name: str
    output: Any
    flops: int


@dataclass(frozen=True)
class ModelTrace:
    """All module calls in order, the layers among them, and the FLOPs for one image."""

    calls: list[ModuleCall]
    layers: dict[str, Layer]
    flops: float


@dataclass(frozen=True)
class TensorPlaceholder:
    """The shape and dtype of a tensor whose first axis is the batch."""

    meta_tensor: Tensor

    def create_tensor(self, batch_size: int, factory: Callable[..., Tensor]) -> Tensor:
        """Create a tensor with a function such as `torch.empty`."""
        return factory((batch_size, *self.meta_tensor.shape[1:]), dtype=self.meta_tensor.dtype)


def trace_layers(model: nn.Module, inputs: Tensor) -> ModelTrace:
    """Run `inputs` through the model, and describe every layer that can take an operator."""
    calls: list[ModuleCall] = []
    counter = FlopCounterMode(display=False)
    external_flops = 0

    def record_call(name: str, module: nn.Module, args: tuple[object, ...], output: object) -> None:
        nonlocal external_flops
        if count_flops := getattr(module, "count_external_flops", None):
            external_flops += count_flops(*args)
        # Cloned, because a later in-place ReLU would make a signed output appear non-negative.
        output = map_leaves(Tensor, torch.clone, output)
        calls.append(ModuleCall(name, output, counter.get_total_flops() + external_flops))

    with ExitStack() as stack, torch.no_grad():
        for name, module in model.named_modules():
            if name:
                stack.enter_context(module.register_forward_hook(partial(record_call, name)))
        with counter:
            model(inputs)
    total_flops = max(counter.get_total_flops() + external_flops, 1)
    call_counts = Counter(call.name for call in calls)
    input_size = (inputs.shape[2], inputs.shape[3])
    layers = {}
    for call_index, call in enumerate(calls):
        output = get_main_tensor(call.output)
        if call_counts[call.name] > 1 or output is None or not output.is_floating_point():
            continue
        shape = tuple(output.shape[1:])
        layout = _infer_layout(shape, input_size, model.get_submodule(call.name))
        if layout and len(output) == len(inputs):
            grid, is_nonnegative = _infer_grid(layout, shape, input_size), bool(output.min() >= 0)
            layers[call.name] = Layer(
                call.name, layout, shape, grid, is_nonnegative, call_index, call.flops / total_flops
            )
    calls = [
        replace(call, output=_replace_with_placeholders(call.output, len(inputs))) for call in calls
    ]
    return ModelTrace(calls, layers, total_flops / len(inputs))


def _replace_with_placeholders(output: object, batch_size: int) -> Any:
    """Replace the batched tensors. Others, such as position embeddings, keep their values."""

    def replace_tensor(tensor: Tensor) -> Tensor | TensorPlaceholder:
        is_batched = tensor.is_floating_point() and tensor.ndim and len(tensor) == batch_size
        return TensorPlaceholder(tensor.to("meta")) if is_batched else tensor

    return map_leaves(Tensor, replace_tensor, output)


def _infer_layout(
    shape: tuple[int, ...], input_size: tuple[int, int], module: nn.Module
) -> Layout | None:
    """Take the pair of axes with the input's aspect ratio as spatial; on a tie, use the module."""
    if len(shape) != 3:
        return {1: Layout.VECTORS, 2: Layout.TOKENS}.get(len(shape))
    nchw_error, nhwc_error = (
        abs(row_count * input_size[1] / (column_count * input_size[0]) - 1)
        for row_count, column_count in (shape[1:], shape[:2])
    )
    if min(nchw_error, nhwc_error) > MAX_ASPECT_RATIO_ERROR or nchw_error == nhwc_error:
        leaves = [child for child in module.modules() if list(child.parameters(recurse=False))]
        is_channels_last = leaves and isinstance(leaves[-1], nn.Linear | nn.LayerNorm)
        return Layout.NHWC if is_channels_last else Layout.NCHW
    return Layout.NCHW if nchw_error < nhwc_error else Layout.NHWC


def _infer_grid(
    layout: Layout, shape: tuple[int, ...], input_size: tuple[int, int]
) -> tuple[int, int]:
    if layout is Layout.NCHW:
        return shape[1], shape[2]
    if layout is Layout.NHWC:
        return shape[0], shape[1]
    if layout is Layout.TOKENS:
        for patch_size in range(1, min(input_size)):
            row_count, column_count = input_size[0] // patch_size, input_size[1] // patch_size
            if 0 <= shape[0] - row_count * column_count <= MAX_PREFIX_TOKEN_COUNT:
                return row_count, column_count
    return 1, 1
