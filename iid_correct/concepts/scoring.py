"""Image-level scores of concepts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.layer import Layer
from iid_correct.activations.runner import ModelRunner
from iid_correct.concepts.concepts import Concepts, enumerate_concept_ids
from iid_correct.concepts.config import DEFAULT_CONCEPT_CONFIG, ConceptConfig
from iid_correct.concepts.thresholds import find_bimodal_thresholds
from iid_correct.data.loader import ImageLoader, LoadedImage, stack_pixels

# An image's score is the mean logit of one in this many positions. Saved thresholds depend on it.
POSITIONS_PER_PEAK = 50


@dataclass(frozen=True)
class ConceptScores:
    """One concept's scores on a cached sample.

    Attributes:
        concept_id: The concept's id.
        concept: Its detector and signal vector.
        layer: Its layer.
        scores: (sample_count,).
        threshold: The score above which an image is positive.
        separation: The bimodality of the scores; see `find_bimodal_thresholds`.
        matches_template: Whether the positives are known to share pixels at a fixed location.
        config: The settings of the methods.
    """

    concept_id: int
    concept: Concepts
    layer: Layer
    scores: Tensor
    threshold: float
    separation: float
    matches_template: bool = False
    config: ConceptConfig = DEFAULT_CONCEPT_CONFIG

    @property
    def positive_mask(self) -> Tensor:
        """Whether each sample is above the threshold."""
        return self.scores > self.threshold

    def with_positive_rate(self, fraction: float) -> ConceptScores:
        """Return a copy whose threshold makes `fraction` of the samples positive."""
        return replace(self, threshold=float(self.scores.quantile(1 - fraction)))

    def get_top_indices(self, max_count: int) -> Tensor:
        """Return the highest-scoring samples."""
        return self.scores.argsort(descending=True, stable=True)[:max_count]

    def get_top_positive_indices(self, max_count: int) -> Tensor:
        """Return at least 2 of the positives, without those that are near the threshold."""
        confident_count = int(self.config.confident_fraction * self.positive_mask.sum())
        return self.get_top_indices(min(max_count, max(2, confident_count)))

    def compute_heatmaps(self, samples: CachedSamples, sample_indices: Tensor) -> Tensor:
        """Return the detector's logits on any samples, as (image_count, *layer.grid)."""
        batches = samples.iter_activations(self.layer, sample_indices)
        logits = torch.cat([self.concept.compute_logits(batch)[..., 0] for batch in batches])
        return self.layer.reshape_to_grid(logits.cpu())

    def overlaps_with(self, other: ConceptScores) -> bool:
        """Return whether both concepts score highest on the same images."""
        positive_count = max(int(self.positive_mask.sum()), 1)
        top_count = min(positive_count, self.config.overlap_image_count)
        overlap = self.positive_mask[other.get_top_indices(top_count)].float().mean()
        shared = torch.isin(self.get_top_indices(top_count), other.get_top_indices(positive_count))
        is_mutual = self.matches_template or shared.sum() >= top_count / 2
        return bool(overlap >= self.config.min_overlap_fraction and is_mutual)


def get_peak_count(layer: Layer) -> int:
    """Return the number of highest positions that an image's score averages."""
    return max(1, layer.position_count // POSITIONS_PER_PEAK)


def score_activations(layer: Layer, concepts: Concepts, activations: Tensor) -> Tensor:
    """Map a batch of activations to (image_count, concept_count) on the CPU."""
    if concepts.pooling == "mean":
        return concepts.compute_logits(activations.mean(1)).cpu()
    logits = layer.select_spatial_positions(concepts.compute_logits(activations))
    return logits.topk(get_peak_count(layer), dim=1, sorted=False).values.mean(1).cpu()


def score_samples(samples: CachedSamples, concepts: Concepts) -> Tensor:
    """Return (sample_count, concept_count)."""
    layer = samples.cache.layers[concepts.layer]
    batches = samples.iter_activations(layer)
    return torch.cat([score_activations(layer, concepts, batch) for batch in batches])


def score_concepts(
    samples: CachedSamples,
    concepts: Iterable[Concepts],
    config: ConceptConfig = DEFAULT_CONCEPT_CONFIG,
) -> list[ConceptScores]:
    """Score and threshold every concept. The list's index is the concept id."""
    results = []
    for concept_ids, layer_concepts in enumerate_concept_ids(concepts):
        scores = score_samples(samples, layer_concepts)
        separations, thresholds = find_bimodal_thresholds(scores, config)
        results += [
            ConceptScores(
                concept_id,
                layer_concepts.select_concepts([index]),
                samples.cache.layers[layer_concepts.layer],
                scores[:, index],
                float(thresholds[index]),
                float(separations[index]),
                config=config,
            )
            for index, concept_id in enumerate(concept_ids)
        ]
    return results


@dataclass(frozen=True)
class ScoringRequest:
    """Concepts to score on a whole source, with their scores on its cached images."""

    concepts: Sequence[Concepts]
    cached_scores: dict[int, list[float]]  # by source index


def create_scoring_request(
    samples: CachedSamples, concept_scores: Sequence[ConceptScores]
) -> ScoringRequest:
    """Return a small, picklable request for `score_source`."""
    source_indices = [metadata.source_index for metadata in samples.metadata]
    rows = torch.stack([scores.scores for scores in concept_scores], 1).tolist()
    concepts = [scores.concept for scores in concept_scores]
    return ScoringRequest(concepts, dict(zip(source_indices, rows, strict=True)))


@torch.no_grad()
def score_source(
    runner: ModelRunner, loader: ImageLoader, request: ScoringRequest
) -> tuple[list[str], Tensor]:
    """Return the readable images' names and scores. Every rank must call it, and scores a shard."""
    layers = [runner.layers[concepts.layer] for concepts in request.concepts]

    def score_batch(batch: list[LoadedImage]) -> list[list[float]]:
        pixels = stack_pixels(image.pixels for image in batch)
        result = runner.run_forward(pixels, captured_layers=layers, stop_early=True)
        columns = [
            score_activations(layer, concepts, result.activations[layer.name])
            for layer, concepts in zip(layers, request.concepts, strict=True)
        ]
        return torch.cat(columns, 1).tolist()

    uncached_indices = sorted(set(range(len(loader.source))) - request.cached_scores.keys())
    scores = request.cached_scores | loader.map_batches(
        score_batch, uncached_indices, runner.batch_size, "Scoring images"
    )
    return [loader.source.names[index] for index in scores], torch.tensor([*scores.values()])
