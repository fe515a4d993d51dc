"""Orthogonal sparse non-negative matrix factorization (Alaudah and AlRegib, SEG 2017)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from iid_correct.concepts.concepts import Concepts
from iid_correct.concepts.learners.base import DownstreamForward
from iid_correct.concepts.thresholds import build_calibrated_concepts
from iid_correct.numerics.kmeans import fit_spherical_kmeans

EPSILON = 1e-12
BISECTION_STEP_COUNT = 24
MAX_PATCH_COUNT = 16384
# A signed channel is measured from this quantile, which makes it non-negative.
ORIGIN_QUANTILE = 0.01
DETECTOR_RIDGE_FRACTION = 0.01


@dataclass(frozen=True)
class Factorization:
    """Minimizes `|X - W H|^2 + ridge (|W|^2 + |H|^2) + orthogonality |H H^T - I|^2`."""

    sparsity: float | None = 0.6  # the Hoyer sparsity of each column of W
    orthogonality: float = 0.1
    ridge: float = 0.01
    step_count: int = 60

    def __call__(
        self, data: Tensor, initial_basis: Tensor, rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return W (dimension_count, component_count) and H (component_count, sample_count)."""
        # At this scale, unit columns of W and unit rows of H reconstruct the data's norm.
        data = data * initial_basis.shape[1] ** 0.5 / data.norm().clamp(min=EPSILON)
        basis = normalize(self._apply_sparsity(initial_basis.clamp(min=EPSILON)), dim=0)
        weights = torch.rand(basis.shape[1], data.shape[1], generator=rng).to(data)
        weights = normalize(weights, dim=1)
        for _ in range(self.step_count):
            quadratic = basis.T @ basis + self.orthogonality * weights @ weights.T
            numerator = basis.T @ data + self.orthogonality * weights
            denominator = quadratic @ weights + self.ridge * weights + EPSILON
            # The square root damps the cubic term, under which the standard update oscillates.
            weights = weights * (numerator / denominator).sqrt()
            denominator = basis @ (weights @ weights.T) + self.ridge * basis + EPSILON
            basis = self._apply_sparsity(basis * (data @ weights.T + EPSILON) / denominator)
        return basis, weights

    def _apply_sparsity(self, basis: Tensor) -> Tensor:
        return basis if self.sparsity is None else project_to_sparsity(basis, self.sparsity)


def compute_hoyer_sparsity(columns: Tensor) -> Tensor:
    """Return 0 for a constant column, and 1 for a column with one non-zero entry."""
    root_length = math.sqrt(len(columns))
    return (normalize(columns, dim=0).sum(0) - root_length) / (1 - root_length)


def project_to_sparsity(columns: Tensor, sparsity: float) -> Tensor:
    """Return the nearest non-negative columns with the same norms and this Hoyer sparsity."""
    upper = columns.amax(0)
    lower = -10 * upper
    for _ in range(BISECTION_STEP_COUNT):
        offset = (lower + upper) / 2
        is_too_dense = compute_hoyer_sparsity((columns - offset).relu()) < sparsity
        lower = torch.where(is_too_dense, offset, lower)
        upper = torch.where(is_too_dense, upper, offset)
    return normalize((columns - lower).relu(), dim=0) * columns.square().sum(0).sqrt()


def learn_nmf(
    patches: Tensor,
    _downstream: DownstreamForward | None,
    layer_name: str,
    concept_count: int,
    rng: torch.Generator,
) -> Concepts:
    """Use the basis as signal vectors, and ridge regressions of its weights as detectors."""
    sample = patches[:MAX_PATCH_COUNT]
    data = (sample - sample.quantile(ORIGIN_QUANTILE, dim=0).clamp(max=0)).relu()
    _, assignments = fit_spherical_kmeans(data - data.mean(0), concept_count, rng)
    initial_basis = data.T @ one_hot(assignments, concept_count).float()
    basis, weights = Factorization()(data.T, initial_basis, rng)
    centered = sample - sample.mean(0)
    gram = centered.T @ centered
    gram.diagonal().add_(DETECTOR_RIDGE_FRACTION * gram.diagonal().mean())
    filters = torch.linalg.solve(gram, centered.T @ weights.T)
    return build_calibrated_concepts(layer_name, patches, filters, normalize(basis.T, dim=1))
