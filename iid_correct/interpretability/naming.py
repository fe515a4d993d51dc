"""Network Dissection of one layer's concepts on a cached sample."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.runner import ModelRunner
from iid_correct.concepts.concepts import Concepts
from iid_correct.concepts.scoring import score_samples
from iid_correct.concepts.vectors import estimate_pattern_vectors
from iid_correct.interpretability.class_samples import select_frequent_classes
from iid_correct.interpretability.config import InterpretabilityConfig
from iid_correct.interpretability.dissection import AnnotatedSamples, DetectorMetrics, Dissection
from iid_correct.interpretability.rcav import RcavTest, is_pattern_more_influential
from iid_correct.numerics.statistics import create_rng
from iid_correct.utils.records import Record


class NamedDetector(DetectorMetrics):
    """A concept's id, the annotation that it matches best, and its metrics."""

    id: int
    name: str


class LayerMetrics(Record):
    """One layer's interpretability metrics, as `docs/naming.md` defines them."""

    layer: str
    s1: float
    s2: float
    s3: float | None
    variants: dict[str, DetectorMetrics]
    detectors: tuple[NamedDetector, ...]


def split_annotated_positions(
    samples: CachedSamples,
    concepts: Concepts,
    masks: Tensor,
    seed: int,
    config: InterpretabilityConfig,
) -> list[AnnotatedSamples]:
    """Sample positions from each half of the images. A mask must cover half of a position."""
    layer, halves = samples.cache.layers[concepts.layer], []
    for indices in samples.all_indices.tensor_split(2):
        coverage = [adaptive_avg_pool2d(masks[i].float(), layer.grid).flatten(1).T for i in indices]
        cell_count = len(coverage[0])
        order = torch.randperm(len(indices) * cell_count, generator=create_rng(seed))
        order = order[: config.naming_position_count]
        features = samples.cache.read_positions(
            layer, indices[order // cell_count], order % cell_count
        )
        features, annotations = features.cpu(), torch.cat(coverage)[order] >= 0.5
        halves.append(AnnotatedSamples(features, concepts.compute_logits(features), annotations))
    return halves


def split_annotated_images(
    samples: CachedSamples, concepts: Concepts, tags: Tensor, thresholds: Tensor
) -> list[AnnotatedSamples]:
    """Return the two halves of the images, with image scores relative to `thresholds`."""
    features = samples.compute_pooled_activations(samples.cache.layers[concepts.layer])
    tensors = (features, score_samples(samples, concepts) - thresholds, tags)
    return [*map(AnnotatedSamples, *(tensor.tensor_split(2) for tensor in tensors), strict=True)]


def compute_s3(
    runner: ModelRunner,
    samples: CachedSamples,
    concepts: Concepts,
    dissection: Dissection,
    training: AnnotatedSamples,
    config: InterpretabilityConfig,
) -> float | None:
    """Return equation 9: how often a name's Pattern-CAV is more influential than its signals."""
    predictions = samples.logits.argmax(1)
    if predictions.bincount().max() < config.min_images_per_class:
        return None
    name_indices = torch.tensor(dissection.name_indices)
    unique_names = name_indices.unique()
    patterns = estimate_pattern_vectors(training.features, training.annotations[:, unique_names])
    test = RcavTest(runner, samples, select_frequent_classes(predictions, config), config)
    directions = torch.cat([concepts.signals, patterns])
    scores = test.measure_sensitivity(runner.layers[concepts.layer], directions).scores
    signal_scores, pattern_scores = scores[: len(concepts)], scores[len(concepts) :]
    results = [
        is_pattern_more_influential(signal_scores[name_indices == name_index], name_scores)
        for name_index, name_scores in zip(unique_names, pattern_scores, strict=True)
    ]
    return float(torch.stack(results).float().mean())


def build_layer_metrics(
    layer_name: str,
    concept_ids: range,
    names: Sequence[str],
    dissection: Dissection,
    s3: float | None,
) -> LayerMetrics:
    """Return the record of a dissection whose name indices refer to `names`."""
    rows = zip(concept_ids, dissection.name_indices, dissection.detector_metrics, strict=True)
    return LayerMetrics(
        layer=layer_name,
        s1=dissection.compute_s1(),
        s2=dissection.compute_s2(),
        s3=s3,
        variants=dissection.variants,
        detectors=tuple(
            NamedDetector(id=concept_id, name=names[name_index], **metrics.model_dump())
            for concept_id, name_index, metrics in rows
        ),
    )
