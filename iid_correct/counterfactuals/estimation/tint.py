"""Estimation of a uniform color cast, from the reduction of each channel's range."""

import torch
from torch import Tensor

from iid_correct.counterfactuals.estimation.config import EstimationConfig

PIXEL_STRIDE = 3
PIXELS_PER_OUTLIER = 500


def estimate_tint(tinted: Tensor, references: Tensor, config: EstimationConfig) -> Tensor | None:
    """Return RGBA (channel_count + 1, height, width), or None if the ranges are not reduced."""
    (lower, upper), (reference_lower, reference_upper) = (
        (minima.quantile(config.tint_quantile, 0), maxima.quantile(1 - config.tint_quantile, 0))
        for minima, maxima in map(_compute_channel_ranges, (tinted, references))
    )
    reference_range = (reference_upper - reference_lower).sum().clamp(min=1e-6)
    transmittance = ((upper - lower).sum() / reference_range).clamp(max=1)
    if transmittance > config.max_tint_transmittance:
        return None
    offset = (lower + upper - transmittance * (reference_lower + reference_upper)) / 2
    color = (offset / (1 - transmittance)).clamp(0, 1)
    return torch.cat([color, 1 - transmittance[None]])[:, None, None].expand(-1, *tinted.shape[2:])


def is_consistent_with_tint(pixels: Tensor, rgba: Tensor, config: EstimationConfig) -> Tensor:
    """Return whether each image stays within the range that the tint leaves."""
    minima, maxima = _compute_channel_ranges(pixels)
    alpha = rgba[-1, 0, 0]
    lower = rgba[:-1, 0, 0] * alpha
    upper, tolerance = lower + 1 - alpha, config.tint_tolerance
    return ((minima > lower - tolerance) & (maxima < upper + tolerance)).all(1)


def _compute_channel_ranges(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's robust minimum and maximum, as (image_count, channel_count)."""
    values = pixels[..., ::PIXEL_STRIDE, ::PIXEL_STRIDE].flatten(2).float()
    rank = 1 + values.shape[2] // PIXELS_PER_OUTLIER
    return values.topk(rank, largest=False).values[..., -1], values.topk(rank).values[..., -1]
