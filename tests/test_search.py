import pytest
import torch

from iid_correct.fitting.candidate import CorrectionCandidate
from iid_correct.fitting.config import FittingConfig
from iid_correct.fitting.cost import CostModel
from iid_correct.fitting.search import LayerSearch

CONFIG = FittingConfig()
SCREENING_COUNT, FULL_COUNT = CONFIG.screening_pair_count, CONFIG.validation_pair_count


class ScriptedValidationSet:
    """Any candidate has `early_loss` on the screening items, and `late_loss` on the rest."""

    def __init__(self, early_loss, late_loss, clean_loss=0.0):
        self.losses = torch.where(torch.arange(FULL_COUNT) < SCREENING_COUNT, early_loss, late_loss)
        self.clean_loss, self.evaluated_indices = clean_loss, []

    def __len__(self):
        return FULL_COUNT

    def compute_residual_losses(self, _interventions, indices):
        self.evaluated_indices += indices.tolist()
        return self.losses[indices]

    def compute_clean_losses(self, _interventions, indices):
        return torch.full(indices.shape, self.clean_loss)


def create_candidate(validation):
    return CorrectionCandidate([], validation, CostModel({}, 1e9, CONFIG))


@pytest.mark.parametrize(
    ("losses", "is_better", "evaluated_count"),
    [
        pytest.param((0.05, 0.05), True, SCREENING_COUNT, id="better by the margin"),
        pytest.param((0.5, 0.5), False, SCREENING_COUNT, id="worse by the margin"),
        pytest.param((0.05, 0.05, 0.1), False, SCREENING_COUNT, id="worse on clean images"),
        pytest.param((0.22, 0.1), True, FULL_COUNT, id="within the margin, better on the rest"),
        pytest.param((0.18, 0.3), False, FULL_COUNT, id="within the margin, worse on the rest"),
    ],
)
def test_candidate_comparison_stops_early_outside_margin(losses, is_better, evaluated_count):
    candidate = create_candidate(validation := ScriptedValidationSet(*losses))
    other = create_candidate(ScriptedValidationSet(0.2, 0.2))
    assert [candidate.is_better_than(other) for _ in range(2)] == [is_better] * 2
    assert validation.evaluated_indices == [*range(evaluated_count)]


@pytest.mark.parametrize(("middle_loss", "expected_recovery"), [(0.5, 0.8), (0.22, 0.9)])
def test_layer_search_defers_last_layer_when_previous_is_worse(middle_loss, expected_recovery):
    losses = {"first": 0.2, "middle": middle_loss, "last": 0.1}

    def fit_candidate(layer, _upstream):
        return create_candidate(ScriptedValidationSet(losses[layer], losses[layer]))

    search = LayerSearch([*losses], fit_candidate)
    best = search.find_best_candidate()
    assert best.compute_recovery() == pytest.approx(expected_recovery)
    recoveries = [other.compute_recovery() for other in (best, *search.find_other_candidates())]
    assert max(recoveries) == pytest.approx(0.9)
