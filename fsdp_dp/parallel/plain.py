"""Keeps the ranks' copies of a model equal while it trains with plain gradients."""

import itertools
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from fsdp_dp import torch_compat
from fsdp_dp.parallel.fsdp import fsdp_modules
from fsdp_dp.parallel.ranks import Ranks

_BUCKET = 2**23  # elements


class PlainAveraging:
    """Averages the gradients of unsharded parameters over the ranks, as each backward ends.

    FSDP2 averages those of the sharded ones itself.
    """

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._handles: list[RemovableHandle] = []
        self._versions: list[int] = []  # of the buffers
        self._backward = -1  # the latest that is to end with averaging

    def start(self) -> None:
        if self._ranks.size == 1:
            return
        self._versions = torch_compat.versions(list(self._model.buffers()))
        for parameter in self._replicated():
            trainable = parameter.requires_grad
            parameter.requires_grad = True  # torch hooks no frozen one, and it may be unfrozen
            self._handles.append(parameter.register_post_accumulate_grad_hook(self._on_gradient))
            parameter.requires_grad = trainable

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def share_buffers(self) -> None:
        """Take the first rank's buffers, such as a batch norm's, if any changed since `start`."""
        buffers = list(self._model.buffers())
        if self._ranks.size > 1 and torch_compat.versions(buffers) != self._versions:
            for buffer in filter(Tensor.numel, buffers):
                self._ranks.broadcast_(buffer)

    def _replicated(self) -> list[nn.Parameter]:
        gathered = set(map(id, torch_compat.gathered_parameters(fsdp_modules(self._model))))
        whole = (p for p in self._model.parameters() if not isinstance(p, DTensor))
        return [p for p in whole if p.is_floating_point() and id(p) not in gathered]

    def _on_gradient(self, _: Tensor) -> None:
        if (backward := torch_compat.running_backward()) != self._backward:
            self._backward = backward
            torch_compat.after_this_backward(self._average)

    @torch.no_grad()
    def _average(self) -> None:
        """What earlier backwards left in `grad` is the same on all ranks, and so is unchanged."""
        parameters = self._replicated()
        holders = self._ranks.count_on_hosts(*(p.grad is not None for p in parameters))
        buckets: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        sizes: dict[torch.dtype, int] = defaultdict(int)
        for parameter in itertools.compress(parameters, holders):
            own, dtype = parameter.grad, parameter.dtype
            parameter.grad = torch.zeros_like(parameter) if own is None else own.to_dense()
            buckets[dtype].append(parameter.grad)
            sizes[dtype] += parameter.numel()
            if sizes[dtype] >= _BUCKET:
                self._average_(buckets.pop(dtype))
                del sizes[dtype]
        for gradients in buckets.values():
            self._average_(gradients)

    def _average_(self, gradients: list[Tensor]) -> None:
        flat = torch.cat([gradient.reshape(-1).to(self._ranks.device) for gradient in gradients])
        flat /= self._ranks.size
        for group in self._ranks.groups:
            dist.all_reduce(flat, group=group)
        parts = flat.split([gradient.numel() for gradient in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view(gradient.shape))
