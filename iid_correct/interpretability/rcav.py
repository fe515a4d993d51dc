"""RCAV (sections 2.5 and A.8): the change in predictions when a direction is added everywhere."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.layer import Layer
from iid_correct.activations.runner import ModelRunner
from iid_correct.concepts.concepts import Concepts
from iid_correct.concepts.vectors import estimate_pattern_vectors
from iid_correct.data.classes import Classes
from iid_correct.interpretability.class_samples import ClassSamples
from iid_correct.interpretability.config import InterpretabilityConfig
from iid_correct.interpretability.significance import (
    Influence,
    Response,
    build_responses,
    compute_null_count,
    compute_p_values,
)
from iid_correct.models.outputs import compute_log_odds
from iid_correct.numerics.statistics import SIGNIFICANCE_LEVEL, create_rng
from iid_correct.progress import track_progress


class Sensitivity(NamedTuple):
    """Both tensors are (direction_count, class_count)."""

    scores: Tensor  # S of A.8, in [-1, 1]
    effects: Tensor  # the mean change in the class's log-odds


@dataclass(frozen=True)
class RcavTest:
    """RCAV on fixed images and classes."""

    runner: ModelRunner
    samples: CachedSamples
    class_samples: ClassSamples
    config: InterpretabilityConfig

    def test_concepts(
        self, concepts: Mapping[int, Concepts], classes: Classes, seed: int
    ) -> Influence:
        """Test the signal vector of each concept, given by id, against null directions."""
        responses: list[Response] = []
        paper_results = []
        layers = {self.runner.layers[concept.layer] for concept in concepts.values()}
        for layer in sorted(layers, key=lambda layer: layer.call_index):
            concept_ids = [key for key, concept in concepts.items() if concept.layer == layer.name]
            null_count = compute_null_count(len(concepts), self.config)
            null_directions = self.sample_null_directions(layer, null_count, create_rng(seed))
            null = self.measure_sensitivity(layer, null_directions)
            signals = torch.cat([concepts[concept_id].signals for concept_id in concept_ids])
            observed = self.measure_sensitivity(layer, signals)
            test_count = len(concepts) * len(self.class_samples.unique_classes)
            paper_results.append(
                compute_paper_significance(observed.scores, null.scores, test_count)
            )
            for concept_id, scores, effects in zip(concept_ids, *observed, strict=True):
                statistics = scores, effects, compute_p_values(effects, null.effects, len(concepts))
                responses += build_responses(
                    concept_id, layer.name, self.class_samples, classes, statistics
                )
        is_significant = torch.cat(paper_results)
        return Influence(
            responses=tuple(responses),
            sdc=int(is_significant.any(1).sum()),
            scdp=int(is_significant.sum()),
        )

    @torch.no_grad()
    def measure_sensitivity(self, layer: Layer, directions: Tensor) -> Sensitivity:
        """Measure unit vectors (direction_count, channel_count)."""
        # RCAV's alpha: the RMS distance of an image's mean activation from the overall mean.
        step_size = self.samples.compute_pooled_activations(layer).var(0).sum().sqrt()
        steps = (step_size * directions).to(self.runner.device)
        element_count = layer.position_count * layer.channel_count
        batch_size = max(
            self.runner.batch_size, self.config.rcav_batch_element_count // element_count
        )

        def compute_shifted_log_odds(step: Tensor) -> Tensor:
            interventions = {layer.name: partial(torch.add, other=step)}
            logits = [
                self.runner.run_cached(self.samples, indices, interventions).logits.cpu()
                for indices in self.class_samples.sample_indices.split(batch_size)
            ]
            return compute_log_odds(torch.cat(logits), self.class_samples.class_indices)

        log_odds = map(compute_shifted_log_odds, track_progress(steps, "Testing directions"))
        changes = torch.stack([*log_odds]) - compute_shifted_log_odds(torch.zeros_like(steps[0]))
        # The paper counts no change as an increase, which gives an inert direction a score of 1.
        return Sensitivity(*map(self.class_samples.average_by_class, (changes.sign(), changes)))

    def sample_null_directions(self, layer: Layer, null_count: int, rng: torch.Generator) -> Tensor:
        """Return Pattern-CAVs of random labels."""
        patches = self.samples.sample_positions(layer, self.config.null_patch_count, rng)
        labels = torch.rand(len(patches), null_count, generator=rng) < 0.5
        return estimate_pattern_vectors(patches, labels.to(patches.device)).cpu()


def compute_paper_significance(scores: Tensor, null_scores: Tensor, test_count: int) -> Tensor:
    """Apply the paper's test to (direction_count, class_count). Its p-value can be 0 by chance."""
    p_values = (null_scores[:, None].abs() >= scores.abs()).float().mean(0)
    return p_values < SIGNIFICANCE_LEVEL / test_count


def is_pattern_more_influential(signal_scores: Tensor, pattern_scores: Tensor) -> Tensor:
    """Return equation 9 for one name: per class, whether its Pattern-CAV exceeds every signal."""
    return compute_paper_significance(pattern_scores[None], signal_scores, len(signal_scores))[0]
