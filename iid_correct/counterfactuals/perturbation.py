"""Perturbations of a whole image: the built-in ones, the user's, and their specifications."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image, ImageEnhance, ImageFilter
from torch import Tensor
from torchvision.transforms.functional import to_tensor

from iid_correct.data.decoding import convert_to_image
from iid_correct.errors import InputError, ParameterError
from iid_correct.models.user_code import import_reference
from iid_correct.numerics.radial_profiles import (
    compute_frequency_radii,
    compute_spatial_radii,
    interpolate_profile,
)
from iid_correct.utils.text import summarize_exception

ImageFunction = Callable[[Image.Image], Image.Image]
PerturbationInput = str | ImageFunction | Sequence[str | ImageFunction]
PixelFunction = Callable[[Tensor, torch.Generator], Tensor]


class BuiltinPerturbation(NamedTuple):
    """A function of pixels, a strength and a generator.

    Attributes:
        apply: Returns the perturbed pixels.
        strengths: The values that identification tries. The first is the default.
        bounds: The valid range of the strength.
    """

    apply: Callable[[Tensor, float, torch.Generator], Tensor]
    strengths: tuple[float, ...]
    bounds: tuple[float, float]


def _apply_to_image(function: ImageFunction, pixels: Tensor) -> Tensor:
    image = convert_to_image(pixels.float())
    result = function(image.copy()).convert(image.mode).resize(image.size)
    return torch.as_tensor(to_tensor(result))


def _adapt_image_function(
    function: Callable[[Image.Image, float], Image.Image],
) -> Callable[[Tensor, float, torch.Generator], Tensor]:
    return lambda pixels, strength, _: _apply_to_image(lambda im: function(im, strength), pixels)


@_adapt_image_function
def _blur(image: Image.Image, radius: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(radius))


@_adapt_image_function
def _compress(image: Image.Image, quality: float) -> Image.Image:
    image.save(buffer := io.BytesIO(), "jpeg", quality=round(quality))
    return Image.open(buffer)


@_adapt_image_function
def _desaturate(image: Image.Image, fraction: float) -> Image.Image:
    return ImageEnhance.Color(image).enhance(1 - fraction)


@_adapt_image_function
def _sharpen(image: Image.Image, factor: float) -> Image.Image:
    return ImageEnhance.Sharpness(image).enhance(factor)


@_adapt_image_function
def _scale_contrast(image: Image.Image, factor: float) -> Image.Image:
    return ImageEnhance.Contrast(image).enhance(factor)


def _scale_brightness(pixels: Tensor, factor: float, _: torch.Generator) -> Tensor:
    return pixels * factor


def _add_noise(pixels: Tensor, levels: float, rng: torch.Generator) -> Tensor:
    return pixels + levels / 255 * torch.randn(pixels.shape, generator=rng)


def _darken_corners(pixels: Tensor, depth: float, _: torch.Generator) -> Tensor:
    return pixels * (1 - depth * compute_spatial_radii(pixels.shape[1:]).square()).clamp(min=0)


def _shade(pixels: Tensor, gains: Sequence[float]) -> Tensor:
    return pixels * interpolate_profile(gains, compute_spatial_radii(pixels.shape[1:]))


def _filter_spectrum(pixels: Tensor, gains: Sequence[float]) -> Tensor:
    response = interpolate_profile(gains, compute_frequency_radii(pixels.shape[1:]))
    return torch.as_tensor(torch.fft.ifft2(torch.fft.fft2(pixels) * response).real)


# These take gains from the center outward, which identification fits to the images.
PROFILE_PERTURBATIONS = {"shading": _shade, "spectrum": _filter_spectrum}
GAIN_BOUNDS = (0, 20)
BUILTIN_PERTURBATIONS = {
    "blur": BuiltinPerturbation(_blur, (2, 0.7, 1, 1.4, 3, 4.5), (0.1, 50)),
    "sharpen": BuiltinPerturbation(_sharpen, (4, 8), (1, 50)),
    "grayscale": BuiltinPerturbation(_desaturate, (1, 0.75), (0.01, 1)),
    "contrast": BuiltinPerturbation(_scale_contrast, (0.5, 0.3, 1.8), (0.01, 10)),
    "brightness": BuiltinPerturbation(_scale_brightness, (0.5, 0.3, 1.8), (0.01, 10)),
    "vignette": BuiltinPerturbation(_darken_corners, (0.9, 0.7, 1.1, 1.5), (0.01, 4)),
    "noise": BuiltinPerturbation(_add_noise, (20, 6, 10, 14, 30, 45), (0.1, 255)),
    "jpeg": BuiltinPerturbation(_compress, (10, 5, 16, 25, 40), (1, 100)),
}
# In the order of a camera: optics, then the sensor, then the codec.
STEP_NAMES = (*PROFILE_PERTURBATIONS, *BUILTIN_PERTURBATIONS)


@dataclass(frozen=True)
class PerturbationGenerator:
    """A `PairGenerator` that applies its steps in order, at the model's input size."""

    kind: str  # the specification
    steps: Sequence[PixelFunction]

    def generate_counterfactual(self, pixels: Tensor, rng: torch.Generator) -> Tensor:
        """Return the perturbed image, quantized to 8 bits like a decoded file."""
        for step in self.steps:
            pixels = (255 * step(pixels.float(), rng)).round().clamp(0, 255) / 255
        return pixels


