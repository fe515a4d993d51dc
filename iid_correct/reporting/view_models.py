"""The data that the report's templates display for suspects and concepts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from iid_correct.activations.cache import CachedSamples
from iid_correct.concepts.scoring import ConceptScores
from iid_correct.correction.correction import Correction
from iid_correct.correction.schema import Suspect
from iid_correct.counterfactuals.estimation.cutouts import compute_peak_masks
from iid_correct.data.decoding import convert_to_image
from iid_correct.reporting.config import ReportConfig
from iid_correct.reporting.images import (
    concatenate_images,
    crop_peak_patches,
    encode_data_uri,
    outline_regions,
)
from iid_correct.reporting.summary import format_suspect
from iid_correct.utils.records import Record


class Thumbnail(Record):
    """An embedded image."""

    data_uri: str
    caption: str
    details: tuple[str, ...] = ()


class PredictionChange(NamedTuple):
    """An image whose predicted class changes when a suspect is suppressed."""

    thumbnail: Thumbnail
    original_class: str
    corrected_class: str


@dataclass(frozen=True)
class SuspectAnalysis:
    """A suspect's top images, with the class indices predicted before and after suppressing it."""

    suspect: Suspect
    image_names: list[str]
    pixels: Tensor
    heatmaps: Tensor
    original_predictions: list[int]
    corrected_predictions: list[int]
    artifact: Image.Image | None
    background_masks: Tensor | None = None
    pairs: Sequence[Tensor] = ()  # images without and with the suspect, (2, *image_shape) each


@dataclass(frozen=True)
class SuspectCard:
    """One suspect's section."""

    suspect: Suspect
    is_suppressed: bool
    thumbnails: list[Thumbnail]
    patch_uris: list[str]
    artifact_uri: str | None
    analyzed_image_count: int
    changes: list[PredictionChange]
    lines: list[str]
    pair_uris: list[str]


@dataclass(frozen=True)
class ConceptRow:
    """One row of the concept table."""

    concept_id: int
    layer_name: str
    layer_index: int
    suspect_role: str
    positive_fraction: float
    separation: float
    class_names: list[str]
    patches_uri: str


def build_suspect_card(
    correction: Correction, analysis: SuspectAnalysis, config: ReportConfig
) -> SuspectCard:
    """Render an analysis's images."""
    get_name, artifact = correction.classes.get_name, analysis.artifact
    is_local = correction.get_concept(analysis.suspect.id).pooling == "peak"
    if analysis.background_masks is not None:
        images = outline_regions(analysis.pixels, (analysis.background_masks < 0.5).float())
    elif is_local:
        images = outline_regions(
            analysis.pixels, compute_peak_masks(analysis.heatmaps, analysis.pixels.shape[2:])
        )
    else:
        images = [*map(convert_to_image, analysis.pixels.float())]

    def create_thumbnail(index: int, size: int) -> Thumbnail:
        data_uri = encode_data_uri(images[index], size)
        return Thumbnail(data_uri=data_uri, caption=analysis.image_names[index])

    predictions = zip(analysis.original_predictions, analysis.corrected_predictions, strict=True)
    patches = crop_peak_patches(analysis.pixels, analysis.heatmaps) if is_local else []
    pairs = [convert_to_image(torch.cat([*pair.float()], 2)) for pair in analysis.pairs]
    thumbnail_count = min(config.thumbnail_count, len(images))
    return SuspectCard(
        analysis.suspect,
        is_suppressed=analysis.suspect.id in correction.suppressed,
        thumbnails=[create_thumbnail(i, config.thumbnail_size) for i in range(thumbnail_count)],
        patch_uris=[encode_data_uri(patch, config.patch_size) for patch in patches],
        artifact_uri=(
            encode_data_uri(artifact.crop(artifact.getbbox()), config.thumbnail_size)
            if artifact
            else None
        ),
        lines=format_suspect(analysis.suspect, correction.classes),
        pair_uris=[encode_data_uri(pair, 2 * config.thumbnail_size) for pair in pairs],
        analyzed_image_count=len(images),
        changes=[
            PredictionChange(
                create_thumbnail(index, config.patch_size), get_name(old), get_name(new)
            )
            for index, (old, new) in enumerate(predictions)
            if old != new
        ],
    )


def _describe_role(correction: Correction, concept_id: int) -> str:
    if correction.get_suspect(concept_id):
        return "suspect"
    owners = [suspect for suspect in correction.suspects if concept_id in suspect.members]
    if any(suspect.kind == "background" for suspect in owners):
        return "background"
    return next((f"part of {suspect.id}" for suspect in owners if suspect.recommended), "")


def build_concept_row(
    correction: Correction, scores: ConceptScores, samples: CachedSamples, config: ReportConfig
) -> ConceptRow:
    """Summarize a concept by its top patches, and the classes predicted on its top images."""
    indices = scores.get_top_indices(config.patch_count)
    patches = crop_peak_patches(samples.pixels[indices], scores.compute_heatmaps(samples, indices))
    strip = concatenate_images(patches, config.table_patch_size)
    predictions = samples.logits[scores.get_top_indices(config.analyzed_image_count)].argmax(1)
    frequent_classes = Counter(predictions.tolist()).most_common(config.class_count)
    threshold = correction.get_threshold(scores.concept_id)
    return ConceptRow(
        scores.concept_id,
        scores.layer.name,
        scores.layer.call_index,
        _describe_role(correction, scores.concept_id),
        positive_fraction=float((scores.scores > threshold).float().mean()),
        separation=scores.separation,
        class_names=[correction.classes.get_name(index) for index, _ in frequent_classes],
        patches_uri=encode_data_uri(strip, strip.width),
    )
