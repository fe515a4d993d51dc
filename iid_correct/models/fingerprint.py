"""A fingerprint of a model's weights that is stable under casts, memory formats and wrappers."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product, takewhile

import torch
from pydantic import Field
from torch import Tensor, nn

from iid_correct.errors import ModelError
from iid_correct.utils.records import Record
from iid_correct.utils.text import format_truncated_list
from iid_correct.utils.torch_compat import remove_compile_prefixes

PROJECTION_COUNT = 8
# Rounding to bfloat16 changes a tensor by 0.17% of its norm in RMS, and by 0.39% at most.
RELATIVE_TOLERANCE = 0.006
FLOAT16_UNDERFLOW = 6e-8


class TensorSketch(Record):
    """A tensor's norm and fixed random projections, which preserve distances."""

    shape: tuple[int, ...] = Field(max_length=8)
    norm: float
    projections: tuple[float, ...] = Field(min_length=PROJECTION_COUNT, max_length=PROJECTION_COUNT)

    def is_close(self, other: TensorSketch) -> bool:
        """Return whether the two tensors differ by no more than rounding."""
        scale = max(self.norm, math.hypot(*self.projections) / math.sqrt(PROJECTION_COUNT))
        underflow = FLOAT16_UNDERFLOW * math.sqrt(math.prod(other.shape))
        distance = math.dist(self.projections, other.projections) / math.sqrt(PROJECTION_COUNT)
        distance = max(distance, abs(self.norm - other.norm))
        return self.shape == other.shape and distance <= RELATIVE_TOLERANCE * scale + underflow


def compute_fingerprint(model: nn.Module) -> dict[str, TensorSketch]:
    """Sketch every floating-point parameter and persistent buffer."""
    return {name: _compute_sketch(tensor) for name, tensor in _get_weights(model).items()}


def find_layer_modules(
    model: nn.Module, fingerprint: dict[str, TensorSketch], layer_names: Sequence[str]
) -> list[nn.Module]:
    """Return layers of the fingerprinted model, which `model` is, wraps, or was wrapped by.

    Raises:
        ModelError: If no submodule of `model` has the fingerprint's weights.
    """
    weights = _get_weights(model)
    modules = {
        remove_compile_prefixes(name): module for name, module in reversed([*model.named_modules()])
    }
    parents = zip(*(name.split(".")[:-1] for name in (*fingerprint, *layer_names)), strict=False)
    common_prefix = list(takewhile(lambda parts: len(set(parts)) == 1, parents))
    reason = "its layers have other names"
    for prefix_length, parent_name in product(range(len(common_prefix) + 1), reversed(modules)):
        rename = partial(_replace_prefix, prefix_length=prefix_length, parent_name=parent_name)
        if all(rename(name) in modules for name in layer_names) and all(
            rename(name) in weights for name in fingerprint
        ):
            changed_names = [
                name
                for name, sketch in fingerprint.items()
                if not sketch.is_close(_compute_sketch(weights[rename(name)]))
            ]
            if not changed_names:
                return [modules[rename(name)] for name in layer_names]
            reason = f"{format_truncated_list(changed_names, 2)} changed"
    raise ModelError(
        f"This correction was learned on other weights than this model has ({reason}). Load the "
        "weights that it was learned on, or run `learn()` on these."
    )


def _replace_prefix(name: str, prefix_length: int, parent_name: str) -> str:
    suffix = name.split(".", prefix_length)[-1]
    return f"{parent_name}.{suffix}" if parent_name else suffix


def _get_weights(model: nn.Module) -> dict[str, Tensor]:
    return {
        remove_compile_prefixes(name): tensor
        for name, tensor in model.state_dict().items()
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel()
    }


def _compute_sketch(tensor: Tensor) -> TensorSketch:
    values = tensor.detach().flatten().float().nan_to_num(0, 0, 0).cpu()
    width = math.isqrt(len(values)) + 1
    matrix = nn.functional.pad(values, (0, width * width - len(values))).view(width, width)
    signs = _generate_signs(2 * width)
    projections = ((matrix @ signs[:width]) * signs[width:]).sum(0).tolist()
    norm = float(matrix.norm(dim=1).double().norm())
    return TensorSketch(shape=tensor.shape, norm=norm, projections=tuple(projections))


def _generate_signs(row_count: int) -> Tensor:
    """Return +-1 values from an integer hash, which no library's RNG change can affect."""
    state = torch.arange(1, row_count * PROJECTION_COUNT + 1, device="cpu")
    for _ in range(3):
        state = ((state ^ (state >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return ((state >> 16 & 1) * 2 - 1).float().view(row_count, PROJECTION_COUNT)
