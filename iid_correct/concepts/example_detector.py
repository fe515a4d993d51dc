"""A detector of the feature that a few example images share."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.layer import Layer
from iid_correct.concepts.concepts import Concepts
from iid_correct.concepts.config import DEFAULT_CONCEPT_CONFIG, ConceptConfig
from iid_correct.concepts.scoring import (
    ConceptScores,
    get_peak_count,
    score_activations,
    score_samples,
)
from iid_correct.numerics.statistics import compute_auroc
from iid_correct.numerics.whitening import fit_whitening

# The spread of the samples is measured below their median, since some may be positives.
LOWER_QUANTILE = 0.1


class ExampleDetector(NamedTuple):
    """A fitted detector's scores on the samples, and whether it separates the examples."""

    concept_scores: ConceptScores
    is_significant: bool


def fit_example_detector(
    examples: CachedSamples,
    samples: CachedSamples,
    concepts: Sequence[Concepts],
    concept_id: int,
    rng: torch.Generator,
    config: ConceptConfig = DEFAULT_CONCEPT_CONFIG,
) -> ExampleDetector:
    """Fit the detector that best separates `examples` from `samples`, at any layer of `concepts`.

    No learned concept has to isolate the feature, and no sample has to contain it.
    """
    candidates = [
        candidate
        for layer_concepts in concepts
        for candidate in _fit_at_layer(examples, samples, layer_concepts, concept_id, rng, config)
    ]
    return max(candidates, key=lambda candidate: candidate.concept_scores.separation)


def _fit_at_layer(
    examples: CachedSamples,
    samples: CachedSamples,
    concepts: Concepts,
    concept_id: int,
    rng: torch.Generator,
    config: ConceptConfig,
) -> list[ExampleDetector]:
    layer = samples.cache.layers[concepts.layer]
    whitening = fit_whitening(
        samples.sample_positions(layer, config.example_whitening_patch_count, rng)
    )
    activations = torch.cat(list(examples.iter_activations(layer)))
    whitened_patches = whitening(layer.select_spatial_positions(activations))
    aurocs = compute_auroc(
        score_activations(layer, concepts, activations), score_samples(samples, concepts)
    )
    best_indices = aurocs.argsort(descending=True)[: config.example_start_count].tolist()
    initial_logits = concepts.select_concepts(best_indices).compute_logits(activations)
    # None weights all positions equally, which suits an artifact that covers the image.
    fits = [
        _fit_shared_direction(whitened_patches, logits, layer, config)
        for logits in (*layer.select_spatial_positions(initial_logits).unbind(2), None)
    ]
    directions = torch.stack([direction for direction, _ in fits], 1)
    filters, biases = whitening.unwhiten_detectors(
        config.logit_scale * directions, directions.new_zeros(len(fits))
    )
    detectors = Concepts(layer.name, filters.cpu(), biases.cpu(), filters.T.cpu())
    null_std = math.sqrt((1 / len(examples) + 1 / len(samples)) / 12)  # of the AUROC
    results = []
    for index, scores in enumerate(score_samples(samples, detectors).T):
        example_scores = config.logit_scale * fits[index][1].cpu()
        lower, median = scores.quantile(torch.tensor([LOWER_QUANTILE, 0.5]))
        spread = median - lower + example_scores.std() + 1e-6
        separation = float((example_scores.median() - median) / spread)
        midpoint = (median + example_scores.median()) / 2
        threshold = float(midpoint.minimum(example_scores.quantile(LOWER_QUANTILE)).maximum(median))
        detector = detectors.select_concepts([index])
        concept = _calibrate_detector(detector, threshold, layer, activations, whitening.mean)
        auroc = float(compute_auroc(example_scores, scores))
        results.append(
            ExampleDetector(
                ConceptScores(concept_id, concept, layer, scores - threshold, 0.0, separation),
                auroc > 0.5 + config.min_example_z_score * null_std,
            )
        )
    return results


def _fit_shared_direction(
    patches: Tensor, initial_logits: Tensor | None, layer: Layer, config: ConceptConfig
) -> tuple[Tensor, Tensor]:
    """Return the mean direction of the examples' peak patches, and leave-one-out scores.

    Twenty points in hundreds of dimensions are separable from anything, so an example's peaks and
    score always come from the direction of the other examples.
    """
    peak_count = get_peak_count(layer)

    def average_peaks(logits: Tensor) -> Tensor:
        indices = logits.topk(min(2 * peak_count, logits.shape[1])).indices
        return patches.take_along_dim(indices[..., None], 1).mean(1)

    def compute_held_out_logits(features: Tensor) -> Tensor:
        return torch.einsum("npd,nd->np", patches, normalize(features.sum(0) - features, dim=1))

    features = patches.mean(1) if initial_logits is None else average_peaks(initial_logits)
    for _ in range(0 if initial_logits is None else config.example_refinement_count):
        features = average_peaks(compute_held_out_logits(features))
    scores = compute_held_out_logits(features).topk(peak_count).values.mean(1)
    return normalize(features.sum(0), dim=0), scores


def _calibrate_detector(
    detector: Concepts, threshold: float, layer: Layer, activations: Tensor, mean_patch: Tensor
) -> Concepts:
    """Move the bias to `threshold`, and point the signal from the mean to the positive patches."""
    detector = replace(detector, biases=detector.biases + threshold)
    patches = layer.select_spatial_positions(activations).flatten(0, 1)
    logits = detector.compute_logits(patches)[:, 0]
    positives = patches[logits >= logits.max().clamp(max=0)]
    return replace(detector, signals=normalize(positives.mean(0) - mean_patch, dim=0)[None].cpu())
