"""The concepts that each class's logit relies on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.runner import ModelRunner
from iid_correct.concepts.concepts import Concepts, enumerate_concept_ids

CLASS_COUNT, IMAGE_COUNT, CONCEPT_COUNT = 6, 24, 6


def compute_class_reliance(
    runner: ModelRunner, samples: CachedSamples, concepts: Sequence[Concepts]
) -> dict[int, list[tuple[int, float]]]:
    """Return (concept id, share of the evidence) pairs for the most frequently predicted classes.

    The deepest layer whose spatial positions have gradients is used. Without one, it is empty.
    """
    predictions = samples.logits.argmax(1)
    classes, counts = predictions.unique(return_counts=True)
    classes = classes[counts.argsort(descending=True, stable=True)[:CLASS_COUNT]]
    for concept_ids, entry in reversed([*enumerate_concept_ids(concepts)]):
        layer = runner.layers[entry.layer]
        if not (entry.is_learned and runner.can_backpropagate_to(layer)):
            continue
        mean, reliance = next(samples.iter_activations(layer)).mean(0), {}
        for class_index in classes.tolist():
            indices = (predictions == class_index).nonzero()[:IMAGE_COUNT, 0]
            batches = samples.iter_activations(layer, indices)
            evidence = (
                torch.stack(
                    [_attribute_logit(runner, entry, batch, mean, class_index) for batch in batches]
                )
                .sum(0)
                .relu()
            )
            if not evidence.any():
                continue
            shares, order = (evidence / evidence.sum()).topk(min(CONCEPT_COUNT, len(entry)))
            pairs = zip(order.tolist(), shares.tolist(), strict=True)
            reliance[class_index] = [(concept_ids[key], share) for key, share in pairs if share]
        if reliance:
            return reliance
    return {}


def _attribute_logit(
    runner: ModelRunner, concepts: Concepts, activations: Tensor, mean: Tensor, class_index: int
) -> Tensor:
    """Sum gradient times centered activation over the positions where a concept is strongest."""
    layer, inputs = runner.layers[concepts.layer], activations.clone().requires_grad_()
    with torch.enable_grad():
        logits = runner.run_forward(inputs, resume_layer=layer).logits
        (gradients,) = torch.autograd.grad((logits[:, class_index] - logits.mean(1)).sum(), inputs)
    values = layer.select_spatial_positions((gradients * (activations - mean)).sum(2))
    owners = layer.select_spatial_positions(concepts.compute_logits(activations).argmax(2))
    return owners.flatten().cpu().bincount(values.flatten().cpu(), minlength=len(concepts))
