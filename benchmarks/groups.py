"""Worst-group accuracy on backgrounds and sources, beside DFR, AFR, P-ClArC and LEACE.

    python -m benchmarks.groups --data DATA [--only CASE ...]

A case has `train`, `validation` and `test` manifests, whose `group` is `class/attribute`. The
model's head is fitted on `train`. Groups train the peers and score; the product never gets them.
"""

import csv
import json
import random
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import nn

import iid_correct
from benchmarks import peers
from benchmarks.cases import RESNET18, create_case_parser, fit_logistic
from benchmarks.tables import format_markdown_table
from iid_correct.activations.runner import ModelRunner
from iid_correct.api.model import copy_uncorrected_model
from iid_correct.data.loader import ImageLoader, stack_pixels
from iid_correct.data.sources import open_images
from iid_correct.models.metadata import resolve_preprocessing
from iid_correct.utils.filesystem import write_files

SIZE = 224
# Dataset, model, and the evidence of each row.
CASES = {
    "dogs": ("dogs", RESNET18, ("none", "labels", "harmless")),
    "leaves": ("leaves", RESNET18, ("none", "labels")),
    "dogs-deit": ("dogs", "timm:deit_tiny_patch16_224.fb_in1k", ("none", "labels")),
    "dogs-resnet50": ("dogs", "timm:resnet50.a1_in1k", ("none", "labels")),
    "pieces": ("pieces", RESNET18, ("none", "labels")),
}
PENALTIES = (0.1, 1, 10, 100)
AFR_GAMMAS = (2, 6, 12)
HARMLESS_SEED_COUNT = 3


class Split(NamedTuple):
    features: torch.Tensor
    labels: torch.Tensor
    attributes: torch.Tensor

    @property
    def groups(self):
        return 2 * self.labels + self.attributes


class UnlabeledImages:
    """A manifest's images, as a dataset without labels."""

    def __init__(self, manifest):
        self.paths = open_images(manifest).names

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return Image.open(self.paths[index])


class GroupCase:
    """Task NAME is the method `run_NAME`. Results and features are cached in `root`."""

    def __init__(self, directory, model_reference, root):
        self.directory, self.model_reference, self.root = directory, model_reference, root
        self.classes = sorted(path.name for path in (directory / "test").iterdir())

    def get_result(self, task):
        if not (path := self.root / f"{task}.json").exists():
            write_files({path: json.dumps(getattr(self, f"run_{task}")()).encode()})
        return json.loads(path.read_text())

    def run_none(self):
        """Suppress the background suspect, if it is among the top three."""
        model, images = self.build_model("train"), UnlabeledImages(self.directory / "train.csv")
        correction = iid_correct.learn(model, images, size=SIZE, classes=self.classes)
        kinds = [suspect.kind for suspect in correction.suspects[:3]]
        try:
            if "background" in kinds:
                correction = iid_correct.suppress(correction, model, images, ["background"])
        except iid_correct.RejectionError as error:
            print(error)
        return {"no labels": self._score_correction(correction, model, "none")}

    def run_labels(self):
        model, images = self.build_model("train"), self.directory / "validation"
        correction = iid_correct.learn(model, images, size=SIZE, classes=self.classes)
        return {"class labels": self._score_correction(correction, model, "labels")}

    def run_harmless(self):
        model, images = self.build_model("validation"), self.directory / "validation"
        corrections = [
            iid_correct.learn(model, images, size=SIZE, classes=self.classes, seed=seed)
            for seed in range(HARMLESS_SEED_COUNT)
        ]
        count = sum(not any(s.recommended for s in c.suspects) for c in corrections)
        return {"nothing recommended for a balanced head": f"{count} of {HARMLESS_SEED_COUNT}"}

    def run_peers(self):
        """A peer with settings gets its best on the test images, and the range of the others."""
        head, (features, labels, attributes) = self._fit_head("train"), self.splits["validation"]
        test_features, groups = self.splits["test"].features, self.splits["validation"].groups
        confidences = head(features).softmax(1).gather(1, labels[:, None])[:, 0]

        def retrain_head(weights, penalty, reference_weights=None):
            new_head = nn.Linear(head.in_features, head.out_features)
            fit_logistic(
                new_head, features, labels, penalty, reference_weights, weights / weights.mean()
            )
            return new_head(test_features)

        def compute_afr_weights(gamma):
            weights = (-gamma * confidences).exp()
            return weights / labels.bincount(weights)[labels]

        def apply_intervention(create_intervention):
            return [
                head(create_intervention(features, attributes.bool())(test_features[:, None])[:, 0])
            ]

        trials = {
            "original": [head(test_features)],
            "DFR": [retrain_head(1 / groups.bincount()[groups], p) for p in PENALTIES],
            "AFR": [
                retrain_head(compute_afr_weights(g), p, head.weight)
                for g in AFR_GAMMAS
                for p in PENALTIES
            ],
            "P-ClArC": apply_intervention(peers.create_pclarc_intervention),
            "LEACE": apply_intervention(peers.create_leace_intervention),
        }
        scores = {
            name: sorted({self._score_predictions(logits.argmax(1)) for logits in runs})
            for name, runs in trials.items()
        }
        return {
            name: f"{values[-1]:.0%}" + (f" (from {values[0]:.0%})" if values[1:] else "")
            for name, values in scores.items()
        }

    def build_model(self, split):
        model = iid_correct.load_model(self.model_reference)
        model.reset_classifier(len(self.classes))
        model.get_classifier().load_state_dict(self._fit_head(split).state_dict())
        return model

    @cached_property
    def splits(self):
        if not (path := self.root / "features.pt").exists():
            model = iid_correct.load_model(self.model_reference)
            model.reset_classifier(0)
            self.root.mkdir(parents=True, exist_ok=True)
            torch.save(
                {name: self._read_split(model, name) for name in ("train", "validation", "test")},
                path,
            )
        return {name: Split(*tensors) for name, tensors in torch.load(path).items()}

    def _read_split(self, model, name):
        source = open_images(self.directory / f"{name}.csv")
        preprocessing = resolve_preprocessing(model, size=SIZE)
        runner = ModelRunner(copy_uncorrected_model(model), preprocessing, torch.device("cpu"))
        batches = ImageLoader(source, preprocessing).iter_batches(
            range(len(source)), runner.batch_size
        )
        outputs = [
            runner.predict_pixels(stack_pixels(i.pixels for i in batch)) for batch in batches
        ]
        attributes = [group.partition("/")[2] for group in source.groups]
        labels = torch.tensor([*map(self.classes.index, source.labels)])
        return (
            torch.cat(outputs),
            labels,
            torch.tensor([int(a == max(attributes)) for a in attributes]),
        )

    def _fit_head(self, split):
        features, labels, _ = self.splits[split]
        fit_logistic(head := nn.Linear(features.shape[1], len(self.classes)), features, labels)
        return head

    def _score_predictions(self, predictions):
        test = self.splits["test"]
        is_correct = (predictions == test.labels).float()
        return float((test.groups.bincount(is_correct) / test.groups.bincount()).min())

    def _score_correction(self, correction, model, name):
        correction.save(self.root / f"{name}.safetensors")
        if not correction.operators:
            return "nothing suppressed"
        result = iid_correct.compare(correction, model, self.directory / "test.csv")
        return f"{result.corrected.worst_group_accuracy:.0%}"


