"""`find`: the images that contain a concept."""

import math
from itertools import product
from typing import NamedTuple

import torch
from PIL import Image
from torch import nn

from iid_correct.activations.collection import collect_from_pixels
from iid_correct.activations.runner import ModelRunner
from iid_correct.api.context import LearningContext
from iid_correct.api.model import create_runner
from iid_correct.concepts.example_detector import fit_example_detector
from iid_correct.concepts.scoring import (
    ScoringRequest,
    create_scoring_request,
    score_concepts,
    score_source,
)
from iid_correct.correction.correction import Correction
from iid_correct.data.decoding import DECODE_ERRORS, convert_to_pixels, convert_to_rgb
from iid_correct.data.loader import ImageLoader
from iid_correct.data.sources import ImagesInput, open_images
from iid_correct.distributed import run_on_main_rank
from iid_correct.errors import DataError
from iid_correct.models.device import DeviceInput
from iid_correct.models.isolation import isolate_torch_state

MIN_PATCH_COUNT, MAX_PATCH_COUNT = 3, 40
# At a layer where a patch spans fewer positions per side, its tiles merge into a texture.
MIN_PATCH_SPAN = 3


class ImageMatch(NamedTuple):
    """An image and its score. Above 0, it contains the concept."""

    path: str
    score: float


@isolate_torch_state
def find(
    correction: Correction,
    model: nn.Module,
    query: int | ImagesInput,
    images: ImagesInput,
    *,
    device: DeviceInput = None,
) -> list[ImageMatch]:
    """Score images for one concept.

    Args:
        correction: The result of `learn`.
        model: The model that it was learned on.
        query: A concept's id, or at least 3 patches that are cropped from similar images.
        images: The images to search.
        device: Where the model runs. By default CUDA, if it is available.

    Returns:
        Every readable image, highest score first.

    Raises:
        ParameterError: If the concept does not exist.
        DataError: If the images or patches are unreadable or too few.
        ModelError: If `model` has other weights.
        DeviceError: If `device` is unavailable.
    """
    loader = ImageLoader(open_images(images), correction.preprocessing)
    runner = create_runner(correction, model, device)
    if isinstance(query, int):
        request = ScoringRequest([correction.get_concept(query)], {})
        threshold = correction.get_threshold(query)
    else:
        request, threshold = run_on_main_rank(
            lambda: _fit_patch_detector(correction, runner, loader, _open_patches(query))
        )
    names, scores = score_source(runner, loader, request)
    matches = map(ImageMatch, names, (scores[:, 0] - threshold).tolist(), strict=True)
    return sorted(matches, key=lambda match: (-match.score, match.path))


def _open_patches(patches: ImagesInput) -> list[Image.Image]:
    source = open_images(patches)
    try:
        items = [source.read_image(index)[0] for index in range(min(len(source), MAX_PATCH_COUNT))]
    except DECODE_ERRORS as error:
        raise DataError(f"Cannot read a patch in {source.origin}: {error}. Remove it.") from error
    images = [convert_to_rgb(item) for item in items if isinstance(item, Image.Image)]
    if len(images) < MIN_PATCH_COUNT:
        raise DataError(
            f"{source.origin} has only {len(images)} patches. Pass {MIN_PATCH_COUNT} or more, "
            "cropped from images like those to search."
        )
    return images


def _fit_patch_detector(
    correction: Correction, runner: ModelRunner, loader: ImageLoader, patches: list[Image.Image]
) -> tuple[ScoringRequest, float]:
    """Return the request and threshold for a detector at the last layer that resolves a patch."""
    learned = [concepts for concepts in correction.concepts if concepts.is_learned]
    layers = [runner.layers[name] for name in (*correction.layers, *(c.layer for c in learned))]
    context = LearningContext.from_layers(runner, loader, layers, seed=0)
    samples = context.samples
    median_size = sorted(sample.size for sample in samples.metadata)[len(samples) // 2]
    tiled = [convert_to_pixels(_tile_patch(p, median_size), runner.preprocessing) for p in patches]
    examples = collect_from_pixels(runner, torch.stack(tiled), samples, None)
    fraction = min(patches[0].size) / min(median_size)
    resolving = [
        c for c in learned if fraction * min(runner.layers[c.layer].grid) >= MIN_PATCH_SPAN
    ]
    detector, _ = fit_example_detector(
        examples, samples, resolving[-1:] or learned[:1], 0, context.create_rng()
    )
    [scores] = score_concepts(samples, [detector.concept])
    return create_scoring_request(samples, [scores]), scores.threshold


def _tile_patch(patch: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Repeat a patch over an image of `size`, so that preprocessing keeps its usual scale."""
    image = Image.new("RGB", size)
    counts = (math.ceil(size[0] / patch.width), math.ceil(size[1] / patch.height))
    for column, row in product(*map(range, counts)):
        image.paste(patch, (column * patch.width, row * patch.height))
    return image
