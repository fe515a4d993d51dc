"""TCAV beside captum's: 10 concepts, 10 control sets, one class of ResNet-18.

    python -m benchmarks.tcav --data DATA

captum is given our Pattern-CAV in place of its slower default classifier, so the CAVs are the same.
"""

import argparse
import shutil
import tempfile
import warnings
from pathlib import Path

import torch
from captum.concept import TCAV, Classifier, Concept
from torch.utils.data import DataLoader

import iid_correct
from benchmarks.cases import RESNET18
from benchmarks.timing import describe_hardware, measure_seconds
from iid_correct.activations.collection import collect_activations
from iid_correct.activations.config import CacheConfig
from iid_correct.activations.runner import ModelRunner
from iid_correct.api.model import copy_uncorrected_model
from iid_correct.data.loader import ImageLoader, stack_pixels
from iid_correct.data.sources import open_images
from iid_correct.interpretability.class_samples import select_named_classes
from iid_correct.interpretability.config import InterpretabilityConfig
from iid_correct.interpretability.tcav import CAV_ESTIMATORS, compute_class_gradients
from iid_correct.models.metadata import resolve_preprocessing

LAYER, TARGET, IMAGES_PER_SET = "layer3", 985, 20  # the class is "daisy"


class PatternClassifier(Classifier):
    """Keeps each CAV that it makes, in the order of captum's experiments."""

    def __init__(self, layer):
        self.layer, self.cavs = layer, []

    def train_and_eval(self, dataloader, **_options):
        inputs, labels = map(torch.cat, zip(*dataloader, strict=True))
        features = inputs.view(len(inputs), self.layer.channel_count, -1).mean(2)
        self.ids = labels.unique().tolist()
        concept, control = (features[labels == concept_id] for concept_id in self.ids)
        self.cavs.append(CAV_ESTIMATORS["pattern"](concept, control))
        return {}

    def weights(self):
        direction = self.cavs[-1].repeat_interleave(self.layer.position_count)
        return torch.stack([direction, -direction])

    def classes(self):
        return self.ids


def copy_sets(files, directory):
    for index, file in enumerate(files[: 10 * IMAGES_PER_SET]):
        (directory / str(index // IMAGES_PER_SET)).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, directory / str(index // IMAGES_PER_SET) / f"{index}.jpg")
    return directory


def run_captum(model, preprocessing, layer, directory, inputs):
    def load_concept(concept_id, path):
        loader = ImageLoader(open_images(path), preprocessing)
        images = preprocessing.normalize(
            stack_pixels(image.pixels for [image] in loader.iter_batches(range(IMAGES_PER_SET), 1))
        )
        return Concept(concept_id, str(concept_id), DataLoader(images, 8))

    concepts = [load_concept(index, directory / "concepts" / str(index)) for index in range(10)]
    controls = [
        load_concept(10 + index, directory / "controls" / str(index)) for index in range(10)
    ]
    classifier = PatternClassifier(layer)
    tcav = TCAV(model, [LAYER], classifier=classifier, save_path=str(directory / "captum"))
    with warnings.catch_warnings(action="ignore"):
        scores = tcav.interpret(inputs, [[a, b] for a in concepts for b in controls], target=TARGET)
    scores = [scores[f"{a.id}-{b.id}"][LAYER]["sign_count"][0] for a in concepts for b in controls]
    return torch.stack(scores), torch.stack(classifier.cavs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data, model = parser.parse_args().data, iid_correct.load_model(RESNET18)
    preprocessing = resolve_preprocessing(model, size=224)
    runner = ModelRunner(copy_uncorrected_model(model), preprocessing, torch.device("cpu"))
    layer = runner.layers[LAYER]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        concepts = copy_sets(open_images(data / "flowers/learn").names[::2], directory / "concepts")
        controls = copy_sets(open_images(data / "photos/learn").names, directory / "controls")
        samples = collect_activations(
            runner,
            ImageLoader(open_images(controls), preprocessing),
            [layer],
            CacheConfig(1, IMAGES_PER_SET),
        )
        inputs, results = preprocessing.normalize(samples.pixels.float()), []
        captum_seconds = measure_seconds(
            lambda: results.extend(run_captum(model, preprocessing, layer, directory, inputs))
        )
        options = {"layer": LAYER, "targets": [str(TARGET)], "size": 224, "device": "cpu"}
        own_seconds = measure_seconds(
            lambda: iid_correct.tcav(model, controls, concepts, **options)
        )
    class_samples = select_named_classes([TARGET], IMAGES_PER_SET, InterpretabilityConfig())
    scores = class_samples.average_by_class(
        results[1] @ compute_class_gradients(runner, samples, class_samples, layer).T > 0
    )[:, 0]
    differences = (scores - results[0]).abs()
    print(
        f"{(differences < 1e-6).sum()} of 100 scores are equal; "
        f"the largest difference is {differences.max():.2f}."
    )
    print(
        f"captum takes {captum_seconds:.1f} s, "
        f"and iid-correct {own_seconds:.1f} s with its significance test."
    )
    print(describe_hardware())


if __name__ == "__main__":
    main()
