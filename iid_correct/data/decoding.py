"""Conversions between image files, PIL images and pixel tensors."""

import io
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as transforms

from iid_correct.data.preprocessing import Preprocessing

MAX_PIXEL_COUNT = 80_000_000
MAX_UINT16 = 65535
DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


def open_image(path: Path) -> Image.Image:
    """Decode a file and apply its EXIF orientation. Raises one of `DECODE_ERRORS`."""
    with Image.open(path) as image:
        if image.width * image.height > MAX_PIXEL_COUNT:
            raise ValueError(f"it has more than {MAX_PIXEL_COUNT:,} pixels")
        image.load()
        with suppress(SyntaxError, struct.error):  # Image viewers ignore corrupt EXIF data too.
            exif = image.getexif()
            # Pillow serializes the other tags again, and fails on those with a wrong type.
            for tag in set(exif) - {ExifTags.Base.Orientation}:
                del exif[tag]
            ImageOps.exif_transpose(image, in_place=True)
        return image


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return the image as 8-bit RGB, composited on white."""
    if image.mode[0] in "IF":
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > MAX_UINT16:
            raise ValueError("its values have no fixed range; save it with 8 or 16 bits")
        # Pillow's own conversion clips 16-bit values at 255, which makes the image white.
        values = np.where(values == image.info.get("transparency", -1), MAX_UINT16, values)
        image = Image.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def resize_and_crop(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Apply the geometric steps of `preprocessing`."""
    resize = preprocessing.resize or preprocessing.size
    resized = transforms.resize(
        image,
        [resize] if isinstance(resize, int) else list(resize),
        InterpolationMode(preprocessing.interpolation),
    )
    cropped: Image.Image = transforms.center_crop(resized, list(preprocessing.size))
    return cropped


def convert_to_pixels(image: Image.Image, preprocessing: Preprocessing) -> Tensor:
    """Convert an RGB or RGBA image to (channel_count, height, width) in [0, 1], alpha last."""
    cropped = resize_and_crop(image, preprocessing)
    if preprocessing.channels == 1:
        cropped = cropped.convert("LA" if cropped.mode == "RGBA" else "L")
    # NumPy, because this runs in worker threads and each would start its own torch thread pool.
    return torch.from_numpy(np.atleast_3d(np.asarray(cropped, np.float32) / 255)).permute(2, 0, 1)


def convert_to_image(pixels: Tensor) -> Image.Image:
    """Convert (channel_count, height, width) in [0, 1] to an 8-bit image."""
    image: Image.Image = transforms.to_pil_image((pixels.clamp(0, 1) * 255).round().byte().cpu())
    return image


def encode_png(image: Image.Image) -> bytes:
    """Return the image as PNG bytes."""
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
