"""The suspect that `examples` or an `overlay` identify: the artifact, and not the subject."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.collection import collect_from_pixels
from iid_correct.api.context import LearningContext
from iid_correct.api.evidence import (
    MAX_EXAMPLE_COUNT,
    MIN_EXAMPLE_COUNT,
    Evidence,
    collect_small_source,
)
from iid_correct.api.whole_image import build_degradation_cluster, create_degradation_target
from iid_correct.concepts.concepts import Concepts
from iid_correct.concepts.example_detector import ExampleDetector, fit_example_detector
from iid_correct.concepts.scoring import ConceptScores, score_samples
from iid_correct.correction.schema import SuspectSource
from iid_correct.counterfactuals.estimation.config import DEFAULT_ESTIMATION_CONFIG
from iid_correct.counterfactuals.estimation.cutouts import compute_peak_masks
from iid_correct.counterfactuals.estimation.degradation import identify_degradation, perturb_images
from iid_correct.counterfactuals.overlay import OverlayGenerator
from iid_correct.data.classes import Classes
from iid_correct.detection.background import MAP_SIDE
from iid_correct.detection.config import DEFAULT_DETECTION_CONFIG
from iid_correct.detection.ranking import SuspectCluster, build_example_cluster
from iid_correct.fitting.target import Target
from iid_correct.numerics.statistics import compute_auroc
from iid_correct.progress import log_notice
from iid_correct.utils.text import format_truncated_list

NEIGHBOR_COUNT = 64
MAX_SHARED_AREA = 0.1  # of the smaller of two concepts' regions, if they are distinct


class ExampleSuspect(NamedTuple):
    """A suspect and its target. With an `ambiguity` message, it must not be suppressed."""

    cluster: SuspectCluster
    target: Target
    ambiguity: str | None = None


@dataclass(frozen=True)
class ExampleAnalyzer:
    """Builds the suspect with the id `concept_id`, after the concepts of `concept_scores`."""

    context: LearningContext
    evidence: Evidence
    classes: Classes
    concepts: Sequence[Concepts]
    concept_scores: Sequence[ConceptScores]
    concept_id: int

    def find_suspect(self, source: SuspectSource) -> ExampleSuspect | None:
        """Explain the examples by a repeated mark, a degradation, a tint, or else by cutouts."""
        context, samples = self.context, self.context.samples
        examples = self.evidence.collect_examples(source, context)
        contrast = self._collect_contrast(source)
        primary, is_significant = self._fit_detector(examples, contrast or samples)
        if source == "overlay":
            if contrast:  # Template matching has found the images with the overlay.
                primary = primary.with_positive_rate(1 - len(contrast) / len(samples))
            return self._build_suspect(source, primary, examples)
        suspect = self._build_suspect(source, primary, examples) if is_significant else None
        if suspect and suspect.cluster.kind == "mark":
            return self._isolate_mark(suspect)
        negative_indices = (primary.scores <= primary.scores.median()).nonzero()[:, 0]
        references = contrast.pixels if contrast else samples.pixels[negative_indices]
        if degradation := self._find_degradation(examples, references):
            return degradation
        if not suspect:
            log_notice(
                "The examples share nothing that separates them from the learning images, so "
                "they identify no concept. Check that all of them contain the artifact, and "
                "that most learning images do not."
            )
            return None
        return (
            suspect
            if suspect.target.pair_kind == "tint"
            else self._exclude_subject(suspect, examples, contrast)
        )

    def _collect_contrast(self, source: SuspectSource) -> CachedSamples | None:
        if source == "examples":
            counterexamples = self.evidence.counterexamples
            return collect_small_source(counterexamples, self.context) if counterexamples else None
        if (is_marked := self.evidence.find_common_overlay(self.context)) is None:
            return None
        return self.context.samples.select_samples((~is_marked).nonzero()[:, 0])

    def _fit_detector(self, examples: CachedSamples, contrast: CachedSamples) -> ExampleDetector:
        context = self.context
        detector = fit_example_detector(
            examples, contrast, self.concepts, self.concept_id, context.create_rng()
        )
        if contrast is context.samples:
            return detector
        scores = score_samples(context.samples, detector.concept_scores.concept)[:, 0]
        return detector._replace(concept_scores=replace(detector.concept_scores, scores=scores))

    def _build_suspect(
        self, source: SuspectSource, primary: ConceptScores, examples: CachedSamples
    ) -> ExampleSuspect:
        context = self.context
        cluster = build_example_cluster(
            context.runner, context.samples, primary, self.concept_scores, examples, source
        )
        target = self.evidence.create_target(source, context, [primary, *cluster.members], examples)
        is_mark = target.pair_kind in ("overlay", "fixed mark", "moving mark")
        return ExampleSuspect(replace(cluster, kind="mark" if is_mark else "other"), target)

    def _isolate_mark(self, suspect: ExampleSuspect) -> ExampleSuspect:
        """Refit the detector on the mark alone, if the examples' detector does not find it."""
        context, samples, target = self.context, self.context.samples, suspect.target
        assert isinstance(target.generator, OverlayGenerator)
        indices = (~target.positive_mask).nonzero()[:MAX_EXAMPLE_COUNT, 0]
        if len(indices) < MIN_EXAMPLE_COUNT:
            return suspect
        pixels = perturb_images(target.generator, samples.pixels[indices].float())
        stamped, primary = (
            collect_from_pixels(context.runner, pixels, samples, indices),
            suspect.cluster.primary,
        )
        auroc = compute_auroc(
            score_samples(stamped, primary.concept)[:, 0], primary.scores[indices]
        )
        if auroc >= DEFAULT_DETECTION_CONFIG.refit_auroc_threshold:
            return suspect
        primary = self._fit_detector(stamped, samples).concept_scores
        cluster = build_example_cluster(
            context.runner, samples, primary, self.concept_scores, stamped, "examples"
        )
        return ExampleSuspect(
            replace(cluster, kind="mark"), replace(target, concepts=[primary, *cluster.members])
        )

    def _find_degradation(
        self, examples: CachedSamples, references: Tensor
    ) -> ExampleSuspect | None:
        references = references[: 2 * DEFAULT_ESTIMATION_CONFIG.reference_count]
        if not (generator := identify_degradation(examples.pixels, references)):
            return None
        cluster = build_degradation_cluster(
            self.context,
            generator,
            self.concept_scores,
            self.concept_id,
            "examples",
            examples.pixels,
        )
        concepts = [cluster.primary, *cluster.members]
        return ExampleSuspect(
            cluster, create_degradation_target(self.context, generator, concepts, examples)
        )

    def _exclude_subject(
        self, suspect: ExampleSuspect, examples: CachedSamples, contrast: CachedSamples | None
    ) -> ExampleSuspect:
        """No pixel evidence says what the examples show, so their detector may be the subject's."""
        if contrast is None:
            primary, is_significant = self._fit_detector(examples, self._find_neighbors(examples))
            if is_significant and _are_distinct(primary, suspect.cluster.primary, examples):
                suspect = self._build_suspect("examples", primary, examples)
        assert self.evidence.examples
        labels = self.context.match_labels(self.classes, self.evidence.examples, examples)
        if labels is not None:
            return suspect._replace(target=replace(suspect.target, example_labels=labels))
        candidates = [suspect.cluster.primary]
        for member in suspect.cluster.members if contrast is None else ():
            auroc = compute_auroc(score_samples(examples, member.concept)[:, 0], member.scores)
            is_shared = auroc > DEFAULT_DETECTION_CONFIG.min_member_auroc
            if is_shared and all(_are_distinct(member, other, examples) for other in candidates):
                candidates.append(member)
        if len(candidates) == 1:
            return suspect
        ids = format_truncated_list((candidate.concept_id for candidate in candidates), 10)
        return ExampleSuspect(
            replace(suspect.cluster, is_recommended=False),
            suspect.target,
            f"The examples share several concepts in different regions ({ids}), and one may be "
            "their subject. Pass `counterexamples` or labeled `examples`, or select one with "
            "`suppress()`.",
        )

    def _find_neighbors(self, examples: CachedSamples) -> CachedSamples:
        """Return the learning images that are most like the examples at the deepest layer."""
        samples = self.context.samples
        layer = max(samples.cache.layers.values(), key=lambda layer: layer.call_index)
        features = samples.compute_pooled_activations(layer)
        direction = examples.compute_pooled_activations(layer).mean(0) - features.mean(0)
        order = (normalize(features - features.mean(0)) @ direction).argsort(descending=True)
        return samples.select_samples(order[:NEIGHBOR_COUNT])


def _are_distinct(first: ConceptScores, second: ConceptScores, examples: CachedSamples) -> bool:
    """Return whether two detectors respond to different regions of the examples."""

    def compute_masks(scores: ConceptScores) -> Tensor:
        heatmaps = scores.compute_heatmaps(examples, examples.all_indices)
        return compute_peak_masks(heatmaps, torch.Size([MAP_SIDE, MAP_SIDE])).flatten(1)

    a, b = compute_masks(first), compute_masks(second)
    shared_areas = (a * b).sum(1) / a.sum(1).minimum(b.sum(1)).clamp(min=1)
    return bool(shared_areas.mean() < MAX_SHARED_AREA)
