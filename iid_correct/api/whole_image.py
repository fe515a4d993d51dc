"""Suspects and targets that cover the whole image: backgrounds, degradations and styles."""

from collections.abc import Sequence

import torch
from torch import Tensor

from iid_correct.activations.cache import CachedSamples
from iid_correct.api.context import LearningContext
from iid_correct.concepts.image_detector import fit_image_detector
from iid_correct.concepts.scoring import ConceptScores
from iid_correct.correction.schema import SuspectSource
from iid_correct.counterfactuals.background import BackgroundSwapper
from iid_correct.counterfactuals.dataset import MIN_NEGATIVE_COUNT, generate_pairs
from iid_correct.counterfactuals.estimation.config import DEFAULT_ESTIMATION_CONFIG
from iid_correct.counterfactuals.estimation.degradation import (
    find_degraded_images,
    find_outlier_sets,
    identify_degradation,
)
from iid_correct.counterfactuals.perturbation import PerturbationGenerator
from iid_correct.detection.background import (
    ConceptMap,
    compute_background_scores,
    compute_subject_contrast,
    find_background_members,
)
from iid_correct.detection.config import DEFAULT_DETECTION_CONFIG, DetectionConfig
from iid_correct.detection.effects import ConceptEffect, Positives, summarize_logit_changes
from iid_correct.detection.label_screening import find_overreliance
from iid_correct.detection.ranking import SuspectCluster
from iid_correct.fitting.target import Target
from iid_correct.numerics.image_statistics import MIN_SIDE, compute_image_statistics
from iid_correct.numerics.statistics import is_associated

MAX_POSITIVE_COUNT = 40


def build_background_cluster(
    context: LearningContext,
    maps: Sequence[ConceptMap],
    concept_scores: Sequence[ConceptScores],
    concept_id: int,
    config: DetectionConfig = DEFAULT_DETECTION_CONFIG,
) -> SuspectCluster | None:
    """Score the setting by how often a swapped image takes the class of its new setting."""
    samples = context.samples
    if not (member_ids := find_background_members(maps)):
        return None
    swapper = BackgroundSwapper(samples, compute_background_scores(maps, set(member_ids)))
    if (contrast := compute_subject_contrast(swapper.scores)) < config.min_subject_contrast:
        return None
    pairs, donors = swapper.generate_pairs(
        context.runner, samples.all_indices, config.background_pair_count, context.create_rng()
    )
    predictions, swapped = samples.logits.argmax(1), pairs.counterfactual
    own, donated = predictions[pairs.reference_indices], predictions[donors]
    is_changed, is_conflicting = swapped.logits.argmax(1) != own, own != donated
    follows_donor = is_conflicting & (swapped.logits.argmax(1) == donated)
    if not follows_donor.any():
        return None
    # Pasting alone changes some predictions, which shows where both images have the same class.
    paste_rate = float(is_changed[~is_conflicting].sum() / (~is_conflicting).sum().clamp(min=1))
    counts = int(follows_donor.sum()), int(is_conflicting.sum())
    follow_rate = max(0, counts[0] / counts[1] - paste_rate / max(1, len(own.unique()) - 1))
    class_index = int(donated[follows_donor].mode().values)
    layer = concept_scores[member_ids[0]].layer
    is_typical = donated == class_index
    features = swapped.compute_pooled_activations(layer)
    primary = fit_image_detector(samples, layer, features, is_typical, concept_id)
    changes = swapped.logits - samples.logits[pairs.reference_indices]
    score = _compute_score(contrast * follow_rate, config.half_score_follow_rate)
    return SuspectCluster(
        primary,
        [concept_scores[key] for key in member_ids],
        score,
        summarize_logit_changes(changes[is_typical & is_conflicting], config),
        kind="background",
        is_recommended=score >= config.min_recommended_score,
        changed=float(is_changed.float().mean()),
    )


def create_background_target(
    context: LearningContext,
    maps: Sequence[ConceptMap],
    concepts: Sequence[ConceptScores],
    groups: Tensor | None,
) -> Target:
    """Return the target for a background's detector and its members, in that order."""
    samples, member_ids = context.samples, {scores.concept_id for scores in concepts[1:]}
    return Target(
        Positives(samples, concepts[0].get_top_positive_indices(MAX_POSITIVE_COUNT)),
        concepts[0].positive_mask,
        concepts=concepts,
        swapper=BackgroundSwapper(samples, compute_background_scores(maps, member_ids)),
        groups=groups,
    )


def discover_degradations(context: LearningContext) -> list[tuple[PerturbationGenerator, Tensor]]:
    """Return each mixture that explains a set of outliers, with some of their pixels."""
    pixels, generators = context.samples.pixels, {}
    if min(pixels.shape[2:]) >= MIN_SIDE:
        for mask in find_outlier_sets(compute_image_statistics(pixels)):
            positives = pixels[mask.nonzero()[:MAX_POSITIVE_COUNT, 0]]
            references = pixels[(~mask).nonzero()[: DEFAULT_ESTIMATION_CONFIG.reference_count, 0]]
            if generator := identify_degradation(positives, references):
                generators[generator.kind] = generator, positives
    return [*generators.values()]


