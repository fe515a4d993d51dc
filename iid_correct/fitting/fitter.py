"""From targets to calibrated operators, with their evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.layer import Layer
from iid_correct.activations.runner import ModelRunner
from iid_correct.correction.monitor import Monitor
from iid_correct.correction.operator import Operator, merge_operators_by_layer
from iid_correct.correction.schema import Evaluation, FitMethod
from iid_correct.counterfactuals.dataset import SampleSplit, split_samples
from iid_correct.errors import ParameterError
from iid_correct.fitting.calibration import calibrate_biases
from iid_correct.fitting.config import DEFAULT_FITTING_CONFIG, FittingConfig
from iid_correct.fitting.cost import CostModel
from iid_correct.fitting.degradation import fit_degradation_operator
from iid_correct.fitting.monitor import fit_monitor
from iid_correct.fitting.output_fit import OutputFitter
from iid_correct.fitting.selection import OperatorSelector
from iid_correct.fitting.target import Target
from iid_correct.fitting.unguarded import fit_unguarded_operator
from iid_correct.fitting.verdict import Evaluator, merge_evaluations


@dataclass(frozen=True)
class FitResult:
    """Operators on the CPU, and the samples that none of them was trained on."""

    operators: tuple[Operator, ...]
    monitor: Monitor
    evaluation: Evaluation
    held_out_indices: Tensor


@dataclass(frozen=True)
class CorrectionFitter:
    """Fits operators on one cached sample.

    Attributes:
        runner: The model.
        samples: The learning images.
        layers: The candidate layers for trained operators. With none, only the paper's is fitted.
        rng: The only source of randomness.
        labels: The samples' class indices. Only a target with groups is fitted on them.
        force: Whether to skip bias calibration.
        config: The thresholds.
    """

    runner: ModelRunner
    samples: CachedSamples
    layers: Sequence[Layer]
    rng: torch.Generator
    labels: Tensor | None = None
    force: bool = False
    config: FittingConfig = DEFAULT_FITTING_CONFIG

    @cached_property
    def cost_model(self) -> CostModel:
        """The serving cost of operators on this model."""
        return CostModel(self.runner.layers, self.runner.flops, self.config)

    @property
    def can_fit_outputs(self) -> bool:
        """Whether the last layer has gradients. If not, a degradation is fitted like a mark."""
        return bool(self.layers) and self.runner.can_backpropagate_to(self.layers[-1])

    def fit_targets(self, targets: Sequence[Target]) -> FitResult:
        """Return one correction: first for marks, then degradations, then what all images have."""
        guarded = [target for target in targets if target.is_guarded]
        unguarded = [target for target in targets if not target.is_guarded]
        operators: list[Operator] = []
        evaluations, is_held_out = [], torch.ones(len(self.samples), dtype=torch.bool)
        if guarded:
            positive_mask = torch.stack([target.positive_mask for target in guarded]).any(0)
            split = split_samples(positive_mask, self.config.training_pair_count)
            operators, evaluation = self._fit_guarded(guarded, split, bool(unguarded))
            evaluations.append(evaluation)
            is_held_out[split.training] = False
        if unguarded:
            fitter = self._create_output_fitter(operators)
            operator, evaluation = fit_unguarded_operator(
                fitter, self.samples, unguarded, self.labels
            )
            operators, evaluations = [*operators, operator], [*evaluations, evaluation]
            is_held_out[:] = False
        for target in targets:
            if target.positives.samples is self.samples:
                is_held_out[target.positives.indices] = False
        operators = list(merge_operators_by_layer(operators).values())
        evaluation = merge_evaluations(evaluations).replace_fields(
            pairs=tuple(target.pair_kind for target in targets),
            cost=self.cost_model.estimate_total_cost(operators),
        )
        monitor = fit_monitor(self.runner, self.samples, targets, operators, self.config)
        cpu_operators = tuple(operator.to("cpu") for operator in operators)
        return FitResult(cpu_operators, monitor, evaluation, is_held_out.nonzero()[:, 0])

    def _fit_guarded(
        self, targets: Sequence[Target], split: SampleSplit, has_unguarded: bool
    ) -> tuple[list[Operator], Evaluation]:
        runner, samples = self.runner, self.samples
        config = replace(self.config, bias_offsets=()) if self.force else self.config
        degradations = [t for t in targets if t.is_degradation and self.can_fit_outputs]
        method: FitMethod = "refined"
        operators: list[Operator] = []
        if marks := [t for t in targets if not (t.is_degradation and self.can_fit_outputs)]:
            cost_model, unit_count = (
                self.cost_model,
                config.unit_count * (bool(degradations) + has_unguarded),
            )
            if unit_count and self.layers:
                reserved_cost = cost_model.estimate_layer_cost(self.layers[-1], unit_count)
                cost_model = replace(cost_model, reserved_cost=reserved_cost)
            selector = OperatorSelector(runner, samples, self.layers, self.rng, cost_model, config)
            method, calibration, _ = selector.select_operators(marks, split)
            operators += calibration.operators
        if degradations:
            fitter = self._create_output_fitter(operators)
            operator = fit_degradation_operator(fitter, samples, degradations, split)
            calibration = calibrate_biases(
                runner, samples, split.validation, [operator], config, operators
            )
            operators += calibration.operators
        evaluator = Evaluator(runner, samples, operators, self.labels, config)
        return operators, evaluator.evaluate_guarded(targets, split, method, calibration, self.rng)

    def _create_output_fitter(self, upstream: Sequence[Operator]) -> OutputFitter:
        if not self.layers:
            raise ParameterError(
                "One unit cannot remove a background or fit class labels. Set `fit` to auto."
            )
        return OutputFitter(self.runner, self.layers[-1], [*upstream], self.rng, self.config)
