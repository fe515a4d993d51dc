"""Greedy search for the layers of a correction."""

from collections.abc import Callable, Sequence

from iid_correct.activations.layer import Layer
from iid_correct.correction.operator import Operator
from iid_correct.fitting.candidate import CorrectionCandidate
from iid_correct.progress import track_progress

# Trains an operator at a layer after the given upstream operators. None if it is over the budget.
CandidateFactory = Callable[[Layer, Sequence[Operator]], CorrectionCandidate | None]


class LayerSearch:
    """Tries each layer in call order: alone, and added to the best candidate so far."""

    def __init__(self, layers: Sequence[Layer], fit_candidate: CandidateFactory):
        self._layers, self._fit_candidate = layers, fit_candidate
        self._candidates: list[CorrectionCandidate] = []  # the best is first
        self._deferred_layer: Layer | None = None

    def find_best_candidate(self) -> CorrectionCandidate:
        """Run the search. The last, slowest layer is deferred if the previous one is worse."""
        is_within_margin = True
        for layer in track_progress(self._layers, "Training operators"):
            if layer is self._layers[-1] and not is_within_margin:
                self._deferred_layer = layer
            else:
                is_within_margin = self._evaluate_layer(layer)
        return self._candidates[0]

    def find_other_candidates(self) -> list[CorrectionCandidate]:
        """After `find_best_candidate`, return the rest, including those of a deferred layer."""
        best = self._candidates[0]
        if self._deferred_layer:
            self._evaluate_layer(self._deferred_layer)
            self._deferred_layer = None
        return [candidate for candidate in self._candidates if candidate is not best]

    def _evaluate_layer(self, layer: Layer) -> bool:
        """Add the layer's candidates. Return whether it is best, or within the margin of that."""
        added = []
        for upstream in [(), *(best.operators for best in self._candidates[:1])]:
            if candidate := self._fit_candidate(layer, upstream):
                is_best = self._candidates and candidate.is_better_than(self._candidates[0])
                self._candidates.insert(0 if is_best else len(self._candidates), candidate)
                added.append(candidate)
        return self._candidates[0] in added or not added[0].is_worse_by_margin(self._candidates[0])
