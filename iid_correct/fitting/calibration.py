"""The guard: raising the biases until few predictions on clean images change."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.runner import ModelRunner
from iid_correct.correction.operator import Operator, merge_operators_by_layer
from iid_correct.fitting.config import FittingConfig


@dataclass(frozen=True)
class CalibrationResult:
    """The calibrated operators, and the fraction of changed predictions after and before."""

    operators: tuple[Operator, ...]
    change_rate: float
    uncalibrated_change_rate: float


def calibrate_biases(
    runner: ModelRunner,
    samples: CachedSamples,
    sample_indices: Tensor,
    operators: Sequence[Operator],
    config: FittingConfig,
    upstream: Sequence[Operator] = (),
) -> CalibrationResult:
    """Apply the smallest bias offset to `operators` that meets the limit, after `upstream`."""
    original = samples.logits[sample_indices]
    limit = config.max_prediction_change_rate * len(original)

    def compute_harm(operators: Sequence[Operator], rows: Tensor) -> Tensor:
        """Return whether each prediction changes, and its chance of changing on a new image."""
        logits = predict_logits(
            runner, samples, sample_indices[rows], [*upstream, *operators], config
        )
        is_changed = logits.argmax(1) != original[rows].argmax(1)
        return torch.stack([is_changed, estimate_change_risks(original, rows, logits)])

    all_rows, calibrated = torch.arange(len(original)), tuple(operators)
    harm = compute_harm(operators, all_rows)
    uncalibrated_change_rate = int(harm[0].sum()) / len(original)
    for offset in config.bias_offsets:
        if harm.sum(1).max() <= limit:
            break
        calibrated = tuple(operator.raise_threshold(offset) for operator in operators)
        # Most offsets fail on the samples that were harmed most, so those are checked first.
        rows = harm.sum(0).argsort(descending=True)[: config.screening_pair_count]
        screened = compute_harm(calibrated, rows).sum(1)
        reduction = screened[1] / harm[1, rows].sum().clamp(min=1e-9)
        if screened[0] <= limit and reduction * harm[1].sum() <= limit:
            harm = compute_harm(calibrated, all_rows)
    else:
        harm = compute_harm(calibrated, all_rows) if config.bias_offsets else harm
    return CalibrationResult(
        calibrated, int(harm[0].sum()) / len(original), uncalibrated_change_rate
    )


def predict_logits(
    runner: ModelRunner,
    samples: CachedSamples,
    sample_indices: Tensor,
    operators: Sequence[Operator],
    config: FittingConfig,
) -> Tensor:
    """Return the corrected logits, whose argmax equals that from the pixels.

    Resuming from the cache skips the early layers, but its rounding can flip a near tie. So the
    first batch runs both ways to measure the rounding error, and near ties run from the pixels.
    """
    if not len(sample_indices):
        return samples.logits[:0]
    interventions = merge_operators_by_layer(operators)
    exact = runner.predict_pixels(
        samples.pixels[sample_indices[: runner.batch_size]], interventions
    )
    if len(exact) == len(sample_indices):
        return exact
    logits = runner.predict_cached(samples, sample_indices, interventions)
    rounding_error = (logits[: len(exact)] - exact).abs().max()
    margins = logits.topk(2).values.diff()[:, 0].abs()
    is_near_tie = margins <= config.rounding_error_factor * rounding_error
    logits[: len(exact)], is_near_tie[: len(exact)] = exact, False
    for batch in samples.split_batches(is_near_tie.nonzero()[:, 0]):
        logits[batch] = runner.predict_pixels(samples.pixels[sample_indices[batch]], interventions)
    return logits


def estimate_change_risks(original: Tensor, rows: Tensor, corrected: Tensor) -> Tensor:
    """Return the chance that each row's change in logits would flip a new image's prediction.

    A model is too confident on its training images for predictions to flip. On new images the
    top-two margin is taken as exponential, with the median of `original`, and the change has
    either sign.
    """
    top = original.topk(2)
    margins = -top.values.diff()[:, 0]
    changes = (corrected.gather(1, top.indices[rows]).diff()[:, 0] + margins[rows]).abs()
    return (1 - torch.exp(-math.log(2) * changes / margins.median().clamp(min=1e-6))) / 2
