"""Estimators of a concept's direction."""

from torch import Tensor
from torch.nn.functional import normalize


def estimate_signal_vectors(patches: Tensor, logits: Tensor) -> Tensor:
    """Return unit vectors (concept_count, channel_count): equation 1 on the positives (A.3).

    A concept with fewer than two positives uses its two highest-scoring patches.
    """
    second_highest = logits.detach().topk(2, dim=0).values[-1]
    positive_mask = (logits.detach() >= second_highest.clamp(max=0)).to(patches.dtype)
    mean_logits = (positive_mask * logits).sum(0) / positive_mask.sum(0)
    # Centering one factor of a covariance suffices. The epsilon adds the mean patch, which
    # matters only if the positives are identical and so have no covariance.
    weights = positive_mask * (logits - mean_logits + 1e-6)
    return normalize(weights.T @ patches, dim=1)


def estimate_pattern_vectors(patches: Tensor, positive_mask: Tensor) -> Tensor:
    """Return unit Pattern-CAVs (2.2), for a mask of shape (patch_count, concept_count)."""
    positives, negatives = positive_mask.to(patches.dtype), (~positive_mask).to(patches.dtype)
    weights = positives / positives.sum(0).clamp(min=1) - negatives / negatives.sum(0).clamp(min=1)
    return normalize(weights.T @ patches, dim=1)
