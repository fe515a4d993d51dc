"""Selection of the simplest pair generator that explains a concept's images."""

from typing import NamedTuple

import torch
from torch import Tensor

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.runner import ModelRunner
from iid_correct.concepts.scoring import ConceptScores, score_activations
from iid_correct.counterfactuals.base import PairGenerator
from iid_correct.counterfactuals.estimation.config import (
    DEFAULT_ESTIMATION_CONFIG,
    EstimationConfig,
)
from iid_correct.counterfactuals.estimation.cutouts import compute_peak_masks, extract_cutouts
from iid_correct.counterfactuals.estimation.registration import (
    compute_match_scores,
    register_images,
    roll_images,
)
from iid_correct.counterfactuals.estimation.tint import estimate_tint, is_consistent_with_tint
from iid_correct.counterfactuals.estimation.watermark import estimate_mark
from iid_correct.counterfactuals.overlay import OverlayGenerator, OverlayTemplate
from iid_correct.detection.effects import Positives


class ArtifactEstimate(NamedTuple):
    """A generator, or None if nothing explains the images, and the samples with the artifact."""

    generator: PairGenerator | None
    positive_mask: Tensor


class SharedMark(NamedTuple):
    """A mark with the same pixels in several images."""

    template: OverlayTemplate
    indices: Tensor  # of the images that contain it
    aligned_pixels: Tensor  # those images, shifted so that it has one location

    def compute_match_scores(self, pixels: Tensor) -> Tensor:
        """Return about 1 for an image with the mark, and about 0 for one without."""
        alpha, has_random_location = self.template.rgba[-1], self.template.has_random_location
        return compute_match_scores(pixels, self.aligned_pixels, alpha, has_random_location)


def estimate_artifact(
    runner: ModelRunner,
    samples: CachedSamples,
    concept_scores: ConceptScores,
    positives: Positives,
    rng: torch.Generator,
    config: EstimationConfig = DEFAULT_ESTIMATION_CONFIG,
) -> ArtifactEstimate:
    """Explain `positives` by repeated marks, else by a tint, else by cutouts."""
    pixels = positives.samples.pixels[positives.indices]
    possible_mask = concept_scores.positive_mask.clone()
    possible_count = int(config.positive_margin_factor * possible_mask.sum())
    possible_count = min(possible_count, int(config.max_positive_fraction * len(samples)))
    possible_mask[concept_scores.get_top_indices(possible_count)] = True
    reference_indices = (~possible_mask).nonzero()[: config.reference_count, 0]
    references = samples.pixels[reference_indices]
    if len(references) < 2:
        return ArtifactEstimate(None, possible_mask)

    max_unexplained = 1 - config.min_explained_fraction
    templates, matched_mask, unmatched_count = _find_marks(pixels, references, samples, config)
    if templates and unmatched_count <= max_unexplained * len(pixels):
        if unmatched_count > config.max_unmatched_fraction * len(pixels):
            matched_mask |= _select_confident_positives(concept_scores, matched_mask, config)
        kind = "moving mark" if templates[0].has_random_location else "fixed mark"
        return ArtifactEstimate(OverlayGenerator(kind, templates), matched_mask)

    if (tint := estimate_tint(pixels, references, config)) is not None:
        explained_fraction = is_consistent_with_tint(pixels, tint, config).float().mean()
        tinted_mask = is_consistent_with_tint(samples.pixels, tint, config)
        is_specific = tinted_mask[~possible_mask].float().mean() < max_unexplained
        if explained_fraction >= config.min_explained_fraction and is_specific:
            return ArtifactEstimate(OverlayGenerator("tint", [OverlayTemplate(tint)]), tinted_mask)

    masks = compute_peak_masks(concept_scores.compute_heatmaps(*positives), pixels.shape[2:])
    is_local = masks.mean((1, 2, 3)) < config.max_cutout_area
    if not is_local.any():
        return ArtifactEstimate(None, possible_mask)
    generators = [
        OverlayGenerator(f"transplanted {name}", [*templates, *cutouts])
        for name, cutouts in extract_cutouts(pixels[is_local], masks[is_local], config).items()
    ]
    baseline_score = float(concept_scores.scores[reference_indices].mean())
    *stroke_gains, region_gain = (
        _score_counterfactuals(runner, generator, references, concept_scores, rng) - baseline_score
        for generator in generators
    )
    uses_strokes = max(stroke_gains) > config.min_stroke_score_ratio * region_gain
    generator = generators[stroke_gains.index(max(stroke_gains)) if uses_strokes else -1]
    return ArtifactEstimate(generator, possible_mask | matched_mask)


def find_shared_mark(
    pixels: Tensor, references: Tensor, config: EstimationConfig = DEFAULT_ESTIMATION_CONFIG
) -> SharedMark | None:
    """Return a mark that several of `pixels` contain and `references` do not."""
    if len(pixels) < config.min_match_count or not (
        registration := register_images(pixels, config)
    ):
        return None
    indices, offsets = registration
    is_fixed = (offsets == 0).all(1)
    has_random_location = bool(is_fixed.float().mean() < config.min_fixed_fraction)
    if not has_random_location:
        indices, offsets = indices[is_fixed], offsets[is_fixed]
    aligned_pixels = roll_images(pixels[indices], -offsets)
    if (rgba := estimate_mark(aligned_pixels, references, config)) is None:
        return None
    return SharedMark(OverlayTemplate(rgba, has_random_location), indices, aligned_pixels)


def _find_marks(
    pixels: Tensor, references: Tensor, samples: CachedSamples, config: EstimationConfig
) -> tuple[list[OverlayTemplate], Tensor, int]:
    """Return the templates, the samples that match one, and how many of `pixels` match none."""
    templates: list[OverlayTemplate] = []
    matched_mask = torch.zeros(len(samples), dtype=torch.bool)
    while mark := find_shared_mark(pixels, references, config):
        baseline_score = mark.compute_match_scores(references).median()
        if baseline_score > config.max_reference_match:
            break
        threshold = baseline_score + config.match_threshold_fraction * (1 - baseline_score)
        templates.append(mark.template)
        matched_mask |= mark.compute_match_scores(samples.pixels) > threshold
        is_unmatched = mark.compute_match_scores(pixels) <= threshold
        is_unmatched[mark.indices] = False
        pixels = pixels[is_unmatched]
    return templates, matched_mask, len(pixels)


def _select_confident_positives(
    concept_scores: ConceptScores, matched_mask: Tensor, config: EstimationConfig
) -> Tensor:
    """Return the positives that score as high as images with a matched mark.

    The detector may also respond, more weakly, to clean images of the class that the mark signals.
    """
    if not matched_mask.any():
        return concept_scores.positive_mask
    min_score = concept_scores.scores[matched_mask].quantile(config.confident_quantile)
    return concept_scores.positive_mask & (concept_scores.scores >= min_score)


@torch.no_grad()
def _score_counterfactuals(
    runner: ModelRunner,
    generator: PairGenerator,
    references: Tensor,
    concept_scores: ConceptScores,
    rng: torch.Generator,
) -> float:
    """Return the detector's mean score on counterfactuals of `references`."""
    layer, scores = concept_scores.layer, []
    for batch in references.split(runner.batch_size):
        pixels = torch.stack([generator.generate_counterfactual(image, rng) for image in batch])
        result = runner.run_forward(pixels, captured_layers=[layer], stop_early=True)
        scores.append(
            score_activations(layer, concept_scores.concept, result.activations[layer.name])
        )
    return float(torch.cat(scores).mean())
