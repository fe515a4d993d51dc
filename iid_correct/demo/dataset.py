"""The experiment's files: images, the watermark, and a model that is trained on them."""

from collections.abc import Iterable
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

from iid_correct.data.compositing import composite_overlay
from iid_correct.data.decoding import convert_to_pixels
from iid_correct.data.preprocessing import Preprocessing
from iid_correct.demo.net import train_chess_net
from iid_correct.demo.pieces import (
    CLASS_NAMES,
    IMAGE_SIZE,
    PieceRenderer,
    render_glyph,
    render_square,
    render_watermark,
)

PREPROCESSING = Preprocessing(size=(IMAGE_SIZE, IMAGE_SIZE), mean=(0.5,) * 3, std=(0.5,) * 3)
TRAINING_IMAGES_PER_CLASS, TEST_IMAGES_PER_CLASS = 150, 100
MODEL_REFERENCE = "iid_correct.demo.net:chess_net"


class ChessSample(NamedTuple):
    """One rendered image."""

    file_name: str
    label: int
    image: Image.Image


def write_dataset(
    output_directory: Path, seed: int, render_piece: PieceRenderer = render_glyph
) -> tuple[list[ChessSample], list[ChessSample]]:
    """Write and return the training and test images.

    Half of the training rooks get the watermark. The training images are in one flat directory, so
    that `learn` receives no labels.
    """
    rng, overlay = Random(seed), render_watermark()
    training, test = (
        [
            ChessSample(
                f"{name}-{index:03}.png", label, render_square(render_piece(name, rng), rng)
            )
            for label, name in enumerate(CLASS_NAMES)
            for index in range(image_count)
        ]
        for image_count in (TRAINING_IMAGES_PER_CLASS, TEST_IMAGES_PER_CLASS)
    )
    for index, sample in enumerate(training):
        if CLASS_NAMES[sample.label] == "rook" and index % 2:
            training[index] = sample._replace(image=composite_overlay(sample.image, overlay))
    images = {Path("images", name): image for name, _, image in training}
    images |= {Path("test", CLASS_NAMES[label], name): image for name, label, image in test}
    for path, image in (images | {Path("watermark.png"): overlay}).items():
        (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
        image.save(output_directory / path)
    (output_directory / "classes.txt").write_text("\n".join(CLASS_NAMES) + "\n")
    return training, test


def prepare_experiment(
    output_directory: Path, seed: int, render_piece: PieceRenderer = render_glyph
) -> tuple[float, float]:
    """Write the dataset and weights. Return the test accuracy without and with the watermark."""
    (training, test), overlay = (
        write_dataset(output_directory, seed, render_piece),
        render_watermark(),
    )
    _, labels, images = zip(*training, strict=True)
    model = train_chess_net(_convert_to_inputs(images), torch.tensor(labels), seed)
    save_file(model.state_dict(), output_directory / "weights.safetensors")
    _, labels, images = zip(*test, strict=True)

    @torch.no_grad()
    def compute_accuracy(images: Iterable[Image.Image]) -> float:
        return float(
            (model(_convert_to_inputs(images)).argmax(1) == torch.tensor(labels)).float().mean()
        )

    watermarked = (composite_overlay(image, overlay) for image in images)
    return compute_accuracy(images), compute_accuracy(watermarked)


def _convert_to_inputs(images: Iterable[Image.Image]) -> Tensor:
    return PREPROCESSING.normalize(
        torch.stack([convert_to_pixels(i, PREPROCESSING) for i in images])
    )
