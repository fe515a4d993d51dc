"""Phase correlation of edge maps, which finds a repeated pattern at any offset."""

import torch
from torch import Tensor
from torch.fft import fft2, ifft2
from torch.nn.functional import pad

# Gradients saturate at this magnitude, so that a high-contrast scene cannot mask a faint pattern.
EDGE_SATURATION = 0.05


def compute_gradients(pixels: Tensor) -> Tensor:
    """Map (..., height, width) to forward differences (2, ..., height, width): x, then y."""
    pixels = pixels.float()
    return torch.stack([pad(pixels.diff(dim=-1), (0, 1)), pad(pixels.diff(dim=-2), (0, 0, 0, 1))])


def compute_edge_field(pixels: Tensor) -> Tensor:
    """Map (image_count, channel_count, height, width) to saturated complex gradients."""
    gradients = compute_gradients(pixels.float().mean(1))
    return torch.complex(*(gradients / (gradients.square().sum(0).sqrt() + EDGE_SATURATION)))


def compute_phase_spectra(edge_fields: Tensor) -> Tensor:
    """Return unit-magnitude spectra, whose correlation has sharp peaks."""
    return torch.sgn(fft2(edge_fields))


def find_correlation_peaks(spectra: Tensor, reference_spectrum: Tensor) -> tuple[Tensor, Tensor]:
    """Return each peak's z-score (4 to 5 for unrelated images) and (row, column) offset."""
    correlation = ifft2(spectra * reference_spectrum.conj()).real
    flat_correlation = correlation.flatten(1)
    peaks, peak_indices = flat_correlation.max(1)
    offsets = torch.stack(torch.unravel_index(peak_indices, correlation.shape[1:]), 1)
    return peaks / flat_correlation.std(1).clamp(min=1e-12), offsets


def compute_median_peak(pixels: Tensor) -> float:
    """Return the median z-score of the correlation peaks between consecutive images."""
    spectra = compute_phase_spectra(compute_edge_field(pixels))
    return float(find_correlation_peaks(spectra, spectra.roll(1, 0))[0].median())
