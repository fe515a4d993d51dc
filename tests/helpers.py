import copy
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import iid_correct
from iid_correct.activations.cache import ActivationCache, CachedSamples
from iid_correct.activations.collection import collect_from_pixels
from iid_correct.activations.config import CacheConfig
from iid_correct.activations.runner import ModelRunner
from iid_correct.correction.correction import Correction
from iid_correct.correction.operator import Operator
from iid_correct.data.classes import Classes
from iid_correct.data.preprocessing import Preprocessing
from iid_correct.demo.pieces import CLASS_NAMES
from iid_correct.models.fingerprint import compute_fingerprint

CHESS_OPTIONS = {"classes": CLASS_NAMES, "size": 85, "mean": (0.5,) * 3, "std": (0.5,) * 3}
PREPROCESSING_ARGUMENTS = ("--size", 85, "--mean", "0.5,0.5,0.5", "--std", "0.5,0.5,0.5")
SMALL_RUN_OPTIONS = {**CHESS_OPTIONS, "layers": ["blocks"], "concepts": 8}


def is_watermarked(path):
    kind, index = Path(path).stem.split("-")
    return kind == "rook" and int(index) % 2 == 1


def compute_recovery(result):
    accuracy_drop = result.original.accuracy - result.overlay.original.accuracy
    return (result.overlay.corrected.accuracy - result.overlay.original.accuracy) / accuracy_drop


def compute_clean_loss(result):
    return result.original.accuracy - result.corrected.accuracy


def make_preprocessing(size):
    return Preprocessing(size=(size, size), mean=(0.5,) * 3, std=(0.25,) * 3)


def create_test_runner(model, size):
    return ModelRunner(
        model.eval().requires_grad_(False), make_preprocessing(size), torch.device("cpu")
    )


def build_small_cnn(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(inplace=True)),
        *(nn.Conv2d(6, 10, 3, stride=2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(10, 3)),
    ).eval()


def make_random_correction(model, layers, size):
    """Operators whose gates are half open, for any model."""
    runner, rng = create_test_runner(copy.deepcopy(model), size), torch.Generator().manual_seed(1)
    operators = []
    for layer in (runner.layers[name] for name in layers):
        filters, shifts = torch.randn(2, 4, layer.channel_count, generator=rng)
        tensors = (filters.T / layer.channel_count**0.5, torch.zeros(4), shifts / 4)
        operators.append(Operator(layer.name, layer.layout, layer.is_nonnegative, *tensors))
    classes = Classes(count=runner.class_count)
    return Correction(
        make_preprocessing(size),
        classes,
        compute_fingerprint(model),
        (),
        (),
        (),
        (),
        tuple(operators),
    )


def make_random_images(count, size, seed=0):
    """Smooth random pictures with some texture, (images, 3, size, size)."""
    rng = torch.Generator().manual_seed(seed)
    coarse = torch.rand(count, 3, 5, 5, generator=rng)
    fine = torch.rand(count, 3, size, size, generator=rng)
    return nn.functional.interpolate(coarse, (size, size), mode="bilinear").lerp(fine, 0.06)


def write_noise_images(directory, count, size=24):
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        values = np.random.default_rng(index).integers(256, size=(size, size, 3), dtype=np.uint8)
        Image.fromarray(values).save(directory / f"{index}.png")
    return directory


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def get_outcomes(result):
    """All of a comparison that does not depend on where or how fast it ran."""
    return [
        (comparison.classes, comparison.fixed_images, comparison.broken_images)
        for comparison in result.get_passes().values()
    ]


def cache_pixels(runner, pixels, layer_names):
    layers = [runner.layers[name] for name in layer_names]
    cache = ActivationCache(layers, 0, CacheConfig(), runner.device)
    template = CachedSamples(pixels[:0], torch.empty(0), cache, [], runner.batch_size)
    return collect_from_pixels(runner, pixels, template, None)


def load_and_verify_pinned_format(version):
    """Return a format's pinned correction, after checking its pinned logits and monitor scores."""
    directory = Path(__file__).parent / "data"
    correction = iid_correct.load(directory / f"format-{version}.safetensors")
    tensors, model = load_file(directory / f"format-{version}-model.safetensors"), build_small_cnn()
    inputs, logits, scores = map(tensors.pop, ("inputs", "logits", "scores"))
    model.load_state_dict(tensors)
    assert not model(inputs).allclose(logits, atol=1e-4)
    with correction.attach(model) as handle, handle.watched() as watched:
        torch.testing.assert_close(model(inputs), logits, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(watched(), scores, atol=1e-4, rtol=0)
    return correction
