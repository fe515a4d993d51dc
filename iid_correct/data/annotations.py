"""Annotations for naming concepts: masks from a directory, or tags from labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from iid_correct.data.decoding import DECODE_ERRORS, open_image, resize_and_crop
from iid_correct.data.preprocessing import Preprocessing
from iid_correct.data.sources import ImageSource, open_images
from iid_correct.errors import DataError
from iid_correct.utils.text import format_truncated_list, summarize_exception


def parse_tags(labels: Sequence[str], origin: str) -> dict[str, Tensor]:
    """Map each tag to a boolean (image_count,) tensor. Semicolons separate a label's tags."""
    tag_sets = [{tag.strip() for tag in label.split(";")} - {""} for label in labels]
    if not any(tag_sets):
        raise DataError(
            f"The images in {origin} have no tags. Put them in a directory per tag, list tags in "
            "a CSV's label column, or pass `masks`."
        )
    all_tags = sorted(set().union(*tag_sets))
    return {tag: torch.tensor([tag in tag_set for tag_set in tag_sets]) for tag in all_tags}


def read_masks(
    mask_directory: Path,
    source: ImageSource,
    source_indices: Sequence[int],
    preprocessing: Preprocessing,
) -> dict[str, Tensor]:
    """Map each `mask_directory/NAME/` to boolean masks (len(source_indices), height, width).

    A mask has its image's file stem. A missing mask is empty.
    """
    index_by_stem = {Path(name).stem: index for index, name in enumerate(source.names)}
    if len(index_by_stem) < len(source):
        raise DataError(
            f"Images in {source.origin} share a file name, so their masks are ambiguous. "
            "Rename them."
        )
    mask_source = open_images(mask_directory)
    name_by_path = dict(zip(map(Path, mask_source.names), mask_source.labels or (), strict=True))
    if unmatched := [
        path for path, name in name_by_path.items() if not name or path.stem not in index_by_stem
    ]:
        raise DataError(
            f"{format_truncated_list(unmatched, 3)} match no image in {source.origin}. Save each "
            f"mask as {mask_directory / 'NAME' / 'IMAGE.png'}."
        )
    sample_indices = {source_index: index for index, source_index in enumerate(source_indices)}
    shape = (len(sample_indices), *preprocessing.size)
    masks = {
        name: torch.zeros(shape, dtype=torch.bool) for name in sorted({*name_by_path.values()})
    }
    for path, name in name_by_path.items():
        if (sample_index := sample_indices.get(index_by_stem[path.stem])) is not None:
            masks[name][sample_index] = _read_mask(path, preprocessing)
    return masks


def _read_mask(path: Path, preprocessing: Preprocessing) -> Tensor:
    """Threshold the alpha channel, or else the brightest channel, at half its maximum."""
    try:
        image = open_image(path)
    except DECODE_ERRORS as error:
        raise DataError(
            f"Cannot read {path}: {summarize_exception(error)}. Repair or remove it."
        ) from error
    rgba = np.asarray(image.convert("RGBA"), np.float32)
    values = rgba[..., 3] if rgba[..., 3].min() < 255 else rgba[..., :3].max(2)
    mask = Image.fromarray(np.uint8(255) * (values > values.max() / 2))
    return torch.from_numpy(np.asarray(resize_and_crop(mask, preprocessing)) > 127)
