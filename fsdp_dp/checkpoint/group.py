"""The ranks that save or load one checkpoint. What fails on one of them fails on all."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fsdp_dp.errors import CheckpointError
from fsdp_dp.parallel.arrival import await_all_ranks
from fsdp_dp.parallel.ranks import Ranks

T = TypeVar("T")


class CheckpointGroup:
    def __init__(self, ranks: Ranks) -> None:
        self.size, groups = ranks.size, ranks.groups
        if len(groups) > 1 and self.size != dist.get_world_size():
            raise CheckpointError("checkpoints under HSDP need a mesh that spans all ranks")
        # None is all ranks, or this one alone.
        self.process_group = groups[0] if len(groups) == 1 else None
        self._device = ranks.device
        self.index = dist.get_rank(self.process_group) if groups else 0

    def on_device(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which the model's device is the current one.

        NCCL sends objects from the current device. A script may never set it, and all its ranks
        would then use GPU 0.
        """
        if self._device.type == "cpu":
            return contextlib.nullcontext()
        return torch.get_device_module(self._device.type).device(self._device)

    def assemble(self) -> None:
        """Raise on the first rank if it has come alone, where a collective would hang."""
        if self.size > 1:
            group = self.process_group or dist.group.WORLD
            await_all_ranks(group, "save_checkpoint", CheckpointError)

    def each(self, work: Callable[[], T]) -> list[T]:
        """Return every rank's result of `work`, or raise the first rank's error on all."""
        if self.size == 1:
            return [work()]
        result, error = None, None
        try:
            result = work()
        except Exception as raised:
            error = raised
        outcomes: list[Any] = [None] * self.size
        message = cause = None
        if isinstance(error, CheckpointError):
            message = str(error)
        elif error is not None:
            message, cause = f"rank {self.index} failed: {error!r}", error
        with self.on_device():
            dist.all_gather_object(outcomes, (result, message), self.process_group)
        for _, message in outcomes:
            if message:
                raise CheckpointError(message) from cause
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """Return the first rank's result of `work`, which no other rank does."""
        results: list[Any] = self.each(lambda: work() if self.index == 0 else None)
        return results[0]
