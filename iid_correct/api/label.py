"""`label`: names for the concepts, from masks or tags."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from iid_correct.api.context import LearningContext
from iid_correct.concepts.concepts import enumerate_concept_ids
from iid_correct.correction.correction import Correction
from iid_correct.correction.schema import ConceptName
from iid_correct.data.annotations import parse_tags, read_masks
from iid_correct.data.sources import ImagesInput
from iid_correct.interpretability import naming
from iid_correct.interpretability.config import DEFAULT_INTERPRETABILITY_CONFIG as CONFIG
from iid_correct.interpretability.dissection import dissect_detectors
from iid_correct.models.device import DeviceInput
from iid_correct.models.isolation import isolate_torch_state
from iid_correct.progress import track_progress
from iid_correct.utils.filesystem import StrPath


@dataclass(frozen=True)
class LabelResult:
    """A copy of the correction with the new names, and the metrics of each layer."""

    correction: Correction
    layers: tuple[naming.LayerMetrics, ...]


@isolate_torch_state
def label(
    correction: Correction,
    model: nn.Module,
    images: ImagesInput,
    *,
    masks: StrPath | None = None,
    s3: bool = False,
    device: DeviceInput = None,
    seed: int = 0,
) -> LabelResult:
    """Name each concept after the annotation that it detects best.

    Args:
        correction: The result of `learn`.
        model: The model that it was learned on.
        images: Annotated images. Without `masks`, their labels are tags, separated by semicolons.
        masks: A directory of `NAME/IMAGE.png` files.
        s3: Whether to compute the paper's S3 metric, which is slow.
        device: Where the model runs. By default CUDA, if it is available.
        seed: Selects the images and positions.

    Returns:
        The correction with `names`, and the metrics of each layer.

    Raises:
        DataError: If there are no annotations, or a mask matches no image.
        ModelError: If `model` has other weights.
        DeviceError: If `device` is unavailable.
    """
    context = LearningContext.from_correction(correction, model, images, device, seed)
    runner, samples, source = context.runner, context.samples, context.loader.source
    if masks:
        source_indices = [sample.source_index for sample in samples.metadata]
        by_name = read_masks(Path(masks), source, source_indices, correction.preprocessing)
    else:
        by_name = parse_tags([sample.label for sample in samples.metadata], source.origin)
    annotations, layers = torch.stack([*by_name.values()], 1), []
    entries = [*enumerate_concept_ids(correction.concepts)]
    for concept_ids, concepts in track_progress(entries, "Naming concepts"):
        if masks:
            training, test = naming.split_annotated_positions(
                samples, concepts, annotations, seed, CONFIG
            )
        else:
            thresholds = torch.tensor([*map(correction.get_threshold, concept_ids)])
            training, test = naming.split_annotated_images(
                samples, concepts, annotations, thresholds
            )
        dissection = dissect_detectors(training, test)
        s3_score = (
            naming.compute_s3(runner, samples, concepts, dissection, training, CONFIG)
            if s3
            else None
        )
        layers.append(
            naming.build_layer_metrics(
                concepts.layer, concept_ids, [*by_name], dissection, s3_score
            )
        )
    names = {
        detector.id: ConceptName(text=detector.name, iou=detector.iou)
        for layer in layers
        for detector in layer.detectors
        if detector.iou >= CONFIG.min_naming_iou
    }
    return LabelResult(replace(correction, names=names), tuple(layers))
