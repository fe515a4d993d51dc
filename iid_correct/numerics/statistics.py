"""Rank statistics, divergences, exact binomial tests, and sampling."""

import torch
from scipy import special
from torch import Tensor
from torch.nn.functional import kl_div

SIGNIFICANCE_LEVEL = 0.05
BOOTSTRAP_SAMPLE_COUNT = 2000
MIN_CRAMERS_V = 0.3


def compute_auroc(positive_scores: Tensor, negative_scores: Tensor) -> Tensor:
    """Return the AUROC of each column of two (sample_count, ...) tensors. A tie counts half."""
    positives = positive_scores.movedim(0, -1).contiguous()
    negatives = negative_scores.movedim(0, -1).sort().values.contiguous()
    lower_counts = torch.searchsorted(negatives, positives)
    higher_counts = len(negative_scores) - torch.searchsorted(negatives, positives, right=True)
    pair_count = len(positive_scores) * len(negative_scores)
    return (lower_counts - higher_counts).sum(-1) / pair_count / 2 + 0.5


def compute_kl_divergence(logits: Tensor, reference_logits: Tensor) -> Tensor:
    """Return each row's KL(reference || prediction), from (sample_count, class_count) logits."""
    target = reference_logits.to(logits.device).log_softmax(1)
    return kl_div(logits.log_softmax(1), target, reduction="none", log_target=True).sum(1)


# These use scipy.special, because importing scipy.stats would slow every command's start.
def compute_mcnemar_p_value(fixed_count: int, broken_count: int) -> float:
    """Return the one-sided exact McNemar p-value for more predictions fixed than broken."""
    return float(special.bdtr(broken_count, fixed_count + broken_count, 0.5))


def compute_binomial_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Return the 95% Clopper-Pearson interval of a proportion."""
    failure_count, tail = trial_count - success_count, SIGNIFICANCE_LEVEL / 2
    lower = special.betaincinv(success_count, failure_count + 1, tail) if success_count else 0
    upper = special.betaincinv(success_count + 1, failure_count, 1 - tail) if failure_count else 1
    return float(lower), float(upper)


def sample_weighted_indices(weights: Tensor, sample_count: int, rng: torch.Generator) -> Tensor:
    """Sample with replacement. `torch.multinomial` is limited to 2**24 categories."""
    cumulative_weights = weights.double().cumsum(0)
    points = torch.rand(sample_count, generator=rng, dtype=torch.float64) * cumulative_weights[-1]
    return torch.searchsorted(cumulative_weights, points)


def create_rng(seed: int) -> torch.Generator:
    """Return a seeded CPU generator, so that results do not depend on the device or global RNG."""
    return torch.Generator().manual_seed(seed)


def compute_ratio_interval(numerators: Tensor, denominators: Tensor) -> tuple[float, float]:
    """Return the 95% bootstrap interval of the ratio of two paired means."""
    shape = (BOOTSTRAP_SAMPLE_COUNT, len(numerators))
    indices = torch.randint(len(numerators), shape, generator=create_rng(0))
    ratios = numerators[indices].mean(1) / denominators[indices].mean(1).clamp(min=1e-9)
    tail = SIGNIFICANCE_LEVEL / 2
    return float(ratios.quantile(tail)), float(ratios.quantile(1 - tail))


def is_associated(categories: Tensor, mask: Tensor) -> bool:
    """Return whether `mask` depends significantly on the category, with a Cramer's V of note."""
    _, indices, counts = categories.unique(return_inverse=True, return_counts=True)
    rate, degrees_of_freedom = float(mask.float().mean()), len(counts) - 1
    if not (0 < rate < 1 and degrees_of_freedom):
        return False
    residuals = indices[mask].bincount(minlength=len(counts)) - rate * counts
    statistic = float((residuals.square() / counts).sum()) / (rate * (1 - rate))
    is_large = (statistic - degrees_of_freedom) / len(mask) >= MIN_CRAMERS_V**2
    return is_large and bool(special.chdtrc(degrees_of_freedom, statistic) < SIGNIFICANCE_LEVEL / 5)
