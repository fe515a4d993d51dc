"""Ranks of a torchrun job. Outside `sharded()`, every function acts as in a single process."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import distributed

from iid_correct.errors import DistributedError, InputError
from iid_correct.utils.text import summarize_exception

# Non-zero ranks block in a broadcast while rank 0 runs `learn`, so the timeout must exceed its
# duration. gloo detects a terminated peer from the closed socket, without the timeout.
COLLECTIVE_TIMEOUT = timedelta(days=1)


class DistributedContext(NamedTuple):
    """This process's position in the job."""

    rank: int
    world_size: int


SINGLE_PROCESS = DistributedContext(rank=0, world_size=1)
_DISTRIBUTED_CONTEXT = ContextVar("iid_correct_distributed_context", default=SINGLE_PROCESS)


@contextmanager
def sharded() -> Iterator[bool]:
    """Shard the images of `learn`, `compare` and `find` over the ranks, inside the block.

    Every rank must make the same calls, and each receives the complete result. An initialized
    process group is used as it is. Otherwise one is created under torchrun, and outside torchrun
    the block has no effect.

    Yields:
        Whether this process is rank 0.

    Raises:
        DistributedError: If the process group cannot be initialized.
    """
    if not distributed.is_initialized() and distributed.is_torchelastic_launched():
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        # Only small CPU objects are exchanged, so gloo suffices on GPUs too.
        with _translate_collective_errors():
            distributed.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT)
        # The group outlives the block: a second one would read stale addresses from the store.
        atexit.register(_destroy_process_group)
    context = SINGLE_PROCESS
    if distributed.is_initialized():
        context = DistributedContext(distributed.get_rank(), distributed.get_world_size())
    with use_context(context):
        yield is_main_rank()


@contextmanager
def use_context(context: DistributedContext) -> Iterator[None]:
    """Set the distributed context of the current thread or task, inside the block."""
    token = _DISTRIBUTED_CONTEXT.set(context)
    try:
        yield
    finally:
        _DISTRIBUTED_CONTEXT.reset(token)


def is_main_rank() -> bool:
    """Return whether this process is rank 0."""
    return _DISTRIBUTED_CONTEXT.get().rank == 0


def get_local_shard[T](items: Sequence[T]) -> Sequence[T]:
    """Return this rank's items. DistributedSampler pads its shards, which duplicates images."""
    rank, world_size = _DISTRIBUTED_CONTEXT.get()
    return items[rank::world_size]


def all_gather_objects[T](value: T) -> list[T]:
    """Return every rank's `value`, in rank order."""
    values = [value] * _DISTRIBUTED_CONTEXT.get().world_size
    if len(values) > 1:
        with _translate_collective_errors():
            distributed.all_gather_object(values, value)
    return values


def run_on_main_rank[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0 alone, and return its result or raise its error on every rank."""
    if not is_main_rank():
        result: T | InputError = _broadcast_object(None)
        if isinstance(result, InputError):
            raise result
        return result
    try:
        with use_context(SINGLE_PROCESS):
            result = function()
    except InputError as error:
        _broadcast_object(error)
        raise
    except Exception as error:  # An arbitrary exception may not be picklable.
        _broadcast_object(DistributedError(f"Rank 0 failed: {summarize_exception(error)}."))
        raise
    _broadcast_object(result)
    return result


def _broadcast_object(value: object) -> Any:
    values = [value]
    if _DISTRIBUTED_CONTEXT.get().world_size > 1:
        with _translate_collective_errors():
            distributed.broadcast_object_list(values)
    return values[0]


def _destroy_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def _translate_collective_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DistributedError(
            f"Communication with another rank failed ({summarize_exception(error)}), so nothing "
            "was written. Check that rank's output, and run the job again."
        ) from error
