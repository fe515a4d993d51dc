"""The standard cases: a model, images to learn on, and clean and marked images to score on.

Which images are marked is known here only. The product gets directories.
"""

import argparse
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy

from benchmarks import artifacts
from iid_correct.data.compositing import open_overlay
from iid_correct.data.decoding import convert_to_pixels, convert_to_rgb, open_image
from iid_correct.data.sources import open_images
from iid_correct.models.loading import load_model
from iid_correct.models.metadata import resolve_preprocessing
from iid_correct.utils.filesystem import write_atomically

RESNET18 = "timm:resnet18.a1_in1k"
EXAMPLE_COUNT = 20


@dataclass(frozen=True)
class Case:
    """A model and an artifact.

    Attributes:
        name: The prefix of its directories.
        images: Contains learn/ and test/, each with a directory per class.
        add_artifact: Maps an RGB image and a random generator to the marked image.
        model: The model's reference.
        overlay: The artifact as a file, if it has one.
        marked_fraction: Of the learning images: of `correlated_class`, or else of all.
        correlated_class: If set, the model gets a new head that is fitted on the marked set.
        has_mixed_sizes: Whether images are JPEGs of several shapes, under the model's own crop.
        second_case: Another artifact that the learning images contain.
    """

    name: str
    images: Path
    add_artifact: Callable
    model: str = RESNET18
    overlay: Path | None = None
    marked_fraction: float = 0.15
    correlated_class: str | None = None
    has_mixed_sizes: bool = False
    second_case: Case | None = None


def create_case_parser(description):
    """Where the real images are, and where the cases' directories and results are kept."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path("runs"))
    return parser


def build_standard_cases(data_directory):
    """The cases by name, from a directory that holds photos/, flowers/ and overlays/."""
    photos, flowers = data_directory / "photos", data_directory / "flowers"
    text, label = (
        data_directory / "overlays/imagenet-w.png",
        data_directory / "overlays/sticker.png",
    )
    watermark_options = {
        "images": photos,
        "add_artifact": artifacts.create_fixed_artifact(open_overlay(text)),
        "overlay": text,
    }
    correlated_options = {"images": flowers, "marked_fraction": 0.9, "correlated_class": "roses"}
    mobilenet_options = {**correlated_options, "model": "timm:mobilenetv3_large_100.ra_in1k"}
    first = Case(
        "two-sticker",
        add_artifact=artifacts.create_fixed_artifact(open_overlay(label)),
        **correlated_options,
    )
    second = Case(
        "two-watermark",
        flowers,
        watermark_options["add_artifact"],
        marked_fraction=0.9,
        correlated_class="tulips",
    )
    cases = [
        replace(first, second_case=second),
        Case("watermark", **watermark_options),
        Case("watermark-resnet50", **watermark_options, model="timm:resnet50.a1_in1k"),
        Case("watermark-deit", **watermark_options, model="timm:deit_tiny_patch16_224.fb_in1k"),
        Case("watermark-mobilenet", **watermark_options, model=mobilenet_options["model"]),
        Case("watermark-rare", **watermark_options, marked_fraction=0.05),
        Case("watermark-jpeg", **watermark_options, has_mixed_sizes=True),
        Case(
            "changing-watermark",
            photos,
            artifacts.create_shuffled_text_artifact(open_overlay(text)),
        ),
        Case("changing-text", photos, artifacts.add_changing_text),
        Case("clean-photos", **watermark_options, marked_fraction=0.0),
        Case(
            "clean-flowers",
            add_artifact=first.add_artifact,
            **correlated_options | {"marked_fraction": 0.0},
        ),
        Case(
            "sticker",
            add_artifact=artifacts.create_fixed_artifact(open_overlay(label)),
            overlay=label,
            **correlated_options,
        ),
        Case(
            "sticker-labeled", add_artifact=first.add_artifact, overlay=label, **correlated_options
        ),
        Case(
            "moving-sticker",
            add_artifact=artifacts.create_moving_artifact(open_overlay(label)),
            **correlated_options,
        ),
        Case("color-cast", add_artifact=artifacts.add_color_cast, **correlated_options),
        *(
            Case(name, add_artifact=function, **correlated_options)
            for name, function in artifacts.DEGRADATIONS.items()
        ),
        Case(
            "dark-corners",
            add_artifact=artifacts.add_dark_corners,
            model="timm:deit_tiny_patch16_224.fb_in1k",
            **correlated_options,
        ),
        Case("date-stamp", add_artifact=artifacts.add_date_stamp, **mobilenet_options),
        Case("border", add_artifact=artifacts.add_border, **mobilenet_options),
    ]
    return {case.name: case for case in cases}


class PreparedCase:
    """A case's directories and weights, created on first use under `work_directory`."""

    def __init__(self, case, seed, work_directory):
        self.case, self.seed = case, seed
        self.root = work_directory / f"{case.name}-{seed}"
        self.size = None if case.has_mixed_sizes else 224
        class_directories = (case.images / "learn").iterdir() if case.correlated_class else ()
        self.classes = sorted(path.name for path in class_directories) or None

    def select_marked_names(self, fraction=None, is_correlated=True):
        """Return the relative names of the learning images that get the artifact."""
        names = [*self._list_files("learn")]
        if is_correlated and self.case.correlated_class:
            names = [name for name in names if name.parent.name == self.case.correlated_class]
        fraction = self.case.marked_fraction if fraction is None else fraction
        return set(random.Random(self.seed).sample(names, round(len(names) * fraction)))

    def get_learning_directory(self):
        """Return the learning images in one flat directory, so that they have no labels."""
        return self._write_images("learn", "learn", self.select_marked_names(), is_flat=True)

    def get_labeled_directory(self, fraction=None, is_correlated=True):
        marked_names = self.select_marked_names(fraction, is_correlated)
        return self._write_images(f"labeled-{fraction}-{is_correlated}", "learn", marked_names)

    def get_unmarked_directory(self):
        return self._write_images("unmarked", "learn", set(), is_flat=True)

    def get_example_directory(self):
        """Return some of the marked learning images, as a user would select them."""
        names = random.Random(self.seed).sample(sorted(self.select_marked_names()), EXAMPLE_COUNT)
        return self._write_images("examples", "learn", set(names), is_flat=True, only_marked=True)

    def get_mismatched_directory(self, class_name, is_flat):
        """Return marked images of a single class, which share their subject too."""
        names = [name for name in self._list_files("learn") if name.parent.name == class_name]
        selected = set(random.Random(self.seed).sample(names, EXAMPLE_COUNT))
        return self._write_images(
            f"mismatched-{is_flat}", "learn", selected, is_flat, only_marked=True
        )

    def get_test_directory(self, is_marked):
        names = set(self._list_files("test")) if is_marked else set()
        return self._write_images("test-marked" if is_marked else "test-clean", "test", names)

    def is_marked(self, path):
        return Path(path).stem in self._marked_stems

    def get_weights_path(self):
        path = self.root / "weights.safetensors"
        if self.case.correlated_class and not path.exists():
            model = load_model(self.case.model)
            refit_head(model, self.get_labeled_directory(), self.classes)
            with write_atomically(path) as staging_path:
                save_file(model.state_dict(), staging_path)
        return path if self.case.correlated_class else None

    def load_model(self):
        return load_model(self.case.model, self.get_weights_path())

    @cached_property
    def _marked_stems(self):
        return {*map(_flatten_name, self.select_marked_names())}

    def _list_files(self, split):
        directory = self.case.images / split
        return {Path(name).relative_to(directory): name for name in open_images(directory).names}

    def _write_images(self, directory_name, split, marked_names, is_flat=False, only_marked=False):
        directory = self.root / directory_name
        if directory.exists():
            return directory
        staging_directory = self.root / "partial"
        shutil.rmtree(staging_directory, ignore_errors=True)
        second_case, second_names = self.case.second_case, ()
        if second_case and split == "learn":
            second_names = PreparedCase(second_case, self.seed, self.root).select_marked_names()
        for name, file in self._list_files(split).items():
            if only_marked and name not in marked_names:
                continue
            rng = random.Random(f"{self.seed} {name}")
            image = convert_to_rgb(open_image(Path(file)))
            if self.case.has_mixed_sizes:
                shape = rng.choice([(320, 240), (400, 300), (300, 300), (360, 240), (300, 400)])
                image = image.resize(shape, Image.Resampling.BICUBIC)
            image = self.case.add_artifact(image, rng) if name in marked_names else image
            image = second_case.add_artifact(image, rng) if name in second_names else image
            path = staging_directory / (_flatten_name(name) if is_flat else name.with_suffix(""))
            path.parent.mkdir(parents=True, exist_ok=True)
            suffix = ".jpg" if self.case.has_mixed_sizes else ".png"
            image.save(f"{path}{suffix}", quality=85, compress_level=1)
        return staging_directory.rename(directory)


