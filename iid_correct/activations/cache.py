"""Storage for a sample of images and their activations. Nothing here refers to a model."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from iid_correct.activations.config import CacheConfig
from iid_correct.activations.layer import Layer


class ActivationCache:
    """Activations (sample_count, position_count, channel_count) of several layers.

    They are stored on `config.device` as `config.dtype`, and read as float32 on `compute_device`.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        capacity: int,
        config: CacheConfig,
        compute_device: torch.device,
    ):
        self.layers = {layer.name: layer for layer in layers}
        self.config, self.compute_device = config, compute_device
        self._tensors = {
            layer.name: torch.empty(
                (capacity, layer.position_count, layer.channel_count),
                dtype=config.dtype,
                device=config.device,
            )
            for layer in layers
        }

    @property
    def byte_count(self) -> int:
        """The size of the stored activations."""
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def write_batch(self, start_index: int, activations: Mapping[str, Tensor]) -> None:
        """Store consecutive samples."""
        for name, values in activations.items():
            self._tensors[name][start_index : start_index + len(values)] = values

    def read_batch(self, layer: Layer, sample_indices: Tensor) -> Tensor:
        """Return the samples' activations as float32."""
        return self.read_stored(layer, sample_indices).float()

    def read_stored(self, layer: Layer, sample_indices: Tensor | None = None) -> Tensor:
        """Return activations in the storage dtype, by default all. Do not modify the result."""
        tensor = self._tensors[layer.name]
        if sample_indices is not None:
            tensor = tensor.index_select(0, sample_indices.to(tensor.device))
        return tensor.to(self.compute_device)

    def read_positions(self, layer: Layer, sample_indices: Tensor, cell_indices: Tensor) -> Tensor:
        """Return one spatial position per pair of indices, as (index_count, channel_count)."""
        tensor = layer.select_spatial_positions(self._tensors[layer.name])
        return tensor[sample_indices, cell_indices].to(self.compute_device, torch.float32)

    def select_samples(self, sample_indices: Tensor | slice) -> ActivationCache:
        """Return a cache of some of the samples."""
        selection = copy(self)
        selection._tensors = {
            name: values[sample_indices] for name, values in self._tensors.items()
        }
        return selection


@dataclass(frozen=True)
class SampleMetadata:
    """Where one sample came from."""

    source_index: int
    name: str
    label: str
    size: tuple[int, int]  # (width, height) before preprocessing


@dataclass(frozen=True)
class CachedSamples:
    """Images in random order. A sample index refers to the same image in every attribute.

    Attributes:
        pixels: (sample_count, channel_count, height, width), float16, on the CPU.
        logits: (sample_count, class_count) of the original model, on the CPU.
        cache: The activations.
        metadata: One entry per sample. A generated image has that of the image it was made from.
        batch_size: Samples per batch when iterating.
    """

    pixels: Tensor
    logits: Tensor
    cache: ActivationCache
    metadata: Sequence[SampleMetadata]
    batch_size: int

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def all_indices(self) -> Tensor:
        """Every sample index."""
        return torch.arange(len(self))

    def split_batches(self, sample_indices: Tensor | None = None) -> Sequence[Tensor]:
        """Split the indices, by default all, into batches."""
        sample_indices = self.all_indices if sample_indices is None else sample_indices
        return sample_indices.split(self.batch_size) if len(sample_indices) else ()

    def iter_activations(self, layer: Layer, indices: Tensor | None = None) -> Iterator[Tensor]:
        """Yield a layer's activations in batches."""
        for batch_indices in self.split_batches(indices):
            yield self.cache.read_batch(layer, batch_indices)

    def compute_pooled_activations(self, layer: Layer) -> Tensor:
        """Return the mean over positions, as (sample_count, channel_count) on the CPU."""
        return torch.cat([batch.mean(1).cpu() for batch in self.iter_activations(layer)])

    def sample_positions(self, layer: Layer, max_count: int, rng: torch.Generator) -> Tensor:
        """Sample spatial positions without replacement, as (patch_count, channel_count)."""
        cell_count = layer.select_spatial_positions(torch.empty(1, layer.position_count)).shape[1]
        indices = torch.randperm(len(self) * cell_count, generator=rng)[:max_count]
        return self.cache.read_positions(layer, indices // cell_count, indices % cell_count)

    def select_samples(self, sample_indices: Tensor) -> CachedSamples:
        """Return some of the samples."""
        return CachedSamples(
            self.pixels[sample_indices],
            self.logits[sample_indices],
            self.cache.select_samples(sample_indices),
            self.get_metadata(sample_indices),
            self.batch_size,
        )

    def get_metadata(self, sample_indices: Tensor) -> list[SampleMetadata]:
        """Return the metadata of some of the samples."""
        return [self.metadata[index] for index in sample_indices.tolist()]
