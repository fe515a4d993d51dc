"""Probe inputs, and probes of what an arbitrary model supports."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from iid_correct.data.preprocessing import Preprocessing
from iid_correct.errors import ModelError

PROBE_IMAGE_COUNT = 5  # Few tensors have a first axis of this size by coincidence.
# What a model raises when an operation is unsupported or a placeholder is invalid for it.
_UNSUPPORTED_ERRORS = (
    *(RuntimeError, ValueError, TypeError, AssertionError, LookupError, AttributeError),
    *(ArithmeticError, StopIteration, ModelError),
)


def create_probe_pixels(preprocessing: Preprocessing) -> Tensor:
    """Return deterministic images with structure at a coarse and a fine scale."""
    rng = torch.Generator().manual_seed(0)
    coarse = torch.rand(PROBE_IMAGE_COUNT, preprocessing.channels, 6, 6, generator=rng)
    fine = torch.rand(PROBE_IMAGE_COUNT, preprocessing.channels, *preprocessing.size, generator=rng)
    return nn.functional.interpolate(coarse, preprocessing.size).lerp(fine, 0.25)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. The CPU allocator and ONNX Runtime say so in text."""
    messages = ("can't allocate memory", "Failed to allocate memory", "out of memory")
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in messages)


def run_capability_probe(probe: Callable[[], bool]) -> bool:
    """Return the probe's result, or False if it fails. Running out of memory is not a result."""
    try:
        return probe()
    except _UNSUPPORTED_ERRORS as error:
        if is_out_of_memory(error):
            raise
        return False
