"""The training loop for an operator, under any objective."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from iid_correct.activations.layer import Layer
from iid_correct.correction.operator import Operator
from iid_correct.fitting.config import FittingConfig
from iid_correct.fitting.objectives.base import TrainingTask
from iid_correct.numerics.kmeans import fit_spherical_kmeans
from iid_correct.numerics.whitening import Whitening, fit_whitening

KMEANS_ITERATIONS = 10


@dataclass(frozen=True)
class OperatorParameters:
    """An operator in coordinates where one learning rate suits any layer of any model."""

    layer: Layer
    whitening: Whitening
    shift_scale: float
    filters: Tensor
    biases: Tensor
    shifts: Tensor

    def build_operator(self) -> Operator:
        """Return the operator, differentiable with respect to the parameters."""
        filters, biases = self.whitening.unwhiten_detectors(self.filters, self.biases)
        layer, shifts = self.layer, self.shifts * self.shift_scale
        return Operator(layer.name, layer.layout, layer.is_nonnegative, filters, biases, shifts)


def train_operator(
    task: TrainingTask, layer: Layer, unit_count: int, rng: torch.Generator, config: FittingConfig
) -> Operator:
    """Minimize the task's loss with Adam, and return a detached operator on the task's device."""
    parameters = _initialize_parameters(task, layer, unit_count, rng, config)
    filter_rate = config.filter_rate_factor * config.learning_rate / len(parameters.filters) ** 0.5
    groups = [
        ([parameters.filters], filter_rate),
        ([parameters.biases], config.bias_rate_factor * config.learning_rate),
        ([parameters.shifts], config.learning_rate),
    ]

    def compute_loss(step: int) -> Tensor:
        return task.compute_loss(parameters.build_operator(), step)

    minimize_loss(groups, compute_loss, config.step_count, config)
    return parameters.build_operator().to(parameters.filters.device)


def minimize_loss(
    groups: Sequence[tuple[list[Tensor], float]],
    compute_loss: Callable[[int], Tensor],
    step_count: int,
    config: FittingConfig,
) -> None:
    """Run Adam on (parameters, learning rate) groups, with a warmup and a linear decay."""
    parameter_groups = [{"params": tensors, "lr": rate} for tensors, rate in groups]
    optimizer = torch.optim.Adam(parameter_groups, betas=(0.9, 0.99))
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min(1, (step + 1) / config.warmup_step_count, 2 * (1 - step / step_count)),
    )
    with torch.enable_grad():
        for step in range(step_count):
            loss = compute_loss(step)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()


def _initialize_parameters(
    task: TrainingTask, layer: Layer, unit_count: int, rng: torch.Generator, config: FittingConfig
) -> OperatorParameters:
    """Create one unit per cluster of displacements, with its gate closed on the references."""
    inputs, targets = task.initial_inputs, task.initial_targets
    whitening = fit_whitening(
        torch.cat([inputs, task.reference_activations]), config.dimension_count
    )
    displacements = inputs - targets
    shift_scale = float(displacements.square().mean().sqrt()) + 1e-12
    centers, assignments = fit_spherical_kmeans(
        whitening(inputs) - whitening(targets), unit_count, rng, KMEANS_ITERATIONS
    )
    membership = one_hot(assignments, unit_count).float()
    mean_displacements = (membership / membership.sum(0).clamp(min=1)).T @ displacements
    shifts = mean_displacements * config.initial_shift_fraction / shift_scale
    reference_logits = whitening(task.reference_activations) @ centers.T
    biases = reference_logits.quantile(config.initial_closed_fraction, dim=0) + 1
    tensors = (tensor.requires_grad_() for tensor in (centers.T.clone(), biases, shifts))
    return OperatorParameters(layer, whitening, shift_scale, *tensors)
