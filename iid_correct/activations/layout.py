"""The axis order of a layer's output. Pickled hooks refer to `Layout` by this module's path."""

from collections.abc import Callable, Mapping
from copy import copy
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor


class Layout(StrEnum):
    """Where the channel and position axes are."""

    NCHW = "NCHW"
    NHWC = "NHWC"
    TOKENS = "tokens"
    VECTORS = "vectors"

    @property
    def is_channels_first(self) -> bool:
        """Whether the channel axis precedes the spatial axes."""
        return self is Layout.NCHW

    def flatten_positions(self, output: Tensor) -> Tensor:
        """Return a layer's output as (image_count, position_count, channel_count)."""
        if self is Layout.VECTORS:
            return output[:, None]
        return (output.movedim(1, -1) if self.is_channels_first else output).flatten(1, -2)

    def restore_shape(self, activations: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Invert `flatten_positions`. `shape` is the output's shape without the batch axis."""
        if self.is_channels_first:
            return torch.unflatten(activations, 1, shape[1:]).movedim(-1, 1)
        return activations.reshape(-1, *shape)

    def apply_channels_last(self, function: Callable[[Tensor], Tensor], output: Tensor) -> Tensor:
        """Apply a function of (image_count, ..., channel_count) to a layer's output."""
        if not self.is_channels_first:
            return function(output)
        # No negative axes, which the TorchScript exporter would write into the graph.
        result = function(output.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        # A later layer may call `view`, which requires the original strides.
        return result.contiguous() if output.is_contiguous() else result


def get_main_tensor(output: object) -> Tensor | None:
    """Return the activations in a module's output: the tensor, or the first of several."""
    if isinstance(output, Mapping):
        output = next(iter(output.values()), None)
    elif isinstance(output, (tuple, list)):
        output = next(iter(output), None)
    return output if isinstance(output, Tensor) else None


def replace_main_tensor(output: Any, tensor: Tensor) -> Any:
    """Return a copy of a module's output with `tensor` as its activations."""
    if isinstance(output, (dict, list)):  # torch.compile cannot trace `dict | list`.
        output = copy(output)
        output[next(iter(output)) if isinstance(output, dict) else 0] = tensor
        return output
    if isinstance(output, tuple):
        return getattr(output, "_make", tuple)((tensor, *output[1:]))
    return tensor
