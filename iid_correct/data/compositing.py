"""RGBA overlays, and alpha compositing of 8-bit images and of pixel tensors."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from iid_correct.data.decoding import DECODE_ERRORS, open_image
from iid_correct.errors import DataError
from iid_correct.utils.filesystem import StrPath
from iid_correct.utils.text import summarize_exception

OverlayInput = StrPath | Image.Image


def open_overlay(source: OverlayInput) -> Image.Image:
    """Return an RGBA image. Raises DataError if it is unreadable, opaque or fully transparent."""
    try:
        overlay = source if isinstance(source, Image.Image) else open_image(Path(source))
    except DECODE_ERRORS as error:
        raise DataError(
            f"Cannot read the overlay {source}: {summarize_exception(error)}. Pass an RGBA PNG."
        ) from error
    overlay = overlay.convert("RGBA")
    alpha = np.asarray(overlay.getchannel("A"))
    if alpha.min() == 255 or alpha.max() == 0:
        raise DataError(
            f"The overlay {source} is fully {'opaque' if alpha.max() else 'transparent'}. "
            "Save the artifact on a transparent background, as an RGBA PNG."
        )
    return overlay


def composite_overlay(image: Image.Image, overlay: Image.Image) -> Image.Image:
    """Resize an RGBA overlay to the image's size, and composite it on top."""
    overlay = overlay if overlay.size == image.size else overlay.resize(image.size)
    return Image.alpha_composite(image.convert("RGBA"), overlay).convert("RGB")


def premultiply_alpha(rgba: Tensor) -> Tensor:
    """Multiply the color channels of (..., channel_count + 1, height, width) by the last one."""
    alpha = rgba[..., -1:, :, :]
    return torch.cat([rgba[..., :-1, :, :] * alpha, alpha], -3)


def composite_pixels(pixels: Tensor, premultiplied: Tensor) -> Tensor:
    """Composite the result of `premultiply_alpha` on (..., channel_count, height, width)."""
    return pixels * (1 - premultiplied[..., -1:, :, :]) + premultiplied[..., :-1, :, :]
