"""Refuses a forward that writes into the model, where data would bypass clipping and noise."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_dp import torch_compat
from fsdp_dp.clipping.checks.schedule import CheckSchedule
from fsdp_dp.errors import UnsupportedModelError

_CHECK = "buffers"  # comparing their values waits for the device, so only checked steps do it


class StateGuard:
    """Raises if a forward changes a parameter or buffer, or normalises by batch statistics.

    Operations that are known to write are stopped first. Others show in the version counters.
    """

    def __init__(self, model: nn.Module, schedule: CheckSchedule) -> None:
        self._model, self._schedule = model, schedule
        self._writers = [(n, m) for n, m in model.named_modules() if _may_write(m)]
        self.follow_modules()
        self._buffers: dict[str, Tensor] = {}
        self._copies: dict[str, Tensor] = {}
        self._watched: list[tuple[Sequence[str], Sequence[Tensor], list[int]]] = []  # versions last
        self._names: dict[int, str] = {}  # of the watched tensors, as far as `_indexed`
        self._indexed = 0
        # By operation: a check that takes its arguments.
        self.checks: dict[Any, Callable[..., None]] = {
            F.batch_norm: self._check_batch_norm,
            F.instance_norm: self._check_instance_norm,
            F.embedding: self._check_max_norm,
            F.embedding_bag: self._check_max_norm,
            Tensor.data.__set__: self._check_replaced_data,  # type: ignore[attr-defined]
        }
        self._check_modules()

    def follow_modules(self) -> None:
        """Watch the buffers of the modules that the model now has."""
        modules = self._model.named_modules()
        self._tables = [(f"{n}." if n else "", torch_compat.own_buffers(m)) for n, m in modules]
        self._bare_tables = [table for _, table in self._tables]
        self._schedule.start_over(_CHECK)

    def before_forward(self) -> Iterable[Tensor]:
        """Start to watch the model's buffers, and return them."""
        self._check_modules()
        self._buffers = self._current_buffers()
        self._forget()
        self.watch(list(self._buffers), list(self._buffers.values()))
        if self._model.training and self._schedule.covers(_CHECK):
            self._schedule.done(_CHECK)
            self._copies = {name: buffer.clone() for name, buffer in self._buffers.items()}
        return self._buffers.values()

    def watch(self, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
        """Require that these tensors stay as they are until `after_forward`."""
        self._watched.append((names, tensors, torch_compat.versions(tensors)))

    def watch_alias(self, tensor: Tensor, alias: Tensor) -> None:
        """Watch `tensor.data` too, which has a version counter of its own."""
        if name := self._name_of(tensor):
            self.watch([name], [alias])

    def after_forward(self) -> None:
        watched, copies = self._watched, self._copies
        self._forget()
        written: list[str] = []
        for names, tensors, before in watched:
            if (now := torch_compat.versions(tensors)) != before:
                written += (n for n, old, new in zip(names, before, now, strict=True) if old != new)
        written += [n for n, b in self._current_buffers().items() if self._buffers.get(n) is not b]
        written += [n for n, copy in copies.items() if not _same_bits(copy, self._buffers[n])]
        if not written:
            return
        for prefix, table in self._tables:  # put back what can be put back
            for attribute in table:
                table[attribute] = self._buffers.get(prefix + attribute)
        for name, copy in copies.items():
            with contextlib.suppress(RuntimeError):  # it was resized
                self._buffers[name].detach().copy_(copy)
        self._schedule.start_over(_CHECK)
        raise _written(written[0])

    def _current_buffers(self) -> dict[str, Tensor]:
        return {
            prefix + attribute: buffer
            for prefix, table in itertools.compress(self._tables, self._bare_tables)
            for attribute, buffer in table.items()
            if buffer is not None
        }

    def _check_modules(self) -> None:
        for name, module in self._writers:
            if error := layer_error(name, module):
                raise error

    def _forget(self) -> None:
        self._watched, self._copies, self._names, self._indexed = [], {}, {}, 0

    def _name_of(self, tensor: Tensor | None) -> str | None:
        for names, tensors, _ in self._watched[self._indexed :]:
            self._names.update(zip(map(id, tensors), names, strict=True))
        self._indexed = len(self._watched)
        return self._names.get(id(tensor))

    def _on(self, tensor: Tensor | None) -> str:
        name = self._name_of(tensor)
        return f" on {name}" if name else ""

    def _check_batch_norm(
        self, _: Tensor, mean: Tensor | None, *rest: Any, training: bool, **kwargs: Any
    ) -> None:
        if training:
            raise _batch_statistics(f"batch_norm{self._on(mean)}")

    def _check_instance_norm(
        self, _: Tensor, *, running_mean: Tensor | None, use_input_stats: bool, **kwargs: Any
    ) -> None:
        if use_input_stats and running_mean is not None:
            raise _running_statistics(f"instance_norm{self._on(running_mean)}")

    def _check_max_norm(
        self, _: Tensor, weight: Tensor, *, max_norm: float | None, **kwargs: Any
    ) -> None:
        if max_norm is not None:
            raise _renormalises(f"the embedding{self._on(weight)}")

    def _check_replaced_data(self, tensor: Tensor, values: Tensor) -> None:
        name = self._name_of(tensor)
        if name and not (values.dtype == tensor.dtype and values.is_set_to(tensor)):  # an idle `to`
            raise _written(name)


def layer_error(name: str, module: Any) -> UnsupportedModelError | None:
    """Return why this layer is refused in its present mode, if it is."""
    where = f"{name or 'the model'} ({type(module).__name__})"
    if torch_compat.is_batch_norm(module):
        return _batch_statistics(where) if module.training or module.running_mean is None else None
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return None if module.max_norm is None else _renormalises(where)
    if _may_write(module) and module.training and module.track_running_stats:
        return _running_statistics(where)
    return None


def _may_write(module: nn.Module) -> bool:
    kinds = (nn.Embedding, nn.EmbeddingBag, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
    return isinstance(module, kinds) or torch_compat.is_batch_norm(module)


def _same_bits(first: Tensor, second: Tensor) -> bool:
    if first.is_sparse or first.is_meta:
        return True  # left to the version counter
    return torch.equal(*(t.contiguous().view(-1).view(torch.uint8) for t in (first, second)))


def _batch_statistics(where: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{where} normalises with the statistics of the batch, so one example changes the others' "
        "gradients; use GroupNorm or LayerNorm, or keep it in eval mode with running statistics"
    )


def _running_statistics(where: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{where} writes running statistics of the data into the model, with no noise; "
        "set track_running_stats=False"
    )


def _renormalises(where: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{where} rescales the rows that the data looks up, with no noise; set max_norm=None"
    )


def _written(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"the forward writes to {name}, which can put data into the model with no noise; remove "
        "the write. If it only fills a cache, fill that on public data before make_private"
    )
