"""Logistic regression."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from iid_correct.numerics.whitening import fit_whitening

MAX_ITERATIONS = 40


def fit_logistic_detectors(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Fit `sigmoid(features @ filters - biases)` to each column of `targets`, with an L2 penalty.

    Returns:
        Filters (feature_count, column_count) and biases (column_count,).
    """
    whitening = fit_whitening(features)
    inputs = whitening(features)
    filters = inputs.new_zeros(inputs.shape[1], targets.shape[1]).requires_grad_()
    biases = inputs.new_zeros(targets.shape[1]).requires_grad_()
    optimizer = torch.optim.LBFGS(
        [filters, biases], max_iter=MAX_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = binary_cross_entropy_with_logits(inputs @ filters - biases, targets, reduction="sum")
        loss = (loss + filters.square().sum() / 2) / len(inputs)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return whitening.unwhiten_detectors(filters.detach(), biases.detach())
