"""The behavior that the package requires of each private torch API."""

import inspect
from collections import namedtuple

import torch
from torch import nn

from iid_correct.utils import torch_compat


def test_map_leaves_preserves_containers():
    pair_type = namedtuple("Pair", ["tensor", "text"])
    result = torch_compat.map_leaves(
        torch.Tensor, torch.neg, {"key": [pair_type(torch.ones(()), "a")]}
    )
    assert result == {"key": [pair_type(-1, "a")]}
    assert isinstance(result["key"][0], pair_type)


def test_deleting_from_hook_registry_removes_hook():
    (module := nn.Identity()).register_forward_hook(lambda *_: "hooked")
    assert module("plain") == "hooked"
    torch_compat.get_forward_hooks(module).clear()
    assert module("plain") == "plain"


def test_children_registry_accepts_names_with_dots():
    torch_compat.get_children(module := nn.Module())["a.b"] = child = nn.ReLU()
    assert dict(module.named_children()) == {"a.b": child}


def test_replica_has_separate_hook_registry():
    (module := nn.Identity()).register_forward_hook(lambda *_: "hooked")
    replica = torch_compat.replicate_module(module)
    assert replica("plain") == "hooked"
    torch_compat.get_forward_hooks(replica).clear()
    assert (replica("plain"), module("plain")) == ("plain", "hooked")


def test_data_parallel_calls_replicator_until_it_is_removed():
    """`replicate` rejects CPU devices, so its source shows which method it calls."""
    assert "._replicate_for_data_parallel()" in inspect.getsource(nn.parallel.replicate)
    module, replica = nn.Identity(), nn.Identity()
    torch_compat.set_replicator(module, lambda: replica)
    assert module._replicate_for_data_parallel() is replica
    torch_compat.set_replicator(module, None)
    assert module._replicate_for_data_parallel() is not replica


def test_override_forward_runs_hooks_and_restores_previous_forward():
    (module := nn.Identity()).register_forward_hook(lambda _module, _args, output: output + 1)
    with torch_compat.override_forward(module, lambda _: 10):
        with torch_compat.override_forward(module, lambda _: 20):
            assert module(0) == 21
        assert module(0) == 11
    assert module(0) == 1


def test_compile_wrapper_is_removed_from_modules_and_names():
    wrapper = nn.DataParallel(torch.compile(module := nn.Linear(1, 1), backend="eager"))
    assert torch_compat.unwrap_model(wrapper) is module
    names = map(torch_compat.remove_compile_prefixes, wrapper.state_dict())
    assert list(names) == ["module.weight", "module.bias"]


def test_reset_compile_cache_forces_recompilation():
    graphs = []
    compiled = torch.compile(
        lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for _ in range(2):
        compiled(torch.ones(1))
    torch_compat.reset_compile_cache()
    compiled(torch.ones(1))
    assert len(graphs) == 2
