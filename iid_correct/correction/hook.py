"""Operators as forward hooks. Pickled models refer to `Hook`, its field names, and `_replica`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Self
from uuid import uuid4

import torch
from torch import Tensor, nn

from iid_correct.activations.layout import get_main_tensor, replace_main_tensor
from iid_correct.correction.monitor import Monitor, require_monitor
from iid_correct.correction.operator import Operator
from iid_correct.errors import CorrectionError, ModelError
from iid_correct.utils import torch_compat

# Mean gates, indexed by operator, then by forward pass or replica, then by call of the layer.
GateRecords = list[list[list[Tensor]]]

# Both hold the tokens of attached corrections.
_BYPASSED: ContextVar[tuple[str, ...]] = ContextVar("iid_correct_bypassed", default=())
_WATCHED: ContextVar[dict[str, GateRecords] | None] = ContextVar("iid_correct_gates", default=None)

# Non-persistent buffers follow the model's casts, moves and replicas, but not its state dict.
_BUFFER_PREFIX = "_iid_correct_"


@dataclass(frozen=True, eq=False)
class Hook:
    """A forward hook. It is an object and not a closure, so that a hooked model can be pickled."""

    operator: Operator
    number: int  # the operator's index in its correction
    token: str

    def __call__(self, module: nn.Module, _args: object, output: Any) -> Any:
        """Return the corrected output, or None while bypassed."""
        if torch.compiler.is_exporting():  # An exported graph has no bypass.
            return self.apply_operator(None, module, None, output)
        if self.is_bypassed():
            return None
        return self.apply_operator(self.create_gate_record(), module, None, output)

    def is_bypassed(self) -> bool:
        """Return whether the current context bypasses this hook's correction."""
        return self.token in _BYPASSED.get()

    def create_gate_record(self) -> list[Tensor] | None:
        """Return a list for the next call's mean gates, if the current context records them."""
        records = _WATCHED.get()
        if records is None or self.token not in records:
            return None
        records[self.token][self.number].append([])
        return records[self.token][self.number][-1]

    def apply_operator(
        self, gate_record: list[Tensor] | None, module: nn.Module, _args: object, output: Any
    ) -> Any:
        """Correct `output` with the tensors in the module's buffers."""
        tensor = get_main_tensor(output)
        assert tensor is not None
        fields = self.operator.get_tensors()
        tensors = [getattr(module, _BUFFER_PREFIX + field).to(tensor) for field in fields]
        layout = self.operator.layout
        operator = Operator(self.operator.layer, layout, self.operator.clamp, *tensors)
        if gate_record is not None:
            activations = layout.flatten_positions(tensor.detach())
            gate_record.append(operator.compute_mean_gates(activations))
        result = layout.apply_channels_last(operator, tensor)
        return replace_main_tensor(output, result.clone() if result.requires_grad else result)


class Handle:
    """An attached correction. As a context manager, it removes the correction on exit."""

    def __init__(self, modules: Sequence[nn.Module], token: str, monitor: Monitor | None):
        self._modules, self._token, self._monitor = modules, token, monitor

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """Run the original model inside the block, in this thread or asyncio task only."""
        reset_token = _BYPASSED.set((*_BYPASSED.get(), self._token))
        try:
            yield
        finally:
            _BYPASSED.reset(reset_token)

    @contextmanager
    def watched(self) -> Iterator[Callable[[], Tensor]]:
        """Record concept scores of the images that this thread or task corrects inside the block.

        Yields:
            A function that returns (image_count, suppressed_concept_count) in [0, 1], on the CPU.

        Raises:
            CorrectionError: If the correction has no monitor.
        """
        monitor = require_monitor(self._monitor)
        records: GateRecords = [[] for _ in self._modules]

        def compute_scores() -> Tensor:
            calls = [[gates.cpu() for record in passes for gates in record] for passes in records]
            if not all(calls):
                return torch.empty(0, len(monitor.biases))
            return monitor([torch.cat(gates) for gates in calls])

        reset_token = _WATCHED.set((_WATCHED.get() or {}) | {self._token: records})
        try:
            yield compute_scores
        finally:
            _WATCHED.reset(reset_token)

    def remove(self) -> None:
        """Detach the correction. Later calls have no effect."""
        for module in self._modules:
            if any(hook.token == self._token for hook in _get_hooks(module).values()):
                _remove_hooks(module)
        torch_compat.reset_compile_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.remove()


def attach_operators(
    model: nn.Module,
    modules: Sequence[nn.Module],
    operators: Sequence[Operator],
    monitor: Monitor | None,
) -> Handle:
    """Register each operator on its module, unless the same operators are already attached."""
    # A traced or exported graph keeps its layers' names, on empty modules that are never called.
    if any(isinstance(m, torch.jit.ScriptModule) or type(m) is nn.Module for m in modules):
        raise ModelError(
            "A TorchScript, FX or exported graph takes no hooks. Attach to the eager model and "
            "pass that to torch.export or torch.compile, or serve the file that `export()` writes."
        )
    if all_hooks := [hook for module in model.modules() for hook in _get_hooks(module).values()]:
        attached = [hook.operator for module in modules for hook in _get_hooks(module).values()]
        matches = map(_have_equal_tensors, attached, operators, strict=True)
        if not len(all_hooks) == len(attached) == len(operators) or not all(matches):
            raise CorrectionError("Another correction is attached to this model. Remove it first.")
        return Handle(modules, all_hooks[0].token, monitor)
    token = uuid4().hex
    for index, (module, operator) in enumerate(zip(modules, operators, strict=True)):
        weights = (*module.parameters(), *model.parameters(), operator.biases)
        reference = next(tensor for tensor in weights if tensor.is_floating_point())
        with torch.inference_mode(False):  # Autograd cannot use inference tensors.
            for field, tensor in operator.get_tensors().items():
                buffer = tensor.to(reference.device, reference.dtype, copy=True)
                module.register_buffer(_BUFFER_PREFIX + field, buffer, persistent=False)
        torch_compat.set_replicator(module, partial(_replica, module))
        module.register_forward_hook(Hook(operator, index, token))
    torch_compat.reset_compile_cache()
    return Handle(modules, token, monitor)


def remove_all_hooks(model: nn.Module) -> None:
    """Remove any correction from a private copy of a model."""
    for module in filter(_get_hooks, model.modules()):
        _remove_hooks(module)


def _replica(module: nn.Module) -> nn.Module:
    """Bind the caller's context to a replica, since DataParallel runs it in another thread."""
    replica = torch_compat.replicate_module(module)
    replica_hooks = torch_compat.get_forward_hooks(replica)
    for key, hook in _get_hooks(module).items():
        if hook.is_bypassed():
            del replica_hooks[key]
        else:
            replica_hooks[key] = partial(hook.apply_operator, hook.create_gate_record())
    return replica


def _remove_hooks(module: nn.Module) -> None:
    for key, hook in _get_hooks(module).items():
        del torch_compat.get_forward_hooks(module)[key]
        for field in hook.operator.get_tensors():
            delattr(module, _BUFFER_PREFIX + field)
    torch_compat.set_replicator(module, None)


def _get_hooks(module: nn.Module) -> dict[int, Hook]:
    hooks = torch_compat.get_forward_hooks(module)
    return {key: hook for key, hook in hooks.items() if isinstance(hook, Hook)}


def _have_equal_tensors(first: Operator, second: Operator) -> bool:
    tensors, others = first.get_tensors(), second.get_tensors()
    return tensors.keys() == others.keys() and all(tensors[k].equal(others[k]) for k in tensors)
