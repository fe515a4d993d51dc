"""The type that every learner returns, and concept ids."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

# An image's score is the mean logit of its highest positions, or of all of them.
Pooling = Literal["peak", "mean"]


@dataclass(frozen=True)
class Concepts:
    """Detectors `y = sigmoid(x W - b)` at one layer, each with its unit signal vector."""

    layer: str
    filters: Tensor  # W, (channel_count, concept_count)
    biases: Tensor  # b, (concept_count,)
    signals: Tensor  # S, (concept_count, channel_count)
    pooling: Pooling = "peak"

    def __len__(self) -> int:
        return len(self.biases)

    @property
    def is_learned(self) -> bool:
        """Whether a learner made these. It returns at least 2; a detector of examples is single."""
        return len(self) > 1

    def compute_logits(self, activations: Tensor) -> Tensor:
        """Map (..., channel_count) to (..., concept_count). A detector is positive above 0."""
        return activations @ self.filters.to(activations) - self.biases.to(activations)

    def select_concepts(self, indices: Sequence[int]) -> Concepts:
        """Return some of the concepts."""
        indices = list(indices)
        return Concepts(
            self.layer,
            self.filters[:, indices],
            self.biases[indices],
            self.signals[indices],
            self.pooling,
        )


def enumerate_concept_ids(concepts: Iterable[Concepts]) -> Iterator[tuple[range, Concepts]]:
    """Yield each entry with its concept ids, which count through the entries in order."""
    first_id = 0
    for layer_concepts in concepts:
        yield range(first_id, first_id + len(layer_concepts)), layer_concepts
        first_id += len(layer_concepts)
