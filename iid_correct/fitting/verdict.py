"""The figures that are reported for a correction, and the reasons to reject it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.runner import ModelRunner
from iid_correct.correction.operator import Operator
from iid_correct.correction.schema import Evaluation, FitMethod, Measurement, Metric
from iid_correct.counterfactuals.dataset import PairDataset, SampleSplit, generate_pairs
from iid_correct.fitting.calibration import CalibrationResult, predict_logits
from iid_correct.fitting.config import FittingConfig
from iid_correct.fitting.objectives.pair_divergence import PairDivergence
from iid_correct.fitting.target import Target
from iid_correct.numerics.statistics import (
    SIGNIFICANCE_LEVEL,
    compute_binomial_interval,
    compute_mcnemar_p_value,
)

EMPTY_EVALUATION = Evaluation(
    method="refined", pairs=(), restored=None, cost=0, unflagged=0, changed=0, changed_unguarded=0
)


@dataclass(frozen=True)
class Evaluator:
    """Measures `operators` on pairs and on real images."""

    runner: ModelRunner
    samples: CachedSamples
    operators: Sequence[Operator]
    labels: Tensor | None
    config: FittingConfig

    def evaluate_guarded(
        self,
        targets: Sequence[Target],
        split: SampleSplit,
        method: FitMethod,
        calibration: CalibrationResult,
        rng: torch.Generator,
    ) -> Evaluation:
        """Evaluate on new pairs of `split.test`, and on the real images with the shortcut."""
        evaluation = EMPTY_EVALUATION.replace_fields(
            method=method,
            unflagged=len(split.validation),
            changed=calibration.change_rate,
            changed_unguarded=calibration.uncalibrated_change_rate,
        )
        generators, pair_effect = [t.generator for t in targets if t.generator], 0.0
        if generators:
            pair_count = self.config.validation_pair_count
            pairs = generate_pairs(
                self.runner, self.samples, generators, split.test, pair_count, rng
            )
            evaluation, pair_effect = self.evaluate_pairs(evaluation, pairs)
        if len(generators) < len(targets):
            evaluation = _add_failure(
                evaluation, "No pairs could be generated for a concept, so its effect is unknown."
            )
        for target in targets:
            evaluation = self._evaluate_examples(evaluation, target, pair_effect)
        return self._evaluate_positives(evaluation, split.positive)

    def evaluate_pairs(
        self, evaluation: Evaluation, pairs: PairDataset
    ) -> tuple[Evaluation, float]:
        """Return `evaluation` with the pairs' figures, and the mean change in their logits."""
        generated = pairs.counterfactual
        logits = self._predict_logits(generated, generated.all_indices)
        restored, interval = PairDivergence(self.runner, pairs, self.config).measure_recovery(
            logits
        )
        expected = pairs.reference.logits[pairs.reference_indices].argmax(1)
        before, after = (values.argmax(1) != expected for values in (generated.logits, logits))
        evaluation = evaluation.replace_fields(
            restored=restored,
            restored_interval=interval,
            measurements=[create_measurement("changed", "generated", before, after)],
        )
        if restored < self.config.min_recovery:
            evaluation = _add_failure(
                evaluation,
                f"It removes {restored:.0%} of the effect on generated pairs, and the minimum is "
                f"{self.config.min_recovery:.0%}.",
            )
        return evaluation, _compute_logit_change(generated.logits, logits)

    def _evaluate_examples(
        self, evaluation: Evaluation, target: Target, pair_effect: float
    ) -> Evaluation:
        """Pairs show that the fit worked. Only real images show that the pairs were right."""
        samples, indices = target.positives
        if not len(indices):
            return evaluation
        original, corrected = samples.logits[indices], self._predict_logits(samples, indices)
        effect = _compute_logit_change(original, corrected)
        if effect < self.config.min_real_effect_ratio * pair_effect:
            evaluation = _add_failure(
                evaluation,
                f"It changes real images with the shortcut only {effect / pair_effect:.0%} as much "
                "as generated ones, so the pairs do not imitate them.",
            )
        if target.example_labels is None:
            return evaluation
        before, after = (t.argmax(1) == target.example_labels for t in (original, corrected))
        measurement = create_measurement("example accuracy", "real", before, after)
        evaluation = evaluation.replace_fields(measurements=[measurement, *evaluation.measurements])
        if measurement.after > measurement.before:
            return evaluation
        return _add_failure(evaluation, "It does not raise the accuracy on the labeled examples.")

    def _evaluate_positives(self, evaluation: Evaluation, indices: Tensor) -> Evaluation:
        if not len(indices):
            return evaluation
        original = self.samples.logits[indices].argmax(1)
        corrected = self._predict_logits(self.samples, indices).argmax(1)
        evaluation = evaluation.replace_fields(
            flagged_changed=float((original != corrected).float().mean())
        )
        if self.labels is None:
            return evaluation
        before, after = torch.stack([original, corrected]) == self.labels[indices]
        measurement = create_measurement("accuracy", "real", before, after)
        evaluation = evaluation.replace_fields(
            flagged_accuracy=(measurement.before, measurement.after),
            measurements=[measurement, *evaluation.measurements],
        )
        if 1 - measurement.before >= self.config.min_error_rate and _is_gain(after, before):
            return _add_failure(
                evaluation, "It lowers the accuracy on real images with the concept."
            )
        return evaluation

    def _predict_logits(self, samples: CachedSamples, indices: Tensor) -> Tensor:
        return predict_logits(self.runner, samples, indices, self.operators, self.config)