def build_degradation_cluster(
    context: LearningContext,
    generator: PerturbationGenerator,
    concept_scores: Sequence[ConceptScores],
    concept_id: int,
    source: SuspectSource,
    examples: Tensor | None = None,
    config: DetectionConfig = DEFAULT_DETECTION_CONFIG,
) -> SuspectCluster:
    """Fit a detector of `generator`'s images, and score it by the predictions that it changes."""
    samples = context.samples
    # A degradation is most distinct in the early layers, and the content least.
    layer = concept_scores[len(concept_scores) // 3].layer
    is_degraded = find_degraded_images(generator, samples.pixels, examples)
    indices = (
        samples.all_indices
        if (~is_degraded).sum() < MIN_NEGATIVE_COUNT
        else (~is_degraded).nonzero()[:, 0]
    )
    pairs = generate_pairs(
        context.runner,
        samples,
        [generator],
        indices,
        config.degradation_pair_count,
        context.create_rng(),
    )
    degraded, original = pairs.counterfactual, samples.logits[pairs.reference_indices]
    features = [images.compute_pooled_activations(layer) for images in (degraded, samples)]
    is_positive = torch.cat([torch.ones(len(pairs), dtype=torch.bool), is_degraded])
    primary = fit_image_detector(samples, layer, torch.cat(features), is_positive, concept_id)
    changed = float((degraded.logits.argmax(1) != original.argmax(1)).float().mean())
    score = 1.0
    if source == "images":
        # A degradation that no class has more of is a nuisance, and less likely a shortcut.
        is_correlated = is_associated(samples.logits.argmax(1), primary.positive_mask)
        score = _compute_score(changed, config.half_score_change_rate) * (
            1 if is_correlated else 0.4
        )
    return SuspectCluster(
        primary,
        [other for other in concept_scores if primary.overlaps_with(other)],
        score,
        summarize_logit_changes(degraded.logits - original, config),
        source,
        kind="degradation",
        is_recommended=score >= config.min_recommended_score,
        perturbation=generator.kind,
        changed=changed,
    )


def create_degradation_target(
    context: LearningContext,
    generator: PerturbationGenerator,
    concepts: Sequence[ConceptScores],
    examples: CachedSamples | None = None,
) -> Target:
    """Return the target. A sample is degraded if its pixels or its activations say so."""
    samples, is_detected = context.samples, concepts[0].positive_mask
    is_degraded = find_degraded_images(generator, samples.pixels)
    positives = Positives(samples, is_detected.nonzero()[:MAX_POSITIVE_COUNT, 0])
    if not examples and len(positives.indices) < MIN_NEGATIVE_COUNT:
        indices, rng = samples.all_indices, context.create_rng()
        examples = generate_pairs(
            context.runner, samples, [generator], indices, MAX_POSITIVE_COUNT, rng
        ).counterfactual
    positives = Positives(examples, examples.all_indices) if examples else positives
    return Target(positives, is_detected | is_degraded, generator, concepts, is_degradation=True)


def _compute_score(value: float, half_score_value: float) -> float:
    return value**2 / (value**2 + half_score_value**2)


def build_label_cluster(
    context: LearningContext,
    maps: Sequence[ConceptMap],
    concept_scores: Sequence[ConceptScores],
    labels: Tensor,
    concept_id: int,
) -> SuspectCluster | None:
    """Combine the concepts that explain errors within a class into one suspect."""
    samples = context.samples
    areas = torch.cat([entry.compute_areas() for entry in maps], 1)
    if not (result := find_overreliance(areas, samples.logits, labels)):
        return None
    order = result.z_scores.abs().argsort(descending=True, stable=True)
    members = [concept_scores[key] for key in order[: result.z_scores.count_nonzero()].tolist()]
    layer = max((member.layer for member in members), key=lambda layer: layer.call_index)
    features = samples.compute_pooled_activations(layer)
    primary = fit_image_detector(samples, layer, features, result.positive_mask, concept_id)
    effect = ConceptEffect(0.0, (result.class_index,), ())
    return SuspectCluster(primary, members, 0.0, effect, "labels")


def create_group_target(
    context: LearningContext, concepts: Sequence[ConceptScores], labels: Tensor
) -> Target:
    """Return the target of a fit on class labels alone."""
    mask = concepts[0].positive_mask
    positives = Positives(context.samples, concepts[0].get_top_positive_indices(MAX_POSITIVE_COUNT))
    return Target(positives, mask, concepts=concepts, groups=context.form_groups(labels, mask))
