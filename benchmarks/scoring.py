"""Recovered accuracy and clean loss, with intervals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from iid_correct.activations.collection import collect_activations
from iid_correct.activations.config import CacheConfig
from iid_correct.activations.layer_selection import find_block_layers, select_layers_by_depth
from iid_correct.activations.runner import ModelRunner
from iid_correct.api.model import copy_uncorrected_model
from iid_correct.concepts.config import ConceptConfig
from iid_correct.correction.operator import merge_operators_by_layer
from iid_correct.data.loader import ImageLoader
from iid_correct.data.sources import open_images
from iid_correct.models.device import select_device
from iid_correct.models.metadata import resolve_classes, resolve_preprocessing


class Scorer:
    """A prepared case's model, and its test images without and with the artifact."""

    def __init__(self, prepared):
        self.prepared = prepared
        model = copy_uncorrected_model(prepared.load_model())
        preprocessing = resolve_preprocessing(model, size=prepared.size)
        self.runner = ModelRunner(model, preprocessing, select_device(None, model))
        self.classes = resolve_classes(model, self.runner.class_count, prepared.classes)
        depths = ConceptConfig().layer_depths
        self.layers = select_layers_by_depth(find_block_layers(self.runner), depths)

    def collect_samples(self, directory, layers=()):
        loader = ImageLoader(open_images(directory), self.runner.preprocessing)
        config = CacheConfig(min_image_count=1, max_image_count=len(loader.source), max_bytes=8e9)
        return collect_activations(self.runner, loader, layers, config)

    def get_labels(self, samples):
        labels = [sample.label for sample in samples.metadata]
        return torch.tensor(self.classes.match_labels(labels, "the benchmark's images"))

    def get_marked_mask(self, samples):
        return torch.tensor([self.prepared.is_marked(sample.name) for sample in samples.metadata])

    @cached_property
    def test_sets(self):
        directories = map(self.prepared.get_test_directory, (False, True))
        return [self.collect_samples(directory, self.layers) for directory in directories]

    def predict_cached(self, samples, interventions):
        return self.runner.predict_cached(samples, samples.all_indices, interventions)

    def compute_outcomes(self, predict):
        """Return a 0 or 1 per test image: clean and marked, for the original and for `predict`."""
        logits = [samples.logits for samples in self.test_sets] + [*map(predict, self.test_sets)]
        labels = self.get_labels(self.test_sets[0])
        return ["".join(map(str, (rows.argmax(1) == labels).int().tolist())) for rows in logits]

    def score_operators(self, operators):
        """Run from the pixels and in float32, as the correction is served."""
        interventions = merge_operators_by_layer(op.to(self.runner.device) for op in operators)
        return self.compute_outcomes(
            lambda samples: self.runner.predict_pixels(samples.pixels, interventions)
        )


@dataclass(frozen=True)
class RecoveryMetrics:
    clean: float  # the original's accuracy
    marked: float
    recovered: float
    recovered_interval: tuple
    clean_loss: float  # in points
    clean_loss_interval: tuple


def compute_recovery_metrics(runs):
    """Average the outcomes of several seeds. The 95% intervals resample the test images."""
    accuracies = np.array([[list(map(int, row)) for row in run] for run in runs]).mean(0)
    image_count = accuracies.shape[1]
    indices = np.random.default_rng(0).integers(image_count, size=(2000, image_count))

    def compute_metrics(clean, marked, corrected_clean, corrected_marked):
        accuracy_drop = np.where(clean > marked, clean - marked, np.nan)
        return (corrected_marked - marked) / accuracy_drop, 100 * (clean - corrected_clean)

    recovered, clean_loss = compute_metrics(*accuracies.mean(1))
    resampled = compute_metrics(*accuracies[:, indices].mean(2))
    intervals = [tuple(np.nanquantile(values, [0.025, 0.975])) for values in resampled]
    return RecoveryMetrics(
        *accuracies.mean(1)[:2], float(recovered), intervals[0], float(clean_loss), intervals[1]
    )
