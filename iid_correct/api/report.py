"""`report`: the suspects and concepts as one HTML page."""

import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import center_crop, to_tensor

from iid_correct.activations.cache import CachedSamples
from iid_correct.api.context import LearningContext
from iid_correct.api.evidence import Evidence, open_evidence
from iid_correct.concepts.scoring import ConceptScores
from iid_correct.correction.correction import Correction
from iid_correct.correction.operator import merge_operators_by_layer
from iid_correct.correction.schema import Suspect
from iid_correct.counterfactuals.background import BackgroundSwapper
from iid_correct.counterfactuals.estimation.config import DEFAULT_ESTIMATION_CONFIG
from iid_correct.counterfactuals.estimation.cutouts import compute_peak_masks
from iid_correct.counterfactuals.estimation.degradation import perturb_images
from iid_correct.counterfactuals.estimation.inference import find_shared_mark
from iid_correct.counterfactuals.perturbation import (
    is_builtin_specification,
    parse_builtin_specification,
)
from iid_correct.data.compositing import OverlayInput
from iid_correct.data.sources import ImagesInput
from iid_correct.detection.background import compute_background_scores, compute_concept_maps
from iid_correct.detection.effects import Positives, build_uncalibrated_operator
from iid_correct.evaluation.results import Comparison
from iid_correct.interpretability.reliance import compute_class_reliance
from iid_correct.models.device import DeviceInput
from iid_correct.models.isolation import isolate_torch_state
from iid_correct.reporting.comparison_view import build_comparison_view
from iid_correct.reporting.config import DEFAULT_REPORT_CONFIG, ReportConfig
from iid_correct.reporting.html import insert_comparison, render_report
from iid_correct.reporting.view_models import SuspectAnalysis, build_concept_row, build_suspect_card
from iid_correct.utils.filesystem import StrPath, write_files
from iid_correct.utils.text import escape_control_characters

# A project passes a buffer, so that it can write the page atomically with its other files.
ReportOutput = StrPath | io.StringIO


@isolate_torch_state
def report(
    correction: Correction,
    model: nn.Module,
    images: ImagesInput,
    path: ReportOutput,
    *,
    comparison: Comparison | None = None,
    examples: ImagesInput | None = None,
    overlay: OverlayInput | None = None,
    device: DeviceInput = None,
    seed: int = 0,
) -> None:
    """Write the HTML report.

    Args:
        correction: The result of `learn` or `suppress`.
        model: The model that it was learned on.
        images: The learning images.
        path: The destination.
        comparison: A result of `compare` to include.
        examples: The examples that were passed to `learn`. Their suspect is shown on them.
        overlay: The overlay that was passed to `learn`, likewise.
        device: Where the model runs. By default CUDA, if it is available.
        seed: Selects the sample of `images`.

    Raises:
        DataError: If the images are unreadable or too few.
        ModelError: If `model` has other weights.
        DeviceError: If `device` is unavailable.
        WriteError: If `path` cannot be written.
    """
    evidence = open_evidence(examples, overlay)
    context = LearningContext.from_correction(correction, model, images, device, seed)
    write_report(correction, context, evidence, path, comparison)


def write_report(
    correction: Correction,
    context: LearningContext,
    evidence: Evidence,
    output: ReportOutput,
    comparison: Comparison | None = None,
    concept_scores: Sequence[ConceptScores] = (),
    config: ReportConfig = DEFAULT_REPORT_CONFIG,
) -> None:
    """Write the report from a cached sample, and from its `concept_scores` if those are known."""
    concept_scores = concept_scores or context.score_concepts(correction)
    examples = {
        source: evidence.collect_examples(source, context) for source in evidence.list_sources()
    }
    analyses = (
        _analyze_suspect(
            correction, s, concept_scores[s.id], context, examples.get(s.source), config
        )
        for s in correction.suspects
    )
    cards = [build_suspect_card(correction, analysis, config) for analysis in analyses]
    rows = [build_concept_row(correction, s, context.samples, config) for s in concept_scores]
    reliance = compute_class_reliance(context.runner, context.samples, correction.concepts)
    page = render_report(correction, cards, rows, reliance, len(context.loader.source))
    if comparison:
        page = insert_comparison(
            page, build_comparison_view(correction.compute_digest(), comparison)
        )
    if isinstance(output, io.StringIO):
        output.write(page)
    else:
        write_files({Path(output): page.encode()})


def _analyze_suspect(
    correction: Correction,
    suspect: Suspect,
    scores: ConceptScores,
    context: LearningContext,
    examples: CachedSamples | None,
    config: ReportConfig,
) -> SuspectAnalysis:
    """A suspect that came from evidence is shown on its examples, since the samples may lack it."""
    runner, samples, image_count = context.runner, context.samples, config.analyzed_image_count
    if examples:
        positives = Positives(examples, examples.all_indices[:image_count])
        names = [f"example {index + 1}" for index in range(len(positives.indices))]
    else:
        positives = Positives(samples, scores.get_top_positive_indices(image_count))
        metadata = samples.get_metadata(positives.indices)
        names = [context.loader.source.get_relative_name(sample.name) for sample in metadata]
    if suspect.id in correction.suppressed:
        operators = [operator.to(runner.device) for operator in correction.operators]
    else:
        operators = [build_uncalibrated_operator(samples, scores, positives)]
    artifact, heatmaps = correction.artifacts.get(suspect.id), scores.compute_heatmaps(*positives)
    is_local = scores.concept.pooling == "peak"
    if (
        is_local
        and not artifact
        and not examples
        and suspect.score >= config.min_artifact_estimation_score
    ):
        negative_indices = (~scores.positive_mask).nonzero()[:, 0]
        references = samples.pixels[negative_indices[: DEFAULT_ESTIMATION_CONFIG.reference_count]]
        marked = samples.pixels[scores.get_top_positive_indices(2 * image_count)]
        if mark := find_shared_mark(marked, references):
            artifact = mark.template.render_image(correction.preprocessing)
    if artifact and _compute_overlap(artifact, heatmaps, samples) < config.min_artifact_overlap:
        artifact = None
    analysis = SuspectAnalysis(
        suspect,
        [*map(escape_control_characters, names)],
        positives.samples.pixels[positives.indices],
        heatmaps,
        positives.samples.logits[positives.indices].argmax(1).tolist(),
        runner.predict_cached(*positives, merge_operators_by_layer(operators)).argmax(1).tolist(),
        artifact,
    )
    references = scores.scores.argsort(stable=True)[: config.pair_count]
    if suspect.kind == "background":
        maps = compute_concept_maps(samples, correction.concepts)
        swapper = BackgroundSwapper(samples, compute_background_scores(maps, set(suspect.members)))
        donors = scores.get_top_indices(len(references))
        analysis = replace(analysis, background_masks=swapper.compute_masks(positives.indices))
        generated = swapper.swap_pixels(references, donors)
    elif suspect.perturbation and is_builtin_specification(suspect.perturbation):
        generator = parse_builtin_specification(suspect.perturbation)
        generated = perturb_images(generator, samples.pixels[references])
    else:
        return analysis
    return replace(
        analysis, pairs=torch.stack([samples.pixels[references].float(), generated], 1).unbind()
    )


def _compute_overlap(artifact: Image.Image, heatmaps: Tensor, samples: CachedSamples) -> float:
    """Return the fraction of the artifact's opacity that lies in any heatmap's peak region."""
    size = samples.pixels.shape[2:]
    alpha = center_crop(to_tensor(artifact.getchannel("A")), [*size])
    return float((alpha * compute_peak_masks(heatmaps, size).amax(0)).sum() / (alpha.sum() + 1e-6))
