"""A pair generator that composites RGBA templates."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import InterpolationMode, affine

from iid_correct.data.compositing import composite_pixels, premultiply_alpha
from iid_correct.data.decoding import convert_to_image, convert_to_pixels
from iid_correct.data.preprocessing import Preprocessing


@dataclass(frozen=True)
class AugmentationConfig:
    """The random variation of a template.

    Attributes:
        exact_fraction: Fraction of the samples that keep the template's size and opacity.
        offset_range: Width of the range of offsets, as a fraction of the image's side.
        min_scale: Lower bound of the scale factor.
        scale_range: Width of its range.
        min_opacity: Lower bound of the opacity factor.
        opacity_range: Width of its range.
    """

    exact_fraction: float = 0.5
    offset_range: float = 0.05
    min_scale: float = 0.94
    scale_range: float = 0.12
    min_opacity: float = 0.85
    opacity_range: float = 0.3


@dataclass(frozen=True)
class OverlayTemplate:
    """One variant of an artifact.

    Attributes:
        rgba: (channel_count + 1, height, width) at the model's input size, with alpha last.
        has_random_location: Whether it appears anywhere in an image.
        has_jitter: Whether its size and location vary slightly.
    """

    rgba: Tensor
    has_random_location: bool = False
    has_jitter: bool = False

    def sample_overlay(self, rng: torch.Generator, config: AugmentationConfig) -> Tensor:
        """Return an augmented copy with premultiplied alpha."""
        variant, scale, opacity, y_offset, x_offset = torch.rand(5, generator=rng).tolist()
        overlay = premultiply_alpha(self.rgba.float())
        if self.has_random_location and self.rgba[-1].any():
            for axis, fraction in ((1, y_offset), (2, x_offset)):
                occupied = self.rgba[-1].gt(0).any(2 - axis).nonzero()[:, 0]
                offset_count = self.rgba.shape[axis] - int(occupied[-1] - occupied[0])
                overlay = overlay.roll(int(fraction * offset_count) - int(occupied[0]), axis)
        if variant < config.exact_fraction:
            return overlay
        if self.has_jitter:
            offsets = [
                round((fraction - 0.5) * config.offset_range * side)
                for fraction, side in zip((x_offset, y_offset), overlay.shape[:0:-1], strict=True)
            ]
            scale = config.min_scale + config.scale_range * scale
            overlay = affine(overlay, 0, offsets, scale, [0], InterpolationMode.BILINEAR)
        gain = torch.full_like(overlay[-1:], config.min_opacity + config.opacity_range * opacity)
        return overlay * gain.minimum(1 / overlay[-1:].clamp(min=1e-6))

    def render_image(self, preprocessing: Preprocessing) -> Image.Image:
        """Return an RGBA image, padded by what `preprocessing` crops from a square image."""
        image = convert_to_image(self.rgba.float()).convert("RGBA")
        resize = preprocessing.resize or preprocessing.size
        height, width = (resize, resize) if isinstance(resize, int) else resize
        left, top = round((width - image.width) / 2), round((height - image.height) / 2)
        return image.crop((-left, -top, width - left, height - top))


@dataclass(frozen=True)
class OverlayGenerator:
    """A `PairGenerator` that composites a random one of its templates."""

    kind: str
    templates: Sequence[OverlayTemplate]
    config: AugmentationConfig = AugmentationConfig()

    def generate_counterfactual(self, pixels: Tensor, rng: torch.Generator) -> Tensor:
        """Return the image under an augmented template."""
        template = self.templates[int(torch.randint(len(self.templates), (), generator=rng))]
        return composite_pixels(pixels, template.sample_overlay(rng, self.config))


def create_overlay_generator(
    overlay: Image.Image, image_sizes: Sequence[tuple[int, int]], preprocessing: Preprocessing
) -> OverlayGenerator:
    """Return a template per size: the user's overlay, resized to it and then preprocessed."""
    rgba = {size: convert_to_pixels(overlay.resize(size), preprocessing) for size in {*image_sizes}}
    templates = [OverlayTemplate(rgba[size], has_jitter=True) for size in image_sizes]
    return OverlayGenerator("overlay", templates)
