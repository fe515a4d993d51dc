"""Isolation from the caller's model and torch state."""

import copy
from collections.abc import Callable
from functools import wraps

import torch
from torch import nn

from iid_correct.errors import ModelError
from iid_correct.utils.text import summarize_exception
from iid_correct.utils.torch_compat import unwrap_model


def isolate_torch_state[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` independent of the caller's grad mode, inference mode and autocast."""

    @wraps(function)
    def run_isolated(*args: P.args, **kwargs: P.kwargs) -> R:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
        ):
            return function(*args, **kwargs)

    return run_isolated


def copy_model(model: nn.Module) -> nn.Module:
    """Return an unwrapped, frozen float32 copy in evaluation mode."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ModelError(
            f"Cannot register hooks on a {type(model).__name__}. Pass a torch.nn.Module that is "
            "not scripted; iid_correct.load_model builds one from a name."
        )
    try:
        model = copy.deepcopy(unwrap_model(model))
    except (RuntimeError, TypeError) as error:
        raise ModelError(
            f"Cannot copy the model: {summarize_exception(error)}. It must support copy.deepcopy."
        ) from error
    model.zero_grad()
    return model.eval().float().requires_grad_(False)
