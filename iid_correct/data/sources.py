"""Directories, CSV manifests and datasets behind one interface."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from iid_correct.data.csv_manifest import read_manifest
from iid_correct.data.decoding import open_image
from iid_correct.errors import DataError
from iid_correct.utils.filesystem import StrPath

ImagesInput = StrPath | Dataset[Any]

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg"}
    | {".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)


@dataclass(frozen=True)
class ImageSource:
    """An indexed collection of images.

    Attributes:
        origin: The path or description that messages use.
        names: Each image's path, or its index in a dataset.
        read_image: Maps an index to a PIL image or a normalized tensor, and its label or "".
        labels: Each file's label. None for a dataset, whose labels are known only on reading.
        groups: A manifest's `group` column.
    """

    origin: str
    names: list[str]
    read_image: Callable[[int], tuple[Image.Image | Tensor, str]]
    labels: list[str] | None = None
    groups: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.names)

    def get_relative_name(self, name: str) -> str:
        """Return a path relative to the origin, or its last two parts if it is outside."""
        if name.startswith(self.origin + os.sep):  # The common case, ten times faster.
            return name[len(self.origin) + 1 :].replace(os.sep, "/")
        path = PurePath(name)
        for root in (PurePath(self.origin), PurePath(self.origin).parent):
            if path.is_relative_to(root) and not path.relative_to(root).is_absolute():
                return path.relative_to(root).as_posix()
        return "/".join(path.parts[-2:])

    def compute_image_key(self, name: str) -> str:
        """Return a hash that identifies an image in a shared file without revealing its path."""
        encoded_name = self.get_relative_name(name).encode(errors="surrogateescape")
        return hashlib.blake2b(encoded_name, digest_size=6).hexdigest()


def open_images(images: ImagesInput) -> ImageSource:
    """Open a flat directory, a directory per class, a CSV manifest or a map-style dataset."""
    is_path = isinstance(images, str | os.PathLike)
    source = _open_path(Path(images)) if is_path else _open_dataset(images)  # type: ignore[arg-type]
    if not source.names:
        raise DataError(
            f"No images in {source.origin}. Pass a directory of JPEG, PNG, WebP, TIFF, GIF or BMP "
            "files, or a CSV that lists them."
        )
    return source


def _open_path(path: Path) -> ImageSource:
    groups: list[str] = []
    if path.is_dir():
        files = list(_iter_image_files(path, frozenset()))
        depth = len(path.parts)
        labels = [file.parts[depth] if len(file.parts) > depth + 1 else "" for file in files]
    elif path.is_file():
        rows = read_manifest(path)
        files, labels = [row.path for row in rows], [row.label for row in rows]
        groups = [row.group for row in rows]
    else:
        raise DataError(f"{path} does not exist. Pass a directory of images or a CSV of them.")

    def read_image(index: int) -> tuple[Image.Image, str]:
        return open_image(files[index]), labels[index]

    return ImageSource(str(path), [str(file) for file in files], read_image, labels, groups)


def _iter_image_files(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Yield files in name order. Symbolic links are followed, except where they form a cycle."""
    if (resolved_directory := directory.resolve()) in ancestors:
        return
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        path = directory / entry.name
        # scandir returns each entry's type, so only links need a stat call.
        if path.is_dir() if entry.is_symlink() else entry.is_dir():
            yield from _iter_image_files(path, ancestors | {resolved_directory})
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            yield path


def _open_dataset(dataset: Dataset[Any]) -> ImageSource:
    if isinstance(dataset, IterableDataset) or not (
        isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    ):
        raise DataError(
            f"Cannot index a {type(dataset).__name__}. Pass a directory, a CSV, or a dataset with "
            "__len__ and __getitem__."
        )
    # An ImageFolder's class indices need not be the model's.
    class_names = getattr(dataset, "classes", None)

    def read_image(index: int) -> tuple[Image.Image | Tensor, str]:
        item = dataset[index]
        image, label = (*item, "")[:2] if isinstance(item, tuple | list) else (item, "")
        if not isinstance(image, Image.Image) and not (
            isinstance(image, Tensor) and image.ndim == 3 and image.is_floating_point()
        ):
            raise DataError(
                f"Item {index} of the dataset is a {type(image).__name__}. Yield PIL images or "
                "normalized float tensors (channels, height, width), alone or with a label."
            )
        if not isinstance(label, str):
            label = str(class_names[int(label)] if class_names else int(label))
        return image, label

    names = [f"item {index}" for index in range(len(dataset))]
    return ImageSource("the dataset", names, read_image)
