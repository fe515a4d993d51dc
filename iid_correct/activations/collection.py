"""Filling an activation cache."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from iid_correct.activations.cache import ActivationCache, CachedSamples, SampleMetadata
from iid_correct.activations.config import DEFAULT_CACHE_CONFIG, CacheConfig
from iid_correct.activations.layer import Layer
from iid_correct.activations.runner import ModelRunner
from iid_correct.data.loader import ImageLoader, stack_pixels
from iid_correct.errors import ModelError
from iid_correct.numerics.statistics import create_rng
from iid_correct.progress import track_progress

PIXEL_DTYPE = torch.float16


def collect_activations(
    runner: ModelRunner,
    loader: ImageLoader,
    layers: Sequence[Layer],
    config: CacheConfig = DEFAULT_CACHE_CONFIG,
    seed: int = 0,
) -> CachedSamples:
    """Cache the activations of a random sample of images.

    Args:
        runner: Model to evaluate.
        loader: Source of preprocessed images.
        layers: Layers to cache. The nearest resumable layer at or before each is cached too.
        config: Bounds on the sample size, and the storage.
        seed: Seed of the sampling permutation.

    Raises:
        ModelError: If the model returns a non-finite logit.
    """
    resume_layers = filter(None, map(runner.find_resume_layer, layers))
    layers = sorted({*layers, *resume_layers}, key=lambda layer: layer.call_index)
    pixel_count = runner.preprocessing.channels * math.prod(runner.preprocessing.size)
    bytes_per_image = pixel_count * PIXEL_DTYPE.itemsize
    bytes_per_image += ActivationCache(layers, 1, config, runner.device).byte_count
    image_count = min(config.max_image_count, int(config.max_bytes // bytes_per_image))
    permutation = torch.randperm(len(loader.source), generator=create_rng(seed))
    source_indices = permutation[: max(config.min_image_count, image_count)].tolist()
    metadata: list[SampleMetadata] = []

    def iter_pixels() -> Iterable[Tensor]:
        for batch in loader.iter_batches(source_indices, runner.batch_size):
            for image in batch:
                name = loader.source.names[image.source_index]
                metadata.append(SampleMetadata(image.source_index, name, image.label, image.size))
            yield stack_pixels(image.pixels for image in batch)

    capacity = len(source_indices)
    tensors = _run_batches(runner, iter_pixels(), capacity, layers, config, "Reading images")
    return CachedSamples(*tensors, metadata, runner.batch_size)


def collect_from_pixels(
    runner: ModelRunner, pixels: Tensor, template: CachedSamples, origin_indices: Tensor | None
) -> CachedSamples:
    """Cache generated images at the layers of `template`.

    `origin_indices` are the samples of `template` that they were made from, if any.
    """
    layers, config = [*template.cache.layers.values()], template.cache.config
    batches = pixels.split(runner.batch_size)
    tensors = _run_batches(runner, batches, len(pixels), layers, config, "Generating pairs")
    metadata = [] if origin_indices is None else template.get_metadata(origin_indices)
    return CachedSamples(*tensors, metadata, runner.batch_size)


@torch.no_grad()
def _run_batches(
    runner: ModelRunner,
    batches: Iterable[Tensor],
    capacity: int,
    layers: Sequence[Layer],
    config: CacheConfig,
    description: str,
) -> tuple[Tensor, Tensor, ActivationCache]:
    preprocessing = runner.preprocessing
    pixels = torch.empty(capacity, preprocessing.channels, *preprocessing.size, dtype=PIXEL_DTYPE)
    logits = torch.empty(capacity, runner.class_count)
    cache, end_index = ActivationCache(layers, capacity, config, runner.device), 0
    for batch in track_progress(batches, description, math.ceil(capacity / runner.batch_size)):
        start_index, end_index = end_index, end_index + len(batch)
        pixels[start_index:end_index] = batch
        result = runner.run_forward(pixels[start_index:end_index], captured_layers=layers)
        if not result.logits.isfinite().all():
            raise ModelError(
                "The model returns NaN or infinity on these images. Check its weights, `mean` and "
                "`std`."
            )
        logits[start_index:end_index] = result.logits.cpu()
        cache.write_batch(start_index, result.activations)
    return pixels[:end_index], logits[:end_index], cache.select_samples(slice(end_index))
