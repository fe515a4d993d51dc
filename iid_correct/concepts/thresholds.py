"""Thresholds of detectors, on positions and on whole images."""

import math

import torch
from torch import Tensor

from iid_correct.concepts.concepts import Concepts
from iid_correct.concepts.config import DEFAULT_CONCEPT_CONFIG, ConceptConfig

SPLIT_CANDIDATE_COUNT = 32


def compute_bias_offsets(logits: Tensor) -> Tensor:
    """Return offsets that make each detector positive on as many patches as it is the argmax of.

    The sparsity loss depends only on ratios of outputs, so it leaves every threshold too high.
    """
    argmax_counts = logits.argmax(1).bincount(minlength=logits.shape[1]).clamp(1, len(logits) - 1)
    sorted_logits = logits.T.topk(int(argmax_counts.max()) + 1).values
    return sorted_logits.gather(1, torch.stack([argmax_counts - 1, argmax_counts], 1)).mean(1)


def build_calibrated_concepts(
    layer_name: str,
    patches: Tensor,
    filters: Tensor,
    signals: Tensor,
    config: ConceptConfig = DEFAULT_CONCEPT_CONFIG,
) -> Concepts:
    """Add a scale and biases to the directions of a learner that yields no thresholds."""
    projections = patches @ filters
    scale = config.logit_scale / projections.std(0).clamp(min=1e-12)
    biases = scale * projections.mean(0)
    biases = biases + compute_bias_offsets(projections * scale - biases)
    return Concepts(layer_name, (filters * scale).cpu(), biases.cpu(), signals.cpu())


def find_bimodal_thresholds(
    scores: Tensor, config: ConceptConfig = DEFAULT_CONCEPT_CONFIG
) -> tuple[Tensor, Tensor]:
    """Return the best separation of each column of (image_count, concept_count), and its threshold.

    The separation is near 0.5 for a normal distribution, and above 1.5 for a pasted mark.
    """
    sorted_scores, image_count = scores.sort(0, descending=True).values, len(scores)
    min_count = max(2, min(config.min_positive_count, image_count // 5))
    log_range = math.log(config.max_positive_fraction * image_count / min_count)
    factors = torch.linspace(0, 1, SPLIT_CANDIDATE_COUNT).mul(log_range).exp()
    separations, thresholds = [], []
    for positive_count in (min_count * factors).long().unique().tolist():
        # Quartiles and not adjacent values, so that a few intermediate scores do not matter.
        upper = sorted_scores[3 * positive_count // 4]
        lower = sorted_scores[
            positive_count + min(positive_count, image_count - positive_count) // 4
        ]
        spread = sorted_scores[:positive_count].std(0) + sorted_scores[positive_count:].std(0)
        separations.append((upper - lower) / (spread + 1e-6))
        thresholds.append((upper + lower) / 2)
    separation, best_indices = torch.stack(separations).max(0)
    return separation, torch.stack(thresholds).gather(0, best_indices[None])[0]
