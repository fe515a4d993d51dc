"""The input signature of an ONNX file or a served model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from iid_correct.errors import ModelError

Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class InputSignature:
    """A model's single image input. A dynamic dimension is None."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]

    @property
    def batch_size(self) -> int | None:
        """The fixed batch size, or None."""
        return self.shape[0]

    def convert_layout(self, inputs: Tensor) -> Tensor:
        """Permute NCHW inputs to the model's layout. Raises ModelError on a shape mismatch."""
        is_channels_last = self.shape[3] in (1, 3) and self.shape[1] not in (1, 3)
        inputs = inputs.movedim(1, -1) if is_channels_last else inputs
        dimensions = zip(self.shape[1:], inputs.shape[1:], strict=True)
        if any(expected not in (None, actual) for expected, actual in dimensions):
            raise ModelError(
                f"The model takes images of shape {self.shape[1:]}, not {tuple(inputs.shape[1:])}. "
                "Pass its `size`, and one value per channel in `mean` and `std`."
            )
        return inputs


def parse_signature(
    inputs: Sequence[tuple[str, Any, Sequence[object] | None]], origin: str
) -> InputSignature:
    """Build a signature from each input's name, dtype and shape (None if undeclared)."""
    if len(inputs) != 1 or len(inputs[0][2] or "NCHW") != 4:
        description = "; ".join(f"{name} {list(shape or ())}" for name, _, shape in inputs)
        raise ModelError(
            f"{origin} takes ({description}), not one batch of images. Pass an image classifier "
            "with a single NCHW or NHWC input."
        )
    [(name, dtype, shape)] = inputs
    sizes = (size if isinstance(size, int) and size > 0 else None for size in shape or "NCHW")
    return InputSignature(name, np.dtype(dtype), tuple(sizes))


def convert_to_array(tensor: Tensor, dtype: np.dtype[Any]) -> Array:
    """Return a contiguous array, rounded if `dtype` is an integer type."""
    tensor = tensor.round() if dtype.kind in "iu" else tensor
    return np.ascontiguousarray(tensor.detach().cpu().numpy(), dtype)


def run_with_batch_size(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], batch_size: int | None
) -> list[Tensor]:
    """Run any number of images through a function with a fixed `batch_size`, by padding."""
    image_count = len(inputs[0])
    if batch_size is None or batch_size == image_count:
        return list(function(*inputs))
    indices = torch.arange(image_count + -image_count % batch_size).clamp(max=image_count - 1)
    batches = [
        function(*(tensor[batch_indices] for tensor in inputs))
        for batch_indices in indices.split(batch_size)
    ]
    return [torch.cat(outputs)[:image_count] for outputs in zip(*batches, strict=True)]
