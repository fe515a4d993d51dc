"""Batches of pixels, decoded in worker threads ahead of the model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import batched, chain
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from iid_correct.data.compositing import composite_overlay
from iid_correct.data.decoding import (
    DECODE_ERRORS,
    convert_to_image,
    convert_to_pixels,
    convert_to_rgb,
)
from iid_correct.data.preprocessing import Preprocessing
from iid_correct.data.sources import ImageSource
from iid_correct.distributed import all_gather_objects, get_local_shard
from iid_correct.errors import DataError
from iid_correct.progress import log_notice, track_progress
from iid_correct.utils.text import format_truncated_list, summarize_exception


@dataclass(frozen=True)
class LoaderConfig:
    """Limits of image loading.

    Attributes:
        max_unreadable_fraction: Fraction of a source that may be skipped as unreadable.
        max_worker_count: Upper bound on the decoding threads.
        pixel_range_tolerance: How far a dataset's denormalized tensor may leave [0, 1].
    """

    max_unreadable_fraction: float = 0.05
    max_worker_count: int = 8
    pixel_range_tolerance: float = 0.02


class LoadedImage(NamedTuple):
    """One decoded image."""

    source_index: int
    label: str
    size: tuple[int, int]  # (width, height) before preprocessing
    pixels: Tensor
    overlaid_pixels: Tensor | None


def stack_pixels(images: Iterable[Tensor | None]) -> Tensor:
    """Stack the tensors that are not None into (image_count, channel_count, height, width)."""
    return torch.stack([pixels for pixels in images if pixels is not None])


@dataclass
class ImageLoader:
    """Reads a source. `skipped` maps each unreadable image's name to the reason."""

    source: ImageSource
    preprocessing: Preprocessing
    overlay: Image.Image | None = None
    config: LoaderConfig = field(default_factory=LoaderConfig)
    skipped: dict[str, str] = field(default_factory=dict)

    def iter_batches(
        self, source_indices: Sequence[int], batch_size: int
    ) -> Iterator[list[LoadedImage]]:
        """Yield the readable images of each `batch_size` indices.

        An unreadable image shortens its batch, so batches do not depend on the number of ranks.

        Raises:
            DataError: If more than `config.max_unreadable_fraction` of the source is unreadable.
        """
        # A user's dataset need not be thread-safe.
        max_worker_count = self.config.max_worker_count if self.source.labels else 1
        with ThreadPoolExecutor(min(max_worker_count, torch.get_num_threads())) as executor:
            results = executor.map(self._try_load, source_indices, buffersize=2 * batch_size)
            indexed_results = zip(source_indices, results, strict=True)
            for batch in batched(indexed_results, batch_size, strict=False):
                for source_index, result in batch:
                    if isinstance(result, str):
                        self._record_skipped(self.source.names[source_index], result)
                if images := [result for _, result in batch if not isinstance(result, str)]:
                    yield images

    def map_batches[T](
        self,
        function: Callable[[list[LoadedImage]], Iterable[T]],
        source_indices: Sequence[int],
        batch_size: int,
        description: str,
    ) -> dict[int, T]:
        """Return `function`'s result for each readable index. Ranks share the batches."""
        local_batches = get_local_shard([*batched(source_indices, batch_size, strict=False)])
        batches = self.iter_batches([*chain.from_iterable(local_batches)], batch_size)
        results: dict[int, T] = {}
        for batch in track_progress(batches, description, len(local_batches)):
            results |= zip((image.source_index for image in batch), function(batch), strict=True)
        for rank_results, rank_skipped in all_gather_objects((results, dict(self.skipped))):
            results |= rank_results
            for name, reason in rank_skipped.items():
                self._record_skipped(name, reason)
        return {index: results[index] for index in source_indices if index in results}

    def _try_load(self, source_index: int) -> LoadedImage | str:
        """Return the image, or the reason why it is unreadable."""
        try:
            image, label = self.source.read_image(source_index)
            if isinstance(image, Tensor):
                return self._load_tensor(source_index, label, image)
            image = convert_to_rgb(image)
            pixels = convert_to_pixels(image, self.preprocessing)
            overlaid_pixels = self._apply_overlay(image, self.preprocessing)
        except DECODE_ERRORS as error:
            return summarize_exception(error)
        return LoadedImage(source_index, label, image.size, pixels, overlaid_pixels)

    def _apply_overlay(self, image: Image.Image, preprocessing: Preprocessing) -> Tensor | None:
        if not self.overlay:
            return None
        overlaid_image = composite_overlay(image, self._resize_overlay(image.size))
        return convert_to_pixels(overlaid_image, preprocessing)

    @cached_property
    def _resize_overlay(self) -> Callable[[tuple[int, int]], Image.Image]:
        """Cached, because resizing is slower than decoding and a camera has few image sizes."""
        assert self.overlay
        return lru_cache(4)(self.overlay.resize)

    def _load_tensor(self, source_index: int, label: str, inputs: Tensor) -> LoadedImage:
        height, width = self.preprocessing.size
        expected_shape = (self.preprocessing.channels, height, width)
        if inputs.shape != expected_shape:
            raise DataError(
                f"Item {source_index} of the dataset has shape {tuple(inputs.shape)}, expected "
                f"{expected_shape}. Yield tensors of one size, or PIL images."
            )
        pixels = self.preprocessing.denormalize(inputs.detach().float().cpu())
        tolerance = self.config.pixel_range_tolerance
        if pixels.min() < -tolerance or pixels.max() > 1 + tolerance:
            raise DataError(
                f"Item {source_index} of the dataset was not normalized with mean "
                f"{self.preprocessing.mean} and std {self.preprocessing.std}. Pass the `mean` and "
                "`std` that the dataset uses."
            )
        uncropped = self.preprocessing.replace_fields(resize=None)
        overlaid_pixels = self._apply_overlay(convert_to_image(pixels), uncropped)
        return LoadedImage(source_index, label, (width, height), pixels, overlaid_pixels)

    def _record_skipped(self, name: str, reason: str) -> None:
        if name not in self.skipped:
            log_notice(f"Skipped {name}: {reason}.")
        self.skipped[name] = reason
        limit = self.config.max_unreadable_fraction
        if len(self.skipped) > limit * len(self.source):
            raise DataError(
                f"More than {limit:.0%} of the images in {self.source.origin} cannot be read "
                f"({format_truncated_list(self.skipped, 3)}). Repair or remove them."
            )