def evaluate_groups(
    original: Tensor, corrected: Tensor, labels: Tensor, groups: Tensor, config: FittingConfig
) -> Evaluation:
    """Require a significant gain in the weakest group, and no significant loss overall."""
    before, after = original == labels, corrected == labels
    counts = groups.bincount()
    error_rates = groups[~before].bincount(minlength=len(counts)) / counts.clamp(min=1)
    is_tested = counts >= min(config.min_group_size, int(counts.max()))
    is_weakest = groups == error_rates.where(is_tested, -1).argmax()
    evaluation = EMPTY_EVALUATION.replace_fields(
        measurements=[
            create_measurement("weakest group", "real", before[is_weakest], after[is_weakest]),
            create_measurement("accuracy", "real", before, after),
        ]
    )
    if not _is_gain(before[is_weakest], after[is_weakest]):
        evaluation = _add_failure(evaluation, "Its gain in the weakest group is not significant.")
    if _is_gain(after, before):
        evaluation = _add_failure(evaluation, "It lowers the overall accuracy significantly.")
    return evaluation


def merge_evaluations(evaluations: Sequence[Evaluation]) -> Evaluation:
    """Return the first stage's evaluation, with the lowest recovery and every stage's findings."""
    weakest = min(evaluations, key=lambda e: 2 if e.restored is None else e.restored)
    return evaluations[0].replace_fields(
        restored=weakest.restored,
        restored_interval=weakest.restored_interval,
        class_changes=evaluations[-1].class_changes,
        measurements=[item for evaluation in evaluations for item in evaluation.measurements],
        failures=[item for evaluation in evaluations for item in evaluation.failures],
    )


def create_measurement(
    metric: Metric, origin: Literal["real", "generated"], before: Tensor, after: Tensor
) -> Measurement:
    """Summarize two boolean outcomes per image."""
    image_count, before_count, after_count = len(before), int(before.sum()), int(after.sum())
    return Measurement(
        metric=metric,
        origin=origin,
        images=image_count,
        before=before_count / image_count,
        after=after_count / image_count,
        before_interval=compute_binomial_interval(before_count, image_count),
        after_interval=compute_binomial_interval(after_count, image_count),
    )


def _is_gain(before: Tensor, after: Tensor) -> bool:
    fixed_count, broken_count = int((after & ~before).sum()), int((before & ~after).sum())
    return compute_mcnemar_p_value(fixed_count, broken_count) <= SIGNIFICANCE_LEVEL


def _add_failure(evaluation: Evaluation, reason: str) -> Evaluation:
    return evaluation.replace_fields(failures=[*evaluation.failures, reason])


def _compute_logit_change(original: Tensor, corrected: Tensor) -> float:
    return float((corrected - original).std(1).mean())
