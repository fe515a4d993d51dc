"""Registration of images on a shared mark, and detection of that mark in other images."""

import torch
from torch import Tensor
from torch.fft import fft2, ifft2

from iid_correct.counterfactuals.estimation.config import EstimationConfig
from iid_correct.numerics.phase_correlation import (
    compute_edge_field,
    compute_phase_spectra,
    find_correlation_peaks,
)

BATCH_SIZE = 32


def register_images(pixels: Tensor, config: EstimationConfig) -> tuple[Tensor, Tensor] | None:
    """Return the indices of the images that share a mark, and its (row, column) offset in each."""
    edge_fields, min_z_score = compute_edge_field(pixels), config.min_peak_z_score
    spectra = compute_phase_spectra(edge_fields)
    references = spectra[: config.registration_start_count]
    z_scores, offsets = max(
        (find_correlation_peaks(spectra, reference) for reference in references),
        key=lambda peaks: float(peaks[0].clamp(max=2 * min_z_score).sum()),
    )
    if (z_scores > min_z_score).sum() < config.min_match_count // 2:
        return None
    for _ in range(2):
        # Each image against the sum of the others, in which the scenes cancel and the mark adds up.
        aligned = roll_images(edge_fields, -offsets) * (z_scores > min_z_score)[:, None, None]
        references = compute_phase_spectra(aligned.sum(0) - aligned)
        z_scores, offsets = find_correlation_peaks(spectra, references)
    indices = (z_scores > min_z_score).nonzero()[:, 0]
    if len(indices) < config.min_match_count:
        return None
    unique_offsets, counts = offsets[indices].unique(dim=0, return_counts=True)
    return indices, offsets[indices] - unique_offsets[counts.argmax()]


def roll_images(images: Tensor, offsets: Tensor) -> Tensor:
    """Shift each image cyclically by its own (row, column) offset."""
    pairs = zip(images, offsets.tolist(), strict=True)
    return torch.stack([image.roll(offset, (-2, -1)) for image, offset in pairs])


def compute_match_scores(
    pixels: Tensor, aligned_pixels: Tensor, alpha: Tensor, has_random_location: bool
) -> Tensor:
    """Correlate each image with the edges that `aligned_pixels` share where `alpha` is positive.

    The aligned images score 1 on average, and images without the mark about 0.
    """
    template = compute_edge_field(aligned_pixels).mean(0) * (alpha > 0)
    template = template * template.abs()
    self_correlation = (template.abs() ** 1.5).sum().clamp(min=1e-12)
    scores = []
    for edge_fields in map(compute_edge_field, pixels.split(BATCH_SIZE)):
        if has_random_location:
            scores.append(ifft2(fft2(edge_fields) * fft2(template).conj()).real.amax((1, 2)))
        else:
            scores.append((edge_fields * template.conj()).real.sum((1, 2)))
    return torch.cat(scores) / self_correlation
