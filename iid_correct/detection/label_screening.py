"""Concepts that explain a model's errors within a class."""

from typing import NamedTuple

import torch
from torch import Tensor

MIN_CLASS_SIZE = 10
MIN_Z_SCORE = 3.0
MIN_MEMBER_FRACTION = 0.6  # of the highest z-score


class Overreliance(NamedTuple):
    """Concepts that move one class's logit more than the labels justify.

    Attributes:
        class_index: The class.
        z_scores: Per concept. Positive if it raises the class, and 0 unless it is a member.
        scores: Per sample, the weighted sum of the members' standardized areas.
    """

    class_index: int
    z_scores: Tensor
    scores: Tensor

    @property
    def positive_mask(self) -> Tensor:
        """Whether each sample is above the median. Equal halves give the test the most power."""
        return self.scores > self.scores.median()


def find_overreliance(areas: Tensor, logits: Tensor, labels: Tensor) -> Overreliance | None:
    """Return the strongest result for concept areas (sample_count, concept_count), if any."""
    areas = (areas - areas.mean(0)) / (areas.std(0) + 1e-6)
    classes = (labels.bincount() >= MIN_CLASS_SIZE).nonzero()[:, 0].tolist()
    results = {k: _compute_z_scores(areas, logits, labels == k, k) for k in classes}
    class_index = max(results, key=lambda k: float(results[k].abs().max()), default=None)
    if class_index is None or (peak := results[class_index].abs().max()) < MIN_Z_SCORE:
        return None
    z_scores = results[class_index] * (results[class_index].abs() >= MIN_MEMBER_FRACTION * peak)
    return Overreliance(class_index, z_scores, areas @ z_scores)


def _compute_z_scores(areas: Tensor, logits: Tensor, is_class: Tensor, class_index: int) -> Tensor:
    """Return the weaker of two z-scores, if they agree in sign.

    A shortcut moves the logit among images of one label. So does a real feature, but only a
    shortcut also predicts the error of the probability, at a given logit.
    """
    others = logits.index_fill(1, torch.tensor(class_index), -torch.inf)
    margins = logits[:, class_index] - others.logsumexp(1)
    by_label = torch.stack([is_class, ~is_class], 1).float()
    within = _compute_score_test(
        _remove_covariates(areas, by_label), _remove_covariates(margins[:, None], by_label)
    )
    by_margin = torch.stack([torch.ones_like(margins), margins, margins.sigmoid()], 1)
    errors = _remove_covariates((margins.sigmoid() - is_class.float())[:, None], by_margin)
    residual = _compute_score_test(_remove_covariates(areas, by_margin), errors)
    return within.sign() * within.abs().minimum(residual * within.sign()).relu()


def _remove_covariates(values: Tensor, covariates: Tensor) -> Tensor:
    return values - covariates @ (covariates.pinverse() @ values)


def _compute_score_test(features: Tensor, residuals: Tensor) -> Tensor:
    products = features * residuals
    return products.sum(0) / (products.square().sum(0).sqrt() + 1e-6)
