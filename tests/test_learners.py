import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import one_hot

import iid_correct
from iid_correct.concepts.learners import iid_losses as losses
from iid_correct.concepts.learners.nmf import (
    Factorization,
    compute_hoyer_sparsity,
    project_to_sparsity,
)
from iid_correct.concepts.learners.registry import LEARNERS
from iid_correct.numerics.statistics import create_rng
from tests.helpers import SMALL_RUN_OPTIONS, compute_recovery

CLUSTER_INDICES = torch.arange(1200) % 4
BASIS = torch.eye(4).repeat_interleave(3, 1)
STRENGTHS = torch.tensor([5.0, 6, 7, 8])[CLUSTER_INDICES] + torch.rand(
    1200, generator=create_rng(0)
)
PATCHES = STRENGTHS[:, None] * BASIS[CLUSTER_INDICES] + 0.3 * torch.rand(
    1200, 12, generator=create_rng(1)
)


def run_downstream(intervention):
    images = PATCHES[:64].view(32, 2, 12)
    return intervention(images).mean(1) @ BASIS.T / 10, images.mean(1) @ BASIS.T / 10


@pytest.mark.parametrize("method", LEARNERS)
@pytest.mark.slow
def test_learner_covers_planted_clusters(method):
    concepts = LEARNERS[method](PATCHES, run_downstream, "any", 6, create_rng(0))
    positives, truth = (
        (concepts.compute_logits(PATCHES) > 0)[:, :, None],
        one_hot(CLUSTER_INDICES).bool()[:, None],
    )
    purity = (positives & truth).sum(0) / positives.sum(0).clamp(min=1)
    assert (purity.amax(0) > 0.9).sum() >= 3
    assert concepts.signals.norm(dim=1).tolist() == pytest.approx([1] * 6, abs=1e-4)


@given(st.integers(0, 1000), st.floats(0.3, 0.95))
def test_sparsity_projection_preserves_norm(seed, sparsity):
    columns = torch.rand(30, 3, generator=create_rng(seed))
    projected = project_to_sparsity(columns, sparsity)
    assert compute_hoyer_sparsity(projected).tolist() == pytest.approx([sparsity] * 3, abs=1e-3)
    torch.testing.assert_close(projected.norm(dim=0), columns.norm(dim=0))


def test_nmf_recovers_planted_basis_with_orthogonal_weights():
    start = BASIS.T + torch.rand(12, 4, generator=create_rng(0))
    parts, _ = Factorization()(PATCHES.T, start, create_rng(0))
    assert torch.cosine_similarity(parts.T, BASIS).min() > 0.95

    def compute_overlap(gamma):
        mixed = torch.rand(12, 300, generator=create_rng(0))
        weights = Factorization(orthogonality=gamma)(mixed, start, create_rng(0))[1]
        return torch.cosine_similarity(weights[0], weights[1], 0)

    assert compute_overlap(5) < compute_overlap(0) / 2


def test_baseline_loss_equals_negative_divergence():
    shifted, original = torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.2, 0.8]]).log()
    assert losses.compute_baseline_influence_loss(shifted, original) == pytest.approx(
        -0.2231, abs=1e-4
    )


@pytest.mark.slow
def test_nmf_concepts_can_be_suppressed(chess_model, chess_directory):
    learned = iid_correct.learn(
        chess_model,
        chess_directory / "images",
        **SMALL_RUN_OPTIONS | {"method": "nmf", "layers": ()},
    )
    correction = iid_correct.suppress(
        learned, chess_model, chess_directory / "images", [learned.suspects[0].id]
    )
    result = iid_correct.compare(
        correction, chess_model, chess_directory / "test", overlay=chess_directory / "watermark.png"
    )
    assert compute_recovery(result) > 0.8
