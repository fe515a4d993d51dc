"""Running a learner on one layer of a cached sample."""

import torch
from torch import Tensor

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.layer import Layer
from iid_correct.activations.runner import Intervention, ModelRunner
from iid_correct.concepts.concepts import Concepts
from iid_correct.concepts.config import DEFAULT_CONCEPT_CONFIG, ConceptConfig
from iid_correct.concepts.learners.base import Learner
from iid_correct.errors import ParameterError

# Per position, channel and concept: the detector and the shift, forward and backward.
SHIFT_FLOPS = 6


def discover_concepts(
    runner: ModelRunner,
    samples: CachedSamples,
    layer: Layer,
    learner: Learner,
    rng: torch.Generator,
    *,
    concept_count: int | None = None,
    use_gradients: bool = True,
    config: ConceptConfig = DEFAULT_CONCEPT_CONFIG,
) -> Concepts | None:
    """Learn `concept_count` concepts, or a number that suits the layer. None if it is constant."""
    patches = samples.sample_positions(layer, config.max_patch_count, rng)
    if (patches == patches[0]).all():
        return None
    max_default_count = min(
        config.max_concepts_per_channel * layer.channel_count,
        len(patches) // config.min_patches_per_concept,
    )
    concept_count = concept_count or max(2, min(config.default_concept_count, max_default_count))
    if concept_count >= len(patches):
        raise ParameterError(
            f"{concept_count} concepts need more than the {len(patches)} patches of layer "
            f"{layer.name}. Lower `concepts`, or add images."
        )
    shift_flops = SHIFT_FLOPS * layer.position_count * layer.channel_count * concept_count
    image_count = int(config.alignment_flops / (runner.flops * (1 - layer.depth) + shift_flops))
    image_count = max(2, min(config.max_alignment_image_count, image_count))

    def run_downstream(intervention: Intervention) -> tuple[Tensor, Tensor]:
        indices = torch.randperm(len(samples), generator=rng)[:image_count]
        logits = runner.run_cached(samples, indices, {layer.name: intervention}).logits
        return logits, samples.logits[indices]

    downstream = run_downstream if use_gradients else None
    return learner(patches, downstream, layer.name, concept_count, rng)