def open_perturbations(inputs: PerturbationInput | None) -> list[PerturbationGenerator]:
    """Return a generator for each specification or function, importing any file that one names."""
    items = [inputs] if isinstance(inputs, str) or callable(inputs) else inputs or []
    generators = [*map(_open_perturbation, items)]
    if len({generator.kind for generator in generators}) < len(generators):
        raise ParameterError("Two values of `perturbation` have the same name. Remove one.")
    return generators


def is_builtin_specification(specification: str) -> bool:
    """Return whether every step is built in, so that parsing it runs no code of the user's."""
    return all(s.partition(":")[0] in STEP_NAMES for s in specification.split("+"))


def parse_builtin_specification(specification: str) -> PerturbationGenerator:
    """Parse `name[:strength]`, with `+` between steps."""
    return PerturbationGenerator(specification, [*map(_parse_step, specification.split("+"))])


def _open_perturbation(item: str | ImageFunction) -> PerturbationGenerator:
    if not isinstance(item, str):
        return _wrap_user_function(getattr(item, "__name__", type(item).__name__), item)
    if not item.rpartition(":")[0].endswith(".py"):
        return parse_builtin_specification(item)
    try:
        with import_reference(item, Path()) as function:
            return _wrap_user_function(item.rpartition(":")[2], function)
    except InputError:
        raise
    except Exception as error:
        reason = summarize_exception(error)
        raise ParameterError(f"Cannot import `perturbation` {item}: {reason}. Fix it.") from error


def _wrap_user_function(name: str, function: ImageFunction) -> PerturbationGenerator:
    def apply_function(pixels: Tensor, _: torch.Generator) -> Tensor:
        try:
            return _apply_to_image(function, pixels)
        except Exception as error:
            raise ParameterError(
                f"The `perturbation` {name} failed: {summarize_exception(error)}. It must take a "
                "PIL image and return one."
            ) from error

    return PerturbationGenerator(f"{name}()", [apply_function])


def _parse_step(text: str) -> PixelFunction:
    name, _, value = text.partition(":")
    if name in PROFILE_PERTURBATIONS:
        gains = [_parse_number(name, part, GAIN_BOUNDS) for part in value.split(",")]
        return lambda pixels, _: PROFILE_PERTURBATIONS[name](pixels, gains)
    if not (builtin := BUILTIN_PERTURBATIONS.get(name)):
        raise ParameterError(
            f"`perturbation` must be file.py:function or one of {', '.join(STEP_NAMES)}, got "
            f"'{text}'."
        )
    strength = _parse_number(name, value, builtin.bounds) if value else builtin.strengths[0]
    return lambda pixels, rng: builtin.apply(pixels, strength, rng)


def _parse_number(name: str, text: str, bounds: tuple[float, float]) -> float:
    with suppress(ValueError):
        if bounds[0] <= float(text) <= bounds[1]:
            return float(text)
    raise ParameterError(
        f"The value of `perturbation` {name} must be in {[*bounds]}, got '{text}'."
    )
