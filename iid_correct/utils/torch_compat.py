"""Every private torch API that the package uses. `tests/test_torch_compat.py` tests each one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

# The attribute under which `torch.compile` stores the module that it wraps.
COMPILED_MODULE_ATTRIBUTE = "_orig_mod"
_REPLICATE_METHOD = "_replicate_for_data_parallel"


def map_leaves[T](leaf_type: type[T], function: Callable[[T], object], tree: object) -> Any:
    """Apply `function` to each leaf of `leaf_type` in nested tuples, lists, dicts and outputs."""
    return _pytree.tree_map_only(leaf_type, function, tree)


def get_forward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """Return the module's own, mutable registry of forward hooks."""
    return module._forward_hooks


def get_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the module's mutable registry of children. `add_module` rejects names with dots."""
    return module._modules


def replicate_module(module: nn.Module) -> nn.Module:
    """Return the replica that DataParallel would create, with a separate hook registry."""
    replica: nn.Module = getattr(type(module), _REPLICATE_METHOD)(module)
    replica._forward_hooks = module._forward_hooks.copy()
    return replica


def set_replicator(module: nn.Module, replicator: Callable[[], nn.Module] | None) -> None:
    """Make DataParallel call `replicator` to replicate `module`. None restores the default."""
    if replicator is None:
        delattr(module, _REPLICATE_METHOD)
    else:
        vars(module)[_REPLICATE_METHOD] = replicator


@contextmanager
def override_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Replace one instance's `forward` inside the block. Its hooks still run."""
    attributes = vars(module)
    previous = attributes.get("forward")
    attributes["forward"] = forward
    try:
        yield
    finally:
        if previous is None:
            del attributes["forward"]
        else:
            attributes["forward"] = previous


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the module inside any DataParallel, DDP and `torch.compile` wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    compiled_module = get_children(model).get(COMPILED_MODULE_ATTRIBUTE)
    return model if compiled_module is None else unwrap_model(compiled_module)


def remove_compile_prefixes(name: str) -> str:
    """Return a module or parameter name without the parts that `torch.compile` inserts."""
    return ".".join(part for part in name.split(".") if part != COMPILED_MODULE_ATTRIBUTE)


def reset_compile_cache() -> None:
    """Discard compiled code, which has no guard on hooks. It never imports the compiler."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
