"""The losses of the IID paper. `outputs` are (patch_count, concept_count), strictly positive."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

ACTIVITY_EXPONENT = 1.1  # gamma
SELF_WEIGHT_EXPONENT = 4  # nu
# Relative damping of the pseudo-inverse, which nearly parallel detectors make ill-conditioned.
SHIFT_DAMPING = 1e-4


def reduce_self_weighted(losses: Tensor) -> Tensor:
    """Return equation 3, a smooth maximum."""
    weights = losses.detach() ** SELF_WEIGHT_EXPONENT
    return (weights * losses).sum() / weights.sum().clamp(min=1e-30)


def compute_patch_entropies(outputs: Tensor) -> Tensor:
    """Return equation 11: the entropy in bits of each patch's assignment to concepts."""
    probabilities = outputs / outputs.sum(1, keepdim=True)
    return -(probabilities * probabilities.log2()).sum(1)


def compute_explanation_coefficients(outputs: Tensor) -> Tensor:
    """Return the pixel explanation coefficients of A.6."""
    return outputs.max(1).values


def compute_sparsity_loss(entropies: Tensor, weights: Tensor) -> Tensor:
    """Return equation 17, or 12 under equal weights."""
    return (weights * entropies).sum() / weights.sum()


def compute_max_activation_loss(outputs: Tensor, weights: Tensor) -> Tensor:
    """Return equation 18, or 13 under equal weights."""
    return -(weights * (outputs * outputs.log2()).sum(1) / outputs.sum(1)).sum() / weights.sum()


def compute_activities(outputs: Tensor) -> Tensor:
    """Return each detector's sharpened fraction of the patches, for equations 4 and 14."""
    return (ACTIVITY_EXPONENT * outputs.log()).exp().mean(0)


def compute_inactivity_loss(activities: Tensor, tau: float) -> Tensor:
    """Return the inactive classifier loss, equation 14."""
    return (1 - activities * len(activities) / tau).relu().mean()


def compute_excess_activity_loss(activities: Tensor, rho: float) -> Tensor:
    """Return the excessively active classifier loss, equation 4."""
    return reduce_self_weighted((activities - rho).relu() / (1 - rho))


def compute_explanation_loss(coefficients: Tensor, mu: float) -> Tensor:
    """Return the dataset explanation loss, equation 16."""
    return (1 - coefficients.mean() / mu).relu()


def compute_orthogonality_loss(filters: Tensor, signals: Tensor) -> Tensor:
    """Return the RMS cosine between each filter and the other concepts' signals (section 3.3)."""
    cosines = normalize(signals, dim=1) @ normalize(filters, dim=0)
    return ((cosines - cosines.diag().diag()).square().mean() + 1e-12).sqrt()


def compute_shift_matrix(filters: Tensor, signals: Tensor) -> Tensor:
    """Return the matrix from detector logits to a displacement in the span of `signals`.

    This is section 3.4 (ii), and 3.4 (i) when `signals` is `filters.T`.
    """
    signals = normalize(signals, dim=1)
    responses = signals @ filters
    gram = responses.T @ responses
    identity = torch.eye(len(gram), device=gram.device)
    damping = SHIFT_DAMPING * gram.diag().mean().detach() * identity
    shift_matrix: Tensor = torch.linalg.solve(gram + damping, responses.T @ signals)
    return shift_matrix


def compute_uncertainty_loss(logits: Tensor) -> Tensor:
    """Return equation 6, from the model's logits on shifted activations."""
    return (logits.softmax(1) * logits.log_softmax(1)).sum(1).mean() / math.log(2)


def compute_baseline_influence_loss(shifted_logits: Tensor, original_logits: Tensor) -> Tensor:
    """Return equation 19, from the model's logits with and without an added concept."""
    log_ratios = shifted_logits.log_softmax(1) - original_logits.to(shifted_logits).log_softmax(1)
    return -(shifted_logits.softmax(1) * log_ratios).sum(1).mean()
