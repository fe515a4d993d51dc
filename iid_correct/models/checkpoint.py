"""Checkpoints in the forms that training scripts save."""

import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from iid_correct.errors import ModelError
from iid_correct.utils.text import format_truncated_list, summarize_exception
from iid_correct.utils.torch_compat import remove_compile_prefixes

STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")
DATA_PARALLEL_PREFIX = re.compile(r"^(?:module\.)+")


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Read a state dict from safetensors, or from a pickle with `weights_only`."""
    try:
        if path.suffix.lower() == ".safetensors":
            state = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is not a file of plain weights, and opening it could run code. Save "
            "model.state_dict() with torch.save or safetensors."
        ) from error
    except (OSError, RuntimeError, EOFError, LookupError, SafetensorError) as error:
        raise ModelError(
            f"Cannot read the weights in {path}: {summarize_exception(error)}. Pass a complete "
            "safetensors or torch.save file."
        ) from error
    while isinstance(state, Mapping) and (
        nested_keys := [key for key in STATE_DICT_KEYS if isinstance(state.get(key), Mapping)]
    ):
        state = state[nested_keys[0]]  # type: ignore[assignment]
    items = state.items() if isinstance(state, Mapping) else ()
    if not (tensors := {str(key): value for key, value in items if isinstance(value, Tensor)}):
        raise ModelError(f"{path} contains no state dict. Save model.state_dict() in it.")
    return tensors


def load_weights(model: nn.Module, state: dict[str, Tensor], path: Path) -> nn.Module:
    """Load `state` strictly, so that no parameter keeps its random value. Errors name `path`."""
    state = _remove_wrapper_prefixes(state, model)
    expected = model.state_dict()
    mismatches = {
        "lacks": [key for key in expected if key not in state and "num_batches" not in key],
        "has extra": [key for key in state if key not in expected],
        "has another shape for": _find_shape_mismatches(state, model),
    }
    for description, keys in mismatches.items():
        if keys:
            raise ModelError(
                f"{path} {description} {format_truncated_list(keys, 3)}. Name the architecture "
                "that it was saved from."
            )
    model.load_state_dict(expected | state)
    return model


def build_from_checkpoint(build_model: Callable[..., nn.Module], path: Path) -> nn.Module:
    """Build a model with the checkpoint's weights, and the `num_classes` that they imply."""
    state = read_checkpoint(path)
    model = build_model()
    state = _remove_wrapper_prefixes(state, model)
    expected = model.state_dict()
    options = {}
    for key in _find_shape_mismatches(state, model):
        if state[key].shape[1:] == expected[key].shape[1:] and state[key].ndim:
            options["num_classes"] = len(state[key])
    return load_weights(build_model(**options) if options else model, state, path)


def _find_shape_mismatches(state: dict[str, Tensor], model: nn.Module) -> list[str]:
    expected = model.state_dict()
    return [key for key in expected if key in state and state[key].shape != expected[key].shape]


def _remove_wrapper_prefixes(state: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Remove the key prefixes of DataParallel, `torch.compile` or a training module."""
    expected_keys = model.state_dict().keys()
    unwrapped = {
        DATA_PARALLEL_PREFIX.sub("", remove_compile_prefixes(key)): value
        for key, value in state.items()
    }
    prefix = next(iter(unwrapped)).split(".")[0] + "."
    unprefixed = {key.removeprefix(prefix): value for key, value in unwrapped.items()}
    return max(state, unwrapped, unprefixed, key=lambda option: len(option.keys() & expected_keys))
