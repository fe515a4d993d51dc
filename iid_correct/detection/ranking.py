"""Clustering concepts into suspects, and ranking those without labels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.runner import ModelRunner
from iid_correct.concepts.scoring import ConceptScores, score_samples
from iid_correct.correction.schema import Suspect, SuspectKind, SuspectSource
from iid_correct.detection.config import DEFAULT_DETECTION_CONFIG, DetectionConfig
from iid_correct.detection.effects import ConceptEffect, Positives, measure_effect
from iid_correct.numerics.phase_correlation import compute_median_peak
from iid_correct.numerics.statistics import compute_auroc
from iid_correct.progress import track_progress


@dataclass(frozen=True)
class SuspectCluster:
    """Concepts of any layers that are positive on the same images. `primary` detects them best."""

    primary: ConceptScores
    members: Sequence[ConceptScores]
    score: float
    effect: ConceptEffect
    source: SuspectSource = "images"
    kind: SuspectKind = "other"
    is_recommended: bool = False
    perturbation: str | None = None
    changed: float | None = None


def rank_suspects(
    runner: ModelRunner,
    samples: CachedSamples,
    concept_scores: Sequence[ConceptScores],
    config: DetectionConfig = DEFAULT_DETECTION_CONFIG,
) -> list[SuspectCluster]:
    """Return the suspects, highest score first. `DetectionConfig` describes the score.

    An artifact is present or absent, while a natural feature varies continuously, so the main
    term is the bimodality of a concept's image scores.
    """
    by_separation = sorted(concept_scores, key=lambda scores: -scores.separation)
    screened = by_separation[: config.screened_concept_count]
    weights = {scores.concept_id: _compute_weight(samples, scores, config) for scores in screened}
    primaries: list[ConceptScores] = []
    for scores in sorted(screened, key=lambda scores: -weights[scores.concept_id]):
        is_duplicate = any(primary.overlaps_with(scores) for primary in primaries)
        if len(primaries) < config.max_suspect_count and not is_duplicate:
            primaries.append(scores)
    clusters = []
    for primary in track_progress(primaries, "Ranking suspects"):
        members = [
            other
            for other in by_separation
            if other is not primary and primary.overlaps_with(other)
        ]
        positives = Positives(
            samples, primary.get_top_positive_indices(config.analyzed_image_count)
        )
        effect = measure_effect(runner, samples, primary, positives, config)
        effect_factor = config.min_effect_factor + config.effect_gain * effect.total_variation
        if primary.matches_template:
            # Removing a mark from images of the class that it signals changes few predictions.
            predictions = samples.logits[primary.positive_mask].argmax(1)
            effect_factor = max(
                effect_factor, float(predictions.bincount().max() / len(predictions))
            )
        weight = weights[primary.concept_id] * min(1, effect_factor)
        score = weight**2 / (config.half_score_weight**2 + weight**2)
        is_repeated = primary.matches_template or (
            compute_median_peak(samples.pixels[positives.indices]) >= 2 * config.chance_peak_z_score
        )
        clusters.append(
            SuspectCluster(
                primary,
                members,
                score,
                effect,
                kind="mark" if is_repeated else "other",
                is_recommended=score >= config.min_recommended_score,
            )
        )
    return sorted(clusters, key=lambda cluster: -cluster.score)


def build_example_cluster(
    runner: ModelRunner,
    samples: CachedSamples,
    primary: ConceptScores,
    concept_scores: Sequence[ConceptScores],
    examples: CachedSamples,
    source: SuspectSource,
    config: DetectionConfig = DEFAULT_DETECTION_CONFIG,
) -> SuspectCluster:
    """Cluster a detector of `examples` with the learned concepts that also detect them."""
    negative_mask = primary.scores <= primary.scores.median()
    aurocs = {
        other.concept_id: float(
            compute_auroc(score_samples(examples, other.concept)[:, 0], other.scores[negative_mask])
        )
        for other in concept_scores
    }
    members = [
        other
        for other in concept_scores
        if aurocs[other.concept_id] > config.min_member_auroc or primary.overlaps_with(other)
    ]
    members.sort(key=lambda member: -aurocs[member.concept_id])
    positives = Positives(
        examples, torch.arange(min(len(examples), 2 * config.analyzed_image_count))
    )
    effect = measure_effect(runner, samples, primary, positives, config)
    return SuspectCluster(primary, members, 1.0, effect, source, is_recommended=True)


def build_suspect_records(
    clusters: Sequence[SuspectCluster],
    image_scores: Tensor,
    get_image_key: Callable[[int], str],
    sample_classes: Tensor,
    config: DetectionConfig = DEFAULT_DETECTION_CONFIG,
) -> tuple[Suspect, ...]:
    """Return the saved records, given all images' scores as (image_count, cluster_count)."""
    records = []
    for cluster, scores in zip(clusters, image_scores.T, strict=True):
        top_indices = scores.argsort(descending=True, stable=True)[: config.top_image_count]
        records.append(
            Suspect(
                id=cluster.primary.concept_id,
                layer=cluster.primary.layer.name,
                score=cluster.score,
                members=tuple(member.concept_id for member in cluster.members),
                threshold=cluster.primary.threshold,
                share=float((scores > cluster.primary.threshold).float().mean()),
                towards=cluster.effect.raised_classes,
                away=cluster.effect.lowered_classes,
                image_keys=tuple(map(get_image_key, top_indices.tolist())),
                source=cluster.source,
                kind=cluster.kind,
                recommended=cluster.is_recommended,
                class_shares=_compute_class_shares(
                    cluster.primary.positive_mask, sample_classes, config
                ),
                perturbation=cluster.perturbation,
                changed=cluster.changed,
            )
        )
    return tuple(records)


def _compute_class_shares(
    positive_mask: Tensor, classes: Tensor, config: DetectionConfig
) -> dict[int, float]:
    counts = classes.bincount()
    positive_counts = classes[positive_mask].bincount(minlength=len(counts))
    order = (positive_counts + counts / counts.sum()).argsort(descending=True, stable=True)
    listed = order[: config.max_listed_class_count].tolist()
    return {k: int(positive_counts[k]) / int(counts[k]) for k in listed if counts[k]}


def _compute_weight(
    samples: CachedSamples, scores: ConceptScores, config: DetectionConfig
) -> float:
    """Return the separation times the repetition and class-detector factors."""
    peak_z_score, class_overlap = math.inf, 0.0
    if not scores.matches_template:
        top_indices = scores.get_top_positive_indices(config.analyzed_image_count)
        peak_z_score = compute_median_peak(samples.pixels[top_indices])
        depth_factor = scores.layer.depth**config.class_detector_depth_exponent
        class_overlap = _compute_max_class_iou(samples, scores.positive_mask) * depth_factor
    repetition_factor = 1 + min(1, max(0, peak_z_score / config.chance_peak_z_score - 1))
    class_factor = 1 - config.class_detector_penalty * class_overlap
    return max(scores.separation, 0) * repetition_factor * class_factor


def _compute_max_class_iou(samples: CachedSamples, positive_mask: Tensor) -> float:
    """Return the largest IoU of the positives with the images of one predicted class."""
    predictions, class_count = samples.logits.argmax(1), samples.logits.shape[1]
    intersections = predictions[positive_mask].bincount(minlength=class_count)
    unions = predictions.bincount(minlength=class_count) + positive_mask.sum() - intersections
    return float((intersections / unions.clamp(min=1)).max())
