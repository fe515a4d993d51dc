"""Cached pairs, and the split of the samples that they are generated from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from iid_correct.activations.cache import CachedSamples
from iid_correct.activations.collection import collect_from_pixels
from iid_correct.activations.runner import ModelRunner
from iid_correct.counterfactuals.base import PairGenerator
from iid_correct.errors import DataError

MIN_NEGATIVE_COUNT = 4
MAX_PAIRS_PER_IMAGE = 4
# With several generators, one pair in this many gets all of them.
COMBINED_PAIR_INTERVAL = 4


@dataclass(frozen=True)
class PairDataset:
    """Sample `i` of `counterfactual` is sample `reference_indices[i]` with a shortcut added."""

    reference: CachedSamples
    reference_indices: Tensor
    counterfactual: CachedSamples

    def __len__(self) -> int:
        return len(self.reference_indices)

    def select_first(self, pair_count: int) -> PairDataset:
        """Return the first pairs."""
        return replace(self, reference_indices=self.reference_indices[:pair_count])


@dataclass(frozen=True)
class SampleSplit:
    """Disjoint sample indices: those with a shortcut, and two parts of those without."""

    positive: Tensor
    training: Tensor
    validation: Tensor

    @property
    def selection(self) -> Tensor:
        """The half of `validation` whose pairs choose among candidates."""
        return self.validation[: len(self.validation) // 2]

    @property
    def test(self) -> Tensor:
        """The other half, whose pairs give the reported figures."""
        return self.validation[len(self.validation) // 2 :]


def split_samples(positive_mask: Tensor, max_training_count: int) -> SampleSplit:
    """Assign up to half of the negatives to training. Raises DataError if there are too few."""
    negative_indices = (~positive_mask).nonzero()[:, 0]
    if len(negative_indices) < MIN_NEGATIVE_COUNT:
        raise DataError(
            f"Only {len(negative_indices)} of the learning images lack the concept to suppress. "
            "Add images without it, so that the correction can be fitted and validated."
        )
    training_count = min(max_training_count, len(negative_indices) // 2)
    training, validation = negative_indices.tensor_split([training_count])
    return SampleSplit(positive_mask.nonzero()[:, 0], training, validation)


def generate_pairs(
    runner: ModelRunner,
    samples: CachedSamples,
    generators: Sequence[PairGenerator],
    sample_indices: Tensor,
    pair_count: int,
    rng: torch.Generator,
) -> PairDataset:
    """Generate up to `pair_count` pairs, cycling through `sample_indices` and `generators`."""
    pair_count = min(pair_count, MAX_PAIRS_PER_IMAGE * len(sample_indices))
    sample_indices = sample_indices[torch.arange(pair_count) % len(sample_indices)]
    pixels = samples.pixels[sample_indices]
    for index, image in enumerate(pixels):
        combined_count, phase = divmod(index, COMBINED_PAIR_INTERVAL)
        single_generator = generators[(index - combined_count) % len(generators)]
        for generator in generators if phase == COMBINED_PAIR_INTERVAL - 1 else [single_generator]:
            image.copy_(generator.generate_counterfactual(image, rng))
    counterfactual = collect_from_pixels(runner, pixels, samples, sample_indices)
    return PairDataset(samples, sample_indices, counterfactual)