def write_pieces(data_directory, directory):
    """Chess pieces of two classes on two kinds of flowers. Test pieces and photos are unseen."""
    rng, settings = random.Random(0), ("dandelion", "tulips")
    classes = {"minor": ("bishop", "pawn"), "royal": ("king", "queen")}
    for split, image_count, agreement in (
        ("train", 600, 0.95),
        ("validation", 400, 0.5),
        ("test", 600, 0.5),
    ):
        rows = [("path", "label", "group")]
        for index in range(image_count):
            label = [*classes][index % 2]
            setting = settings[(index + (rng.random() >= agreement)) % 2]
            photos = data_directory / "flowers" / ("test" if split == "test" else "learn") / setting
            image = Image.open(rng.choice(sorted(photos.iterdir()))).convert("RGB")
            files = sorted((data_directory / "chess" / rng.choice(classes[label])).iterdir())
            file = rng.choice(files[-4:] if split == "test" else files[:-4])
            side = rng.randint(90, 140)
            piece = (
                Image.open(file).convert("RGBA").resize((side, side)).rotate(rng.uniform(-25, 25))
            )
            image.paste(piece, [(SIZE - side) // 2 + rng.randint(-25, 25) for _ in "xy"], piece)
            path = Path(split, label, f"{index:04}.jpg")
            (directory / path.parent).mkdir(parents=True, exist_ok=True)
            image.save(directory / path, quality=92)
            rows.append((path, label, f"{label}/{setting}"))
        with (directory / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)


@torch.no_grad()
def main():
    parser = create_case_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    options, rows = parser.parse_args(), [["case", "method", "worst group"]]
    for name in options.only:
        dataset, model_reference, tasks = CASES[name]
        directory = (options.work if dataset == "pieces" else options.data) / dataset
        if dataset == "pieces" and not (directory / "test.csv").exists():
            write_pieces(options.data, directory)
        case = GroupCase(directory, model_reference, options.work / f"groups-{name}")
        for task in ("peers", *tasks):
            rows += [[name, *item] for item in case.get_result(task).items()]
    print(format_markdown_table(rows))


if __name__ == "__main__":
    main()
