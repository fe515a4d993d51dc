"""The interfaces of an objective and of a validation set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from iid_correct.activations.layer import Layer
from iid_correct.activations.runner import Interventions
from iid_correct.correction.operator import Operator


@dataclass(frozen=True)
class TrainingTask:
    """An objective at one layer. The tensors are (position_count, channel_count).

    Attributes:
        initial_inputs: Activations that the operator should change.
        initial_targets: Approximately what those should become. Both only initialize the units.
        reference_activations: Activations that it should leave unchanged.
        compute_loss: Maps the current operator and the step index to a scalar loss.
    """

    initial_inputs: Tensor
    initial_targets: Tensor
    reference_activations: Tensor
    compute_loss: Callable[[Operator, int], Tensor]


class Objective(Protocol):
    """Defines the loss of an operator at any layer."""

    def create_task(
        self, layer: Layer, upstream: Interventions, rng: torch.Generator
    ) -> TrainingTask:
        """Return the task at `layer`, whose inputs have passed through `upstream`."""


class ValidationSet(Protocol):
    """Held-out items on which candidates are compared. The uncorrected model's mean loss is 1."""

    def __len__(self) -> int: ...

    def compute_residual_losses(self, interventions: Interventions, indices: Tensor) -> Tensor:
        """Return each item's loss with the shortcut present."""

    def compute_clean_losses(self, interventions: Interventions, indices: Tensor) -> Tensor:
        """Return the loss that `interventions` cause on each item without the shortcut."""
