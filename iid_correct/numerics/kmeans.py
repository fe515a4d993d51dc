"""Spherical k-means."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

# Iteration stops once a smaller fraction of the points changes cluster.
CONVERGENCE_FRACTION = 0.002


def fit_spherical_kmeans(
    points: Tensor, cluster_count: int, rng: torch.Generator, max_iterations: int = 20
) -> tuple[Tensor, Tensor]:
    """Return unit centers (cluster_count, dimension_count) and each point's cluster index."""
    unit_points = normalize(points, dim=1)
    permutation = torch.randperm(len(points), generator=rng)
    centers = unit_points[permutation.repeat(cluster_count)[:cluster_count]]
    assignments = (unit_points @ centers.T).argmax(1)
    for _ in range(max_iterations):
        # A matrix product, because the summation order of index_add varies on a GPU.
        one_hot = points.new_zeros(len(points), cluster_count).scatter_(1, assignments[:, None], 1)
        centers = normalize(one_hot.T @ unit_points + 1e-6 * centers, dim=1)
        previous_assignments, assignments = assignments, (unit_points @ centers.T).argmax(1)
        if (previous_assignments != assignments).float().mean() < CONVERGENCE_FRACTION:
            break
    return centers, assignments
