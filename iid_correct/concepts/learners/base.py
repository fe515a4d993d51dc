"""The interface of a learner."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from iid_correct.concepts.concepts import Concepts

# Given an intervention at the layer, returns a random batch's logits with and without it.
DownstreamForward = Callable[[Callable[[Tensor], Tensor]], tuple[Tensor, Tensor]]


class Learner(Protocol):
    """Learns concepts from one layer's activations."""

    def __call__(
        self,
        patches: Tensor,
        downstream: DownstreamForward | None,
        layer_name: str,
        concept_count: int,
        rng: torch.Generator,
        /,
    ) -> Concepts:
        """Return `concept_count` concepts on the CPU.

        Args:
            patches: (patch_count, channel_count), in random order.
            downstream: The rest of the model, or None if it has no gradients.
            layer_name: The layer that the patches come from.
            concept_count: The number of concepts, at least 2.
            rng: The only source of randomness.
        """
