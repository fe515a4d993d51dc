"""Least squares on positions: counterfactuals map to their references, and references stay."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from iid_correct.activations.layer import Layer
from iid_correct.activations.runner import Interventions, ModelRunner
from iid_correct.correction.operator import Operator
from iid_correct.counterfactuals.dataset import PairDataset
from iid_correct.fitting.config import FittingConfig
from iid_correct.fitting.objectives.base import TrainingTask
from iid_correct.numerics.statistics import sample_weighted_indices

CHUNK_SIZE = 4096  # Bounds the temporary memory.


@dataclass(frozen=True)
class ActivationRegression:
    """An `Objective` for spatially aligned pairs. It needs no gradients of the model."""

    runner: ModelRunner
    pairs: PairDataset
    config: FittingConfig

    def create_task(
        self, layer: Layer, upstream: Interventions, rng: torch.Generator
    ) -> TrainingTask:
        """Sample all batches in advance, and move their indices to the device once."""
        config, pairs, device = self.config, self.pairs, self.runner.device
        references = pairs.reference.cache.read_stored(layer, pairs.reference_indices).flatten(0, 1)
        inputs = self._compute_layer_activations(layer, upstream).flatten(0, 1)
        chunks = zip(inputs.split(CHUNK_SIZE), references.split(CHUNK_SIZE), strict=True)
        errors = torch.cat([(a - b).float().square().sum(1) for a, b in chunks]).cpu() + 1e-12
        # Most positions are unaffected. Importance sampling favors the others without bias.
        sampling_weights = (errors + config.uniform_sampling_weight * errors.mean()).sqrt()
        shape = (config.step_count, config.batch_size)
        perturbed_indices = sample_weighted_indices(sampling_weights, shape[0] * shape[1], rng)
        perturbed_indices = perturbed_indices.view(shape)
        uniform_indices = torch.randint(len(references), shape, generator=rng)
        loss_weights = sampling_weights.mean() / sampling_weights[perturbed_indices] / errors.mean()
        clean_weights = torch.full(shape, config.clean_training_weight / float(errors.mean()))
        weights = torch.cat([loss_weights, clean_weights], 1).to(device)
        indices = torch.cat([perturbed_indices, uniform_indices], 1).to(device)

        def compute_loss(operator: Operator, step: int) -> Tensor:
            targets = references.index_select(0, indices[step])
            perturbed = inputs.index_select(0, indices[step, : config.batch_size])
            corrected = operator(torch.cat([perturbed, targets[config.batch_size :]]).float())
            loss: Tensor = _WeightedSquaredError.apply(corrected, targets, weights[step, :, None])
            return loss

        initial_indices = sample_weighted_indices(errors, config.initial_position_count, rng)
        reference_indices = uniform_indices.flatten()[: 2 * config.initial_position_count]
        return TrainingTask(
            inputs[initial_indices].float(),
            references[initial_indices].float(),
            references[reference_indices].float(),
            compute_loss,
        )

    @torch.no_grad()
    def _compute_layer_activations(self, layer: Layer, upstream: Interventions) -> Tensor:
        samples = self.pairs.counterfactual
        if not upstream:
            return samples.cache.read_stored(layer)
        results = (
            self.runner.run_cached(
                samples, batch, upstream, captured_layers=[layer], stop_early=True
            )
            for batch in samples.split_batches()
        )
        dtype = samples.cache.config.dtype
        return torch.cat([result.activations[layer.name].to(dtype) for result in results])


class _WeightedSquaredError(torch.autograd.Function):
    """Half the weighted sum of squared errors, in fewer passes over memory than autograd takes."""

    @staticmethod
    def forward(context: Any, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        context.errors, context.weights = outputs - targets, weights
        return (context.errors.norm(dim=1, keepdim=True).square() * weights).sum() / 2  # type: ignore[no-any-return]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.errors.mul_(context.weights * gradients[0]), None, None
