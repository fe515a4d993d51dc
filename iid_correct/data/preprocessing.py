"""The transformation from an image to the model's input."""

from typing import Annotated, Literal, Self

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor

from iid_correct.utils.records import Record

SideLength = Annotated[int, Field(gt=0, le=16384)]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]


class Preprocessing(Record):
    """Resize, center-crop to `size`, scale to [0, 1], then normalize.

    `resize` is the shorter side or (height, width). If it is None, the image is resized directly
    to `size`. Throughout the package, "pixels" are the tensor before normalization.
    """

    size: tuple[SideLength, SideLength]
    resize: SideLength | tuple[SideLength, SideLength] | None = None
    interpolation: Interpolation = "bilinear"
    mean: tuple[float, ...]
    std: tuple[PositiveFloat, ...]

    @model_validator(mode="after")
    def _validate_channel_count(self) -> Self:
        if len(self.mean) != len(self.std) or len(self.mean) not in (1, 3):
            raise ValueError("mean and std need 3 values each, or 1 each for a grayscale model")
        return self

    @property
    def channels(self) -> int:
        """The number of input channels."""
        return len(self.mean)

    def normalize(self, pixels: Tensor) -> Tensor:
        """Convert pixels (..., channel_count, height, width) to the model's input."""
        mean, std = self._get_statistics(pixels.device)
        return (pixels - mean) / std

    # Public: services that follow the hook example of version 0.1.0 call this spelling.
    normalise = normalize

    def denormalize(self, inputs: Tensor) -> Tensor:
        """Convert the model's input to pixels."""
        mean, std = self._get_statistics(inputs.device)
        return inputs * std + mean

    def _get_statistics(self, device: torch.device) -> tuple[Tensor, ...]:
        return torch.tensor([self.mean, self.std], device=device)[..., None, None].unbind()
