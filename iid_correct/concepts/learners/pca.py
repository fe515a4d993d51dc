"""Principal component analysis as a learner."""

import torch
from torch import Tensor

from iid_correct.concepts.concepts import Concepts
from iid_correct.concepts.learners.base import DownstreamForward
from iid_correct.concepts.thresholds import build_calibrated_concepts
from iid_correct.numerics.whitening import fit_whitening


def learn_pca(
    patches: Tensor,
    _downstream: DownstreamForward | None,
    layer_name: str,
    concept_count: int,
    _rng: torch.Generator,
) -> Concepts:
    """Return two concepts per leading principal axis, one for each sign."""
    axes = fit_whitening(patches, (concept_count + 1) // 2).basis.flip(1)
    directions = torch.stack([axes, -axes], 2).flatten(1)[:, :concept_count]
    return build_calibrated_concepts(layer_name, patches, directions, directions.T)
