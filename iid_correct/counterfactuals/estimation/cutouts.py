"""Templates that are cut out of images, for an artifact that differs in each."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate, max_pool2d

from iid_correct.counterfactuals.estimation.config import EstimationConfig
from iid_correct.counterfactuals.overlay import OverlayTemplate

# Radii, as divisors of the image's longer side.
MASK_PADDING_DIVISOR, STROKE_RADIUS_DIVISOR = 28, 56


def compute_peak_masks(heatmaps: Tensor, image_size: tuple[int, ...]) -> Tensor:
    """Return masks (image_count, 1, height, width) around the peaks of detector heatmaps."""
    upsampled = interpolate(heatmaps[:, None], image_size, mode="bilinear")
    medians = heatmaps.flatten(1).median(1).values[:, None, None, None]
    thresholds = (medians + upsampled.amax((2, 3), keepdim=True)) / 2
    return _dilate_images(
        (upsampled >= thresholds).float(), max(image_size) // MASK_PADDING_DIVISOR
    )


def extract_cutouts(
    pixels: Tensor, masks: Tensor, config: EstimationConfig
) -> dict[str, list[OverlayTemplate]]:
    """Return the masked content as bright strokes, as dark strokes, and as opaque regions.

    A morphological opening separates thin strokes from the scene, so that they stay translucent.
    """
    pixels = pixels.float()
    radius = max(2, max(pixels.shape[2:]) // STROKE_RADIUS_DIVISOR)
    cutouts = {}
    for name, color, images in (("bright strokes", 1, pixels), ("dark strokes", 0, 1 - pixels)):
        scenes = _dilate_images(-_dilate_images(-images, radius), radius)
        alpha = ((images - scenes) / (1 + config.noise_floor - scenes)).amin(1, keepdim=True)
        alpha = alpha * (alpha > config.min_stroke_alpha) * masks
        cutouts[name] = torch.cat([torch.full_like(pixels, color), alpha], 1)
    cutouts["regions"] = torch.cat([pixels, masks], 1)
    has_random_location = bool(masks.mean(0).amax() < config.min_fixed_fraction)
    return {
        name: [OverlayTemplate(rgba.half(), has_random_location, has_jitter=True) for rgba in batch]
        for name, batch in cutouts.items()
    }


def _dilate_images(images: Tensor, radius: int) -> Tensor:
    images = images.contiguous(memory_format=torch.channels_last)
    images = max_pool2d(images, (1, 2 * radius + 1), 1, (0, radius))
    return max_pool2d(images, (2 * radius + 1, 1), 1, (radius, 0))