def _flatten_name(name):
    return "-".join(name.with_suffix("").parts)


def refit_head(model, directory, classes):
    """Give a timm model a logistic head (C = 1) that is fitted on its pooled features."""
    source, preprocessing = open_images(directory), resolve_preprocessing(model, size=224)
    features, targets = [], []
    with torch.no_grad():
        for indices in torch.arange(len(source)).split(8):
            images, labels = zip(*(source.read_image(index) for index in indices), strict=True)
            pixels = torch.stack(
                [convert_to_pixels(convert_to_rgb(image), preprocessing) for image in images]
            )
            feature_maps = model.forward_features(preprocessing.normalize(pixels))
            features.append(model.forward_head(feature_maps, pre_logits=True))
            targets += map(classes.index, labels)
    model.reset_classifier(len(classes))
    fit_logistic(model.get_classifier(), torch.cat(features), torch.tensor(targets))


def fit_logistic(head, features, targets, penalty=1.0, reference_weights=None, weights=1.0):
    """Minimize the summed cross-entropy plus `penalty` / 2 times the weights' squared change."""
    if reference_weights is None:
        reference_weights = torch.nn.init.zeros_(head.weight).detach().clone()
        torch.nn.init.zeros_(head.bias)
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=300, line_search_fn="strong_wolfe")

    @torch.enable_grad()
    def compute_loss():
        optimizer.zero_grad()
        value = (weights * cross_entropy(head(features), targets, reduction="none")).sum()
        value = value + penalty * (head.weight - reference_weights).square().sum() / 2
        value.backward()
        return value

    optimizer.step(compute_loss)
