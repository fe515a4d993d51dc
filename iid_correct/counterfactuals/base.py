"""The interface of a pair generator."""

from typing import Protocol

import torch
from torch import Tensor


class PairGenerator(Protocol):
    """Adds a shortcut to an image, and keeps its content at the same positions."""

    @property
    def kind(self) -> str:
        """The description that is saved in `Evaluation.pairs`."""

    def generate_counterfactual(self, pixels: Tensor, rng: torch.Generator) -> Tensor:
        """Return a new (channel_count, height, width) in [0, 1]. `rng` is the only randomness."""
