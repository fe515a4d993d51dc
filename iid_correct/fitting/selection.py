"""The choice of layers and method for artifacts that cover a part of an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.layer import Layer
from iid_correct.activations.runner import ModelRunner
from iid_correct.correction.operator import Operator, merge_operators_by_layer
from iid_correct.correction.schema import FitMethod
from iid_correct.counterfactuals.dataset import SampleSplit, generate_pairs
from iid_correct.detection.effects import build_uncalibrated_operator
from iid_correct.fitting.calibration import CalibrationResult, calibrate_biases
from iid_correct.fitting.candidate import CorrectionCandidate
from iid_correct.fitting.config import FittingConfig
from iid_correct.fitting.cost import CostModel
from iid_correct.fitting.objectives.activation_regression import ActivationRegression
from iid_correct.fitting.objectives.base import Objective, ValidationSet
from iid_correct.fitting.objectives.pair_divergence import PairDivergence
from iid_correct.fitting.search import LayerSearch
from iid_correct.fitting.single_unit import fit_single_unit
from iid_correct.fitting.target import Target
from iid_correct.fitting.trainer import train_operator


class Selection(NamedTuple):
    """The chosen operators."""

    method: FitMethod
    calibration: CalibrationResult
    candidate: CorrectionCandidate | None  # None if there are no pairs to validate on


@dataclass(frozen=True)
class OperatorSelector:
    """Trains operators at `layers`, and compares them with the paper's on validation pairs."""

    runner: ModelRunner
    samples: CachedSamples
    layers: Sequence[Layer]
    rng: torch.Generator
    cost_model: CostModel
    config: FittingConfig

    def select_operators(self, targets: Sequence[Target], split: SampleSplit) -> Selection:
        """Return the best calibrated operators for `targets`."""
        runner, samples, config = self.runner, self.samples, self.config
        generators = [target.generator for target in targets if target.generator]
        unpaired_operators = [
            build_uncalibrated_operator(samples, target.concepts[0], target.positives)
            for target in targets
            if not target.generator
        ]
        if not generators:
            return Selection("paper", self._calibrate_biases(unpaired_operators, split), None)

        generate = partial(generate_pairs, runner, samples, generators)
        validation_pairs = generate(split.selection, config.validation_pair_count, self.rng)
        validation = PairDivergence(runner, validation_pairs, config)

        def keep_better(
            best: Selection | None, method: FitMethod, candidate: CorrectionCandidate
        ) -> Selection:
            # Calibration can only weaken a candidate, so one that is already worse is skipped.
            if best and best.candidate and not candidate.is_better_than(best.candidate):
                return best
            calibration = self._calibrate_biases([*candidate.operators, *unpaired_operators], split)
            if calibration.operators != candidate.operators:
                candidate = CorrectionCandidate(calibration.operators, validation, self.cost_model)
            if best and best.candidate and not candidate.is_better_than(best.candidate):
                return best
            return Selection(method, calibration, candidate)

        best = None
        if self.layers:
            training_pairs = generate(split.training, config.training_pair_count, self.rng)
            objective = ActivationRegression(runner, training_pairs, config)
            search = LayerSearch(self.layers, partial(self._train_candidate, objective, validation))
            first_candidate = search.find_best_candidate()
            best = keep_better(None, "refined", first_candidate)
            if best.candidate is not first_candidate:  # Calibration changed it.
                for candidate in search.find_other_candidates():
                    best = keep_better(best, "refined", candidate)
            assert best.candidate
            is_sufficient = best.candidate.compute_recovery() >= config.fallback_recovery_threshold
            if is_sufficient or not all(target.concepts for target in targets):
                return best
        screening_pairs = validation_pairs.select_first(config.validation_pair_count // 2)
        operators = self._fit_single_units(targets, PairDivergence(runner, screening_pairs, config))
        return keep_better(
            best, "paper", CorrectionCandidate(operators, validation, self.cost_model)
        )

    def _train_candidate(
        self,
        objective: Objective,
        validation: ValidationSet,
        layer: Layer,
        upstream: Sequence[Operator],
    ) -> CorrectionCandidate | None:
        if not (unit_count := self.cost_model.select_unit_count(layer, upstream)):
            return None
        task = objective.create_task(layer, merge_operators_by_layer(upstream), self.rng)
        operator = train_operator(task, layer, unit_count, self.rng, self.config)
        return CorrectionCandidate([*upstream, operator], validation, self.cost_model)

    def _fit_single_units(
        self, targets: Sequence[Target], validation: ValidationSet
    ) -> list[Operator]:
        operators: list[Operator] = []

        def compute_recovery(operator: Operator) -> float:
            candidate = CorrectionCandidate([*operators, operator], validation, self.cost_model)
            return candidate.compute_recovery()

        for target in targets:
            if target.generator:
                operators.append(
                    fit_single_unit(self.samples, target, compute_recovery, self.config)
                )
        return operators

    def _calibrate_biases(
        self, operators: Sequence[Operator], split: SampleSplit
    ) -> CalibrationResult:
        return calibrate_biases(self.runner, self.samples, split.validation, operators, self.config)
