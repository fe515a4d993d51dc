"""The description of one layer."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from iid_correct.activations.layout import Layout


@dataclass(frozen=True)
class Layer:
    """A module that runs once per forward pass and returns activations for each image.

    Attributes:
        name: The module's qualified name.
        layout: The axis order of its output.
        shape: The output's shape without the batch axis.
        grid: The (row_count, column_count) that its last positions form.
        is_nonnegative: Whether no output was negative during tracing.
        call_index: The order in which it returns, among all module calls.
        depth: The fraction of the model's FLOPs that are done when it returns.
    """

    name: str
    layout: Layout
    shape: tuple[int, ...]
    grid: tuple[int, int]
    is_nonnegative: bool
    call_index: int
    depth: float

    @property
    def channel_count(self) -> int:
        """The size of the channel axis."""
        return self.shape[0 if self.layout.is_channels_first else -1]

    @property
    def position_count(self) -> int:
        """The number of positions, including class and register tokens."""
        return math.prod(self.shape) // self.channel_count

    def select_spatial_positions(self, values: Tensor) -> Tensor:
        """Drop the class and register tokens from (image_count, position_count, ...)."""
        cell_count = math.prod(self.grid)
        return values[:, -cell_count:] if cell_count > 1 else values

    def reshape_to_grid(self, scores: Tensor) -> Tensor:
        """Map (image_count, position_count) to (image_count, row_count, column_count)."""
        if self.grid == (1, 1):
            return scores.amax(1)[:, None, None]
        return torch.unflatten(self.select_spatial_positions(scores), 1, self.grid)
