"""Detectors for marks that have the same pixels at the same location in many images.

A narrow model has too few channels to separate a mark from the class that it accompanies, so its
concepts mix the two. Edge templates separate them, and a detector is fitted to those labels.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from iid_correct.activations.cache import CachedSamples
from iid_correct.concepts.concepts import Concepts
from iid_correct.concepts.example_detector import fit_example_detector
from iid_correct.concepts.scoring import ConceptScores, score_concepts
from iid_correct.concepts.thresholds import find_bimodal_thresholds
from iid_correct.detection.config import DEFAULT_DETECTION_CONFIG, DetectionConfig
from iid_correct.numerics.phase_correlation import compute_edge_field
from iid_correct.numerics.statistics import compute_auroc

IMAGE_BATCH_SIZE, TEMPLATE_BATCH_SIZE = 16, 32  # These bound the temporary memory.


class _TemplateMatch(NamedTuple):
    positive_mask: Tensor
    separation: float


def refit_template_detectors(
    samples: CachedSamples,
    concepts: Sequence[Concepts],
    concept_scores: Sequence[ConceptScores],
    rng: torch.Generator,
    config: DetectionConfig = DEFAULT_DETECTION_CONFIG,
) -> list[ConceptScores]:
    """Return `concept_scores` and any new detectors. A mark's best one gets its separation."""
    results = list(concept_scores)
    all_scores = torch.stack([scores.scores for scores in concept_scores], 1)
    for positive_mask, separation in _find_template_matches(samples, all_scores, config):
        aurocs = compute_auroc(all_scores[positive_mask], all_scores[~positive_mask])
        best = concept_scores[int(aurocs.argmax())]
        if aurocs.max() < config.refit_auroc_threshold:
            example_indices = positive_mask.nonzero()[: config.max_template_example_count, 0]
            examples = samples.select_samples(example_indices)
            detector, _ = fit_example_detector(examples, samples, concepts, len(results), rng)
            [refit] = score_concepts(samples, [detector.concept])
            auroc = compute_auroc(refit.scores[positive_mask], refit.scores[~positive_mask])
            if auroc > aurocs.max():
                results.append(best := replace(refit, concept_id=len(results)))
        misses_positives = best.positive_mask.sum() < positive_mask.sum()
        if best.separation < config.min_detector_separation or misses_positives:
            best = best.with_positive_rate(float(positive_mask.float().mean()))
        separation = max(best.separation, separation)
        results[best.concept_id] = replace(best, separation=separation, matches_template=True)
    return results


def _find_template_matches(
    samples: CachedSamples, scores: Tensor, config: DetectionConfig
) -> list[_TemplateMatch]:
    """Refine each column of (sample_count, concept_count) into a set of images with one mark."""
    min_image_count = max(config.template_sizes)
    if len(samples) < 4 * min_image_count:
        return []
    edge_fields = map(compute_edge_field, samples.pixels.split(IMAGE_BATCH_SIZE))
    edges = torch.cat([torch.view_as_real(field) for field in edge_fields]).flatten(1)
    baseline = edges.mean(0).abs()
    for template_size in config.template_sizes:
        batches = scores.split(TEMPLATE_BATCH_SIZE, 1)
        scores = torch.cat(
            [_score_templates(edges, baseline, b, template_size) for b in batches], 1
        )
        ranking = find_bimodal_thresholds(scores)[0].argsort(descending=True, stable=True)
        scores = scores[:, ranking[: config.template_beam_width]]
    separations, thresholds = find_bimodal_thresholds(scores)
    candidates = map(_TemplateMatch, (scores > thresholds).T, separations.tolist(), strict=True)
    matches: list[_TemplateMatch] = []
    # Largest first: a mark can have several variants, and a subset of its images is the same mark.
    for mask, separation in sorted(candidates, key=lambda match: -int(match.positive_mask.sum())):
        if separation <= config.min_template_separation or mask.sum() < min_image_count:
            continue
        for index, match in enumerate(matches):
            if 2 * match.positive_mask[mask].sum() > mask.sum():
                matches[index] = match._replace(separation=max(separation, match.separation))
                break
        else:
            matches.append(_TemplateMatch(mask, separation))
    return matches[: config.max_template_count]


def _score_templates(edges: Tensor, baseline: Tensor, scores: Tensor, template_size: int) -> Tensor:
    """Correlate each image with the edges on which each column's top images agree.

    Only agreement above `baseline` counts; otherwise the absence of a common mark would match too.
    Each column has two templates, so that no image is scored by a template that contains it.
    """
    top_indices = scores.topk(2 * template_size, dim=0).indices
    even_indices, odd_indices = top_indices[::2], top_indices[1::2]
    means = [embedding_bag(indices.T, edges) for indices in (even_indices, odd_indices)]
    templates = [mean**3 * mean.abs() * (mean.abs() - baseline).relu() for mean in means]
    even_scores, odd_scores = (edges @ normalize(template).T for template in templates)
    combined = (even_scores + odd_scores) / 2
    combined.scatter_(0, even_indices, odd_scores.gather(0, even_indices))
    return combined.scatter_(0, odd_indices, even_scores.gather(0, odd_indices))
