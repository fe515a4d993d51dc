"""The concepts in one image, and the effect of each on its prediction."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from iid_correct.activations.runner import ModelRunner
from iid_correct.concepts.concepts import Concepts
from iid_correct.correction.operator import subtract_shifts
from iid_correct.models.outputs import compute_log_odds


@dataclass(frozen=True)
class ConceptAttribution:
    """One concept's contribution to a prediction.

    Attributes:
        id: The concept's id.
        layer: Its layer.
        effect: The predicted class's log-odds, minus those with the concept removed.
        heatmap: The detector's logits on the layer's grid.
    """

    id: int
    layer: str
    effect: float
    heatmap: Tensor = field(repr=False)


@torch.no_grad()
def compute_attributions(
    runner: ModelRunner, pixels: Tensor, concepts: Concepts, concept_ids: range
) -> Iterator[ConceptAttribution]:
    """Yield each concept that is positive in `pixels` (channel_count, height, width)."""
    layer = runner.layers[concepts.layer]
    resume_layer = runner.find_resume_layer(layer)
    original = runner.run_forward(pixels[None], captured_layers=[layer, resume_layer or layer])
    inputs = original.activations[resume_layer.name] if resume_layer else pixels[None]
    prediction = original.logits.argmax(1)
    logits = concepts.compute_logits(original.activations[layer.name][0]).T
    signals = concepts.signals.to(logits.device)
    responses = (signals * concepts.filters.T.to(logits.device)).sum(1)
    # At its positive positions, a concept returns to its median in the image, or to its boundary.
    excess = (logits - logits.median(1, keepdim=True).values.clamp(max=0)) * logits.sigmoid()
    is_present = (layer.select_spatial_positions(logits).amax(1) > 0) & (responses > 0)

    def remove_concepts(indices: Tensor, activations: Tensor) -> Tensor:
        """Remove concept `indices[i]` from image `i`."""
        gates = (excess[indices] / responses[indices, None]).T.diag_embed().transpose(0, 1)
        flat = activations.reshape(len(indices), -1, layer.channel_count)
        result = subtract_shifts(flat, gates, signals[indices], layer.is_nonnegative)
        return result.view_as(activations)

    for indices in is_present.nonzero()[:, 0].split(runner.batch_size) if is_present.any() else ():
        result = runner.run_forward(
            inputs.expand(len(indices), *inputs.shape[1:]),
            {layer.name: partial(remove_concepts, indices)},
            resume_layer=resume_layer,
        )
        effects = compute_log_odds(original.logits, prediction)
        effects = effects - compute_log_odds(result.logits, prediction)
        heatmaps = layer.reshape_to_grid(logits[indices]).cpu()
        for index, effect, heatmap in zip(
            indices.tolist(), effects.tolist(), heatmaps, strict=True
        ):
            yield ConceptAttribution(concept_ids[index], layer.name, effect, heatmap)
