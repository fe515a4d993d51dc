"""Images of a detector's positive regions."""

import base64
import io
from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import max_pool2d

from iid_correct.data.decoding import convert_to_image

OUTLINE_COLOR = (1.0, 0.82, 0.1)
OUTLINE_WIDTH_DIVISOR = 112
DIMMED_BRIGHTNESS = 0.55
MIN_PATCH_FRACTION = 1 / 3
JPEG_QUALITY = 82


def outline_regions(pixels: Tensor, masks: Tensor) -> list[Image.Image]:
    """Outline each binary mask, and dim the rest of its image."""
    width = max(1, max(pixels.shape[2:]) // OUTLINE_WIDTH_DIVISOR)
    outlines = max_pool2d(masks, 2 * width + 1, 1, width) - masks
    dimmed = pixels.float().expand(-1, 3, -1, -1) * masks.clamp(min=DIMMED_BRIGHTNESS)
    return [
        *map(convert_to_image, dimmed.lerp(torch.tensor(OUTLINE_COLOR)[:, None, None], outlines))
    ]


def crop_peak_patches(pixels: Tensor, heatmaps: Tensor) -> list[Image.Image]:
    """Crop a square of at least two grid cells around each heatmap's maximum."""
    image_size, grid = pixels.shape[2:], heatmaps.shape[1:]
    side = round(min(image_size) * min(1, max(MIN_PATCH_FRACTION, 2 / min(grid))))
    peak_cells = torch.unravel_index(heatmaps.flatten(1).argmax(1), grid)
    tops, lefts = (
        ((cells + 0.5) * length / cell_count - side / 2)
        .round()
        .clamp(0, length - side)
        .long()
        .tolist()
        for cells, length, cell_count in zip(peak_cells, image_size, grid, strict=True)
    )
    return [
        convert_to_image(image[:, top : top + side, left : left + side].float())
        for image, top, left in zip(pixels, tops, lefts, strict=True)
    ]


def concatenate_images(images: Sequence[Image.Image], side: int) -> Image.Image:
    """Resize square images to `side`, and join them horizontally."""
    result = Image.new("RGB", (side * len(images), side))
    for index, image in enumerate(images):
        result.paste(image.resize((side, side)), (index * side, 0))
    return result


def encode_data_uri(image: Image.Image, max_side: int) -> str:
    """Return a PNG URI if the image has transparency, and else a JPEG URI."""
    image, image_format = image.copy(), "png" if image.has_transparency_data else "jpeg"
    image.thumbnail((max_side, max_side))
    image.save(buffer := io.BytesIO(), image_format, quality=JPEG_QUALITY)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
