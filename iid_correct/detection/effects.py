"""The effect of a concept on the predictions."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.runner import ModelRunner
from iid_correct.concepts.scoring import ConceptScores, get_peak_count
from iid_correct.correction.operator import Operator
from iid_correct.detection.config import DEFAULT_DETECTION_CONFIG, DetectionConfig


class Positives(NamedTuple):
    """Images that contain a concept: some learning samples, or separately cached examples."""

    samples: CachedSamples
    indices: Tensor


class ConceptEffect(NamedTuple):
    """How the predictions depend on a concept."""

    total_variation: float  # the mean distance between the predictions with and without it
    raised_classes: tuple[int, ...]
    lowered_classes: tuple[int, ...]


def estimate_suppression_strength(
    samples: CachedSamples, concept_scores: ConceptScores, positives: Positives
) -> float:
    """Return the `k` that takes the concept's value `w.(x - mean) / (w.s)` from its peaks to 0."""
    concept, layer = concept_scores.concept, concept_scores.layer
    baseline_logit = concept.compute_logits(next(samples.iter_activations(layer))).mean()
    batches = positives.samples.iter_activations(layer, positives.indices)
    logits = torch.cat([concept.compute_logits(batch)[..., 0] for batch in batches])
    logits = layer.select_spatial_positions(logits)
    peak_count = max(get_peak_count(layer), int((logits > 0).sum(1).float().median()))
    response = float(concept.signals @ concept.filters)
    excess = float(logits.topk(peak_count).values.mean() - baseline_logit)
    return excess / response if response > 0 else 0.0


def build_single_unit_operator(
    concept_scores: ConceptScores, strength: float, device: torch.device
) -> Operator:
    """Return the paper's equation 21, with `k = strength`."""
    layer, concept = concept_scores.layer, concept_scores.concept
    tensors = (concept.filters, concept.biases, strength * concept.signals)
    return Operator(layer.name, layer.layout, layer.is_nonnegative, *tensors).to(device)


def build_uncalibrated_operator(
    samples: CachedSamples, concept_scores: ConceptScores, positives: Positives
) -> Operator:
    """Return the single-unit operator that takes the concept to its baseline value."""
    strength = estimate_suppression_strength(samples, concept_scores, positives)
    return build_single_unit_operator(concept_scores, strength, samples.cache.compute_device)


def measure_effect(
    runner: ModelRunner,
    samples: CachedSamples,
    concept_scores: ConceptScores,
    positives: Positives,
    config: DetectionConfig = DEFAULT_DETECTION_CONFIG,
) -> ConceptEffect:
    """Suppress the concept in `positives`, and patch it into images that lack it."""
    operator = build_uncalibrated_operator(samples, concept_scores, positives)
    original = positives.samples.logits[positives.indices].softmax(1)
    suppressed = runner.predict_cached(*positives, {operator.layer: operator}).softmax(1)
    logit_changes = _measure_patching_effect(runner, samples, concept_scores, positives)
    return ConceptEffect(
        float((original - suppressed).abs().sum(1).mean() / 2),
        _find_affected_classes(logit_changes, config),
        _find_affected_classes(-logit_changes, config),
    )


def _measure_patching_effect(
    runner: ModelRunner, samples: CachedSamples, concept_scores: ConceptScores, positives: Positives
) -> Tensor:
    """Return the centered mean logit change when the concept's positions go into other images.

    Removing the concept would not show this, since its images may belong to the class it raises.
    """
    layer, scores, changes = concept_scores.layer, concept_scores.scores, []
    negative_indices = (scores <= scores.median()).nonzero()[:, 0]
    target_indices = negative_indices[torch.arange(len(positives.indices)) % len(negative_indices)]
    source_batches = positives.samples.iter_activations(layer, positives.indices)
    for sources, indices in zip(source_batches, samples.split_batches(target_indices), strict=True):
        logits = concept_scores.concept.compute_logits(sources)
        threshold = (logits.amax(1, keepdim=True) + logits.median(1, keepdim=True).values) / 2
        patch = partial(_patch_activations, logits >= threshold.clamp(max=0), sources)
        patched_logits = runner.predict_cached(samples, indices, {layer.name: patch})
        changes.append(patched_logits - samples.logits[indices])
    # Logits, because probabilities would favor these few images' runner-up classes.
    mean_changes = torch.cat(changes).mean(0)
    return mean_changes - mean_changes.mean()


def _patch_activations(mask: Tensor, sources: Tensor, activations: Tensor) -> Tensor:
    return torch.where(mask, sources, activations.reshape_as(sources)).reshape_as(activations)


def _find_affected_classes(logit_changes: Tensor, config: DetectionConfig) -> tuple[int, ...]:
    top = logit_changes.topk(min(config.max_affected_class_count, len(logit_changes)))
    threshold = max(0, config.min_affected_class_fraction * float(top.values[0]))
    return tuple(top.indices[top.values > threshold].tolist())


def summarize_logit_changes(changes: Tensor, config: DetectionConfig) -> ConceptEffect:
    """Return the classes that (image_count, class_count) logit changes raise and lower."""
    mean_changes = changes.mean(0) - changes.mean()
    return ConceptEffect(
        0.0,
        _find_affected_classes(mean_changes, config),
        _find_affected_classes(-mean_changes, config),
    )
