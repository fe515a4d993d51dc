"""Functions of the distance from an image's center, or from the zero frequency."""

from collections.abc import Sequence

import torch
from torch import Tensor

KNOT_COUNT = 9
BRIGHT_QUANTILE = 0.75


def compute_spatial_radii(size: Sequence[int]) -> Tensor:
    """Return (height, width), which is 0 at the center and 1 at the corners."""
    rows, columns = (torch.linspace(-1, 1, length) for length in size)
    return torch.hypot(rows[:, None], columns) / 2**0.5


def compute_frequency_radii(size: Sequence[int]) -> Tensor:
    """Return the shape of `fft2`, which is 0 at the zero frequency and 1 from Nyquist's on."""
    rows, columns = map(torch.fft.fftfreq, size)
    return (2 * torch.hypot(rows[:, None], columns)).clamp(max=1)


def interpolate_profile(knots: Sequence[float], radii: Tensor) -> Tensor:
    """Evaluate a piecewise linear function, whose knots are evenly spaced on [0, 1]."""
    values, positions = torch.tensor([*knots, knots[-1]]), radii * (len(knots) - 1)
    return values[positions.long()].lerp(values[positions.long() + 1], positions.frac())


def compute_shading_profile(pixels: Tensor) -> Tensor:
    """Return the brightness of a batch's brighter pixels at each knot."""
    luma = pixels.float().mean(1).quantile(BRIGHT_QUANTILE, dim=0)
    return _average_rings(luma, compute_spatial_radii(luma.shape))


def compute_spectrum_profile(pixels: Tensor) -> Tensor:
    """Return a batch's median amplitude at each knot. A window removes the borders' leakage."""
    luma = pixels.float().mean(1)
    rows, columns = map(torch.hann_window, luma.shape[1:])
    amplitudes = torch.fft.fft2(luma * rows[:, None] * columns).abs().median(0).values
    return _average_rings(amplitudes, compute_frequency_radii(luma.shape[1:]))


def _average_rings(values: Tensor, radii: Tensor) -> Tensor:
    rings = (radii * (KNOT_COUNT - 1)).round().long().flatten()
    return rings.bincount(values.flatten(), KNOT_COUNT) / rings.bincount(None, KNOT_COUNT).clamp(1)
