"""An operator at the last candidate layer, trained on the model's outputs by backpropagation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot, pad

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.layer import Layer
from iid_correct.activations.runner import ModelRunner
from iid_correct.correction.operator import OPEN_GATE_BIAS, Operator, merge_operators_by_layer
from iid_correct.errors import ModelError
from iid_correct.fitting.config import FittingConfig
from iid_correct.fitting.trainer import minimize_loss
from iid_correct.numerics.statistics import sample_weighted_indices
from iid_correct.numerics.whitening import fit_whitening

ContextGate = tuple[Tensor, Tensor]  # filters (channel_count, 1), and biases (1,)


class OutputTask(NamedTuple):
    """Weighted images, with the class probabilities that the corrected model should give them."""

    inputs: Tensor  # (image_count, position_count, channel_count)
    probabilities: Tensor  # (image_count, class_count)
    weights: Tensor  # (image_count,)


def concatenate_tasks(*tasks: OutputTask) -> OutputTask:
    """Return one task with the images of all."""
    return OutputTask(*map(torch.cat, zip(*tasks, strict=True)))


@dataclass(frozen=True)
class OutputFitter:
    """Trains operators at `layer`, in addition to `upstream`, which may include one at `layer`."""

    runner: ModelRunner
    layer: Layer
    upstream: Sequence[Operator]
    rng: torch.Generator
    config: FittingConfig

    def __post_init__(self) -> None:
        if not self.runner.can_backpropagate_to(self.layer):
            raise ModelError(
                f"This correction is trained through the model after the layer {self.layer.name}, "
                "which needs gradients and no path around that layer. Pass a float model, and the "
                "output of a whole block in `layers`."
            )

    @torch.no_grad()
    def read_inputs(self, samples: CachedSamples, indices: Tensor | None = None) -> Tensor:
        """Return the activations that the operator would receive, in the cache's dtype."""
        earlier = merge_operators_by_layer(o for o in self.upstream if o.layer != self.layer.name)
        if not earlier:
            return samples.cache.read_stored(self.layer, indices)
        results = (
            self.runner.run_cached(
                samples, batch, earlier, captured_layers=[self.layer], stop_early=True
            )
            for batch in samples.split_batches(indices)
        )
        dtype = samples.cache.config.dtype
        return torch.cat([result.activations[self.layer.name].to(dtype) for result in results])

    @torch.no_grad()
    def predict_logits(self, inputs: Tensor, *operators: Operator) -> Tensor:
        """Return the logits for the result of `read_inputs`, on the CPU."""
        batches = inputs.split(self.config.output_batch_size)
        return torch.cat([self._run_model(batch, *operators).cpu() for batch in batches])

    def train_operator(self, task: OutputTask, gate: ContextGate | None = None) -> Operator:
        """Minimize the cross-entropy, starting from an operator that changes nothing.

        The gates start in their linear range, so the operator is close to a low-rank linear map.
        Without `gate` it acts on every image.
        """
        config, layer, rng, device = self.config, self.layer, self.rng, self.runner.device
        positions = self._sample_positions(task.inputs)
        regularization = config.gated if gate else config.ungated
        whitening = fit_whitening(positions, regularization.dimension_count)
        if not regularization.is_whitened:
            whitening = replace(whitening, scale=whitening.scale.max().expand_as(whitening.scale))
        dimension_count, unit_count = len(whitening.scale), config.unit_count - 1
        shift_scale = float((positions - whitening.mean).std())
        filters = torch.randn(dimension_count, unit_count, generator=rng).to(device)
        filters = (filters * config.initial_filter_norm / dimension_count**0.5).requires_grad_()
        biases = torch.zeros(unit_count, device=device, requires_grad=True)
        shifts = torch.zeros(unit_count, layer.channel_count, device=device, requires_grad=True)

        def build_operator() -> Operator:
            unit_filters, unit_biases = whitening.unwhiten_detectors(filters, biases)
            # The last unit is always open, and cancels the others' shifts at a gate of one half.
            tensors = [
                pad(unit_filters, (0, 1)),
                pad(unit_biases, (0, 1), value=OPEN_GATE_BIAS),
                torch.cat([shifts, -shifts.sum(0, keepdim=True) / 2]) * shift_scale,
                *(t.repeat_interleave(config.unit_count, -1).to(device) for t in gate or ()),
            ]
            return Operator(layer.name, layer.layout, layer.is_nonnegative, *tensors)

        shape = (config.output_step_count, config.output_batch_size)
        batches = sample_weighted_indices(task.weights, shape[0] * shape[1], rng).view(shape)
        keep_rate = 1 - regularization.channel_dropout

        def compute_loss(step: int) -> Tensor:
            keep = torch.rand(shape[1], 1, layer.channel_count, generator=rng) < keep_rate
            inputs = task.inputs[batches[step]] * (keep / keep_rate).to(device)
            logits = self._run_model(inputs, build_operator())
            return cross_entropy(logits, task.probabilities[batches[step]].to(device))

        rate = regularization.learning_rate
        groups = [([filters], 4 * rate / dimension_count**0.5), ([biases, shifts], rate)]
        minimize_loss(groups, compute_loss, config.output_step_count, config)
        return build_operator().to(device)

    def match_class_frequencies(self, operator: Operator, inputs: Tensor) -> Operator:
        """Adjust the constant unit, so that each class is predicted as often as without it."""
        config, device = self.config, self.runner.device
        original = one_hot(self.predict_logits(inputs).argmax(1), self.runner.class_count).float()
        temperature = float(self.predict_logits(inputs, operator).std(1).median()) / 2 + 1e-6
        offset = torch.zeros(1, self.layer.channel_count, device=device, requires_grad=True)
        scale = float(inputs[: config.output_batch_size].float().std())

        def build_operator() -> Operator:
            offsets = pad(scale * offset, (0, 0, len(operator.biases) - 1, 0))
            return replace(operator, shifts=operator.shifts + offsets)

        def compute_loss(_step: int) -> Tensor:
            batch = torch.randperm(len(inputs), generator=self.rng)[: 2 * config.output_batch_size]
            logits = self._run_model(inputs[batch], build_operator()) / temperature
            return (logits.softmax(1) - original[batch].to(device)).mean(0).square().sum()

        groups = [([offset], config.frequency_learning_rate)]
        minimize_loss(groups, compute_loss, config.output_step_count // 4, config)
        return build_operator().to(device)

    @cached_property
    def _fixed_operators(self) -> list[Operator]:
        return [operator for operator in self.upstream if operator.layer == self.layer.name]

    def _run_model(self, inputs: Tensor, *operators: Operator) -> Tensor:
        interventions = merge_operators_by_layer([*self._fixed_operators, *operators])
        return self.runner.run_forward(inputs, interventions, resume_layer=self.layer).logits

    @torch.enable_grad()
    def _sample_positions(self, inputs: Tensor) -> Tensor:
        """Sample positions by their gradient's norm, since a model may read only a class token."""
        probe = inputs[: self.config.output_batch_size].float().requires_grad_()
        (gradients,) = torch.autograd.grad(self._run_model(probe).amax(1).sum(), probe)
        weights = gradients.norm(dim=2).mean(0).cpu().repeat(len(inputs))
        indices = sample_weighted_indices(weights, 2 * self.config.initial_position_count, self.rng)
        return inputs.flatten(0, 1)[indices].float()
