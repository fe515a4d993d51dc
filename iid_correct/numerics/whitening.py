"""PCA whitening."""

from dataclasses import dataclass

import torch
from torch import Tensor

# A fraction of the mean variance. Without it, whitening amplifies the noise of dead channels.
RIDGE_FRACTION = 0.02
# A filter could grow without bound along an axis whose variance is below this fraction of the
# ridge, and so appear orthogonal to any signal.
MIN_VARIANCE_FRACTION = 1e-4
MAX_COVARIANCE_SAMPLE_COUNT = 16384


@dataclass(frozen=True)
class Whitening:
    """An affine map to coordinates in which each principal axis has about unit variance."""

    mean: Tensor  # (channel_count,)
    basis: Tensor  # (channel_count, dimension_count), orthonormal
    scale: Tensor  # (dimension_count,), standard deviations along the basis

    def __call__(self, activations: Tensor) -> Tensor:
        """Map (..., channel_count) to (..., dimension_count)."""
        projection = self.basis / self.scale
        return activations @ projection - self.mean @ projection

    def unwhiten_detectors(self, filters: Tensor, biases: Tensor) -> tuple[Tensor, Tensor]:
        """Convert detectors of whitened inputs to equivalent detectors of the original inputs."""
        original_filters = self.basis @ (filters / self.scale[:, None])
        return original_filters, biases + self.mean @ original_filters

    def unwhiten_directions(self, directions: Tensor) -> Tensor:
        """Convert displacements (..., dimension_count) to (..., channel_count)."""
        return (directions * self.scale) @ self.basis.T


def fit_whitening(points: Tensor, dimension_count: int = 256) -> Whitening:
    """Fit up to `dimension_count` leading principal axes of (point_count, channel_count)."""
    mean = points.mean(0)
    sample = points[:MAX_COVARIANCE_SAMPLE_COUNT] - mean
    ridge = RIDGE_FRACTION * sample.square().mean() + 1e-12
    axes = torch.eye(len(mean), device=mean.device)
    if len(mean) > 2 * dimension_count and len(sample) > dimension_count:
        # Subspace iteration is cubic in `dimension_count`, not in the channel count.
        axes = sample[:dimension_count].T
        for _ in range(2):
            axes = torch.linalg.qr(sample.T @ (sample @ axes)).Q
        sample = sample @ axes
    variances, rotation = torch.linalg.eigh((sample.T @ sample / len(sample)).double())
    rank = int((variances > MIN_VARIANCE_FRACTION * ridge).sum())
    dimension_count = max(1, min(dimension_count, rank))
    basis = axes @ rotation[:, -dimension_count:].float()
    scale = (variances[-dimension_count:].float().clamp(min=0) + ridge).sqrt()
    return Whitening(mean, basis, scale)
