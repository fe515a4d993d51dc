"""A candidate correction, and its comparison with others."""

from collections.abc import Callable, Iterable
from statistics import fmean

import torch
from torch import Tensor

from iid_correct.activations.runner import Interventions
from iid_correct.correction.operator import Operator, merge_operators_by_layer
from iid_correct.fitting.cost import CostModel
from iid_correct.fitting.objectives.base import ValidationSet


class CorrectionCandidate:
    """A candidate set of operators with lazily computed validation losses.

    A comparison uses the first `screening_pair_count` items. It uses all validation items only if
    the two scores differ by less than `screening_margin`.
    """

    def __init__(self, operators: Iterable[Operator], validation: ValidationSet, costs: CostModel):
        self._interventions = merge_operators_by_layer(operators)
        self.operators = tuple(self._interventions.values())
        self._validation, self._config = validation, costs.config
        cost = costs.estimate_total_cost(self.operators)
        self._cost_penalty = self._config.latency_penalty * cost / costs.max_cost
        self._residual_losses: list[float] = []
        self._clean_losses: list[float] = []

    def compute_recovery(self, item_count: int | None = None) -> float:
        """Return the fraction of the baseline loss that is removed; negative if it increases."""
        compute_losses = self._validation.compute_residual_losses
        return 1 - self._compute_mean(self._residual_losses, compute_losses, item_count)

    def compute_score(self, item_count: int | None = None) -> float:
        """Return the recovery, minus penalties for the loss on clean images and for the cost."""
        compute_losses = self._validation.compute_clean_losses
        clean_loss = self._compute_mean(self._clean_losses, compute_losses, item_count)
        clean_penalty = self._config.clean_validation_weight * clean_loss
        return self.compute_recovery(item_count) - self._cost_penalty - clean_penalty

    def is_better_than(self, other: CorrectionCandidate) -> bool:
        """Return whether the score is higher than `other`'s."""
        item_count, margin = self._config.screening_pair_count, self._config.screening_margin
        other_score = other.compute_score(item_count)
        return self._exceeds_score(other_score - margin, item_count) and (
            self._exceeds_score(other_score + margin, item_count)
            or self._exceeds_score(other.compute_score(), None)
        )

    def is_worse_by_margin(self, other: CorrectionCandidate) -> bool:
        """Return whether the score is more than `screening_margin` below `other`'s."""
        return not all(
            self._exceeds_score(other.compute_score(count) - self._config.screening_margin, count)
            for count in (self._config.screening_pair_count, None)
        )

    def _exceeds_score(self, score: float, item_count: int | None) -> bool:
        """Compare an upper bound first, which needs no pass over the clean images."""
        upper_bound = self.compute_recovery(item_count) - self._cost_penalty
        return upper_bound > score and self.compute_score(item_count) > score

    def _compute_mean(
        self,
        cached_losses: list[float],
        compute_losses: Callable[[Interventions, Tensor], Tensor],
        item_count: int | None,
    ) -> float:
        item_count = min(item_count or len(self._validation), len(self._validation))
        if missing_indices := range(len(cached_losses), item_count):
            cached_losses += compute_losses(
                self._interventions, torch.tensor(missing_indices)
            ).tolist()
        return fmean(cached_losses[:item_count])
