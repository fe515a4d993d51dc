import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from iid_correct.concepts.learners import iid_losses as losses
from iid_correct.concepts.vectors import estimate_pattern_vectors, estimate_signal_vectors
from iid_correct.numerics.lagrangian import LagrangianConfig, minimize_with_constraints

seeds = st.integers(0, 10_000)
ONE_HOT = torch.eye(4).repeat(5, 1).clamp(min=1e-12)
FLAT = torch.full((20, 4), 0.5)


def sample_normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def test_sparsity_equals_assignment_entropy_in_bits():
    assert losses.compute_patch_entropies(ONE_HOT).max() < 1e-6
    assert losses.compute_patch_entropies(FLAT).tolist() == pytest.approx([2] * 20)
    assert losses.compute_sparsity_loss(torch.tensor([0.0, 2.0]), torch.tensor([3.0, 1.0])) == 0.5


def test_max_activation_loss_is_zero_for_one_hot_outputs():
    assert losses.compute_max_activation_loss(ONE_HOT, torch.ones(20)) < 1e-6
    assert losses.compute_max_activation_loss(FLAT, torch.ones(20)) == pytest.approx(1)


def test_activity_losses_penalize_only_uneven_detectors():
    even, uneven = torch.full((4,), 0.25), torch.tensor([0.75, 0.25, 0.0, 0.0])
    assert losses.compute_inactivity_loss(even, tau=1) == 0
    assert losses.compute_inactivity_loss(uneven, tau=1) == 0.5
    assert losses.compute_excess_activity_loss(even, rho=0.5) == 0
    assert losses.compute_excess_activity_loss(uneven, rho=0.5) == 0.5


def test_explanation_loss_equals_shortfall():
    assert (
        losses.compute_explanation_loss(losses.compute_explanation_coefficients(ONE_HOT), mu=0.9)
        == 0
    )
    assert (
        losses.compute_explanation_loss(losses.compute_explanation_coefficients(FLAT), mu=1) == 0.5
    )


@given(seeds)
def test_self_weighted_reduction_lies_between_mean_and_maximum(seed):
    values = sample_normal(seed, 9).abs()
    assert values.mean() <= losses.reduce_self_weighted(values) <= values.max() + 1e-6


def test_orthogonality_loss_ignores_own_signal():
    signals = sample_normal(0, 3, 6)
    assert losses.compute_orthogonality_loss(signals.pinverse(), signals) < 1e-5
    assert losses.compute_orthogonality_loss(signals.T, signals) > 0.1


@given(seeds)
def test_shift_matrix_moves_patch_onto_all_boundaries(seed):
    basis = torch.linalg.qr(sample_normal(seed, 8, 8)).Q
    filters, signals = 2 * basis[:, :3], (basis[:, :3] + basis[:, 3:6]).T
    patches = sample_normal(seed + 1, 5, 8)
    for shift in (
        losses.compute_shift_matrix(filters, filters.T),
        losses.compute_shift_matrix(filters, signals),
    ):
        assert ((patches - patches @ filters @ shift) @ filters).abs().max() < 1e-2
    assert torch.linalg.matrix_rank(torch.cat([shift, signals]), rtol=1e-4) == 3


def test_uncertainty_loss_is_lowest_for_uniform_prediction():
    assert losses.compute_uncertainty_loss(torch.zeros(2, 5)) == pytest.approx(-math.log2(5))
    assert losses.compute_uncertainty_loss(50 * torch.eye(5)) == pytest.approx(0, abs=1e-6)


def test_signal_vector_excludes_correlated_distractor():
    signal, companion = torch.eye(4)[:2]
    present = torch.arange(4000) % 2 == 0
    value = torch.where(present, 10 + sample_normal(0, 4000), sample_normal(1, 4000))
    patches = (
        value[:, None] * signal
        + 10 * present[:, None] * companion
        + 0.1 * sample_normal(2, 4000, 4)
    )
    assert estimate_signal_vectors(patches, value[:, None] - 5)[0] @ signal > 0.999
    mixed = normalize(signal + companion, dim=0)
    assert estimate_pattern_vectors(patches, present[:, None])[0] @ mixed > 0.999


def test_lagrangian_converges_to_constrained_minimum():
    x = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([x], lr=0.03)
    steps = minimize_with_constraints(
        lambda _: ((x - 3).square().sum(), x - 1), optimizer, LagrangianConfig(), max_steps=4000
    )
    assert x.item() == pytest.approx(1, abs=0.01)
    assert steps < 1000
