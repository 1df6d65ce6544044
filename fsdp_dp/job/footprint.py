"""Finds what a forward keeps for its backward, by running it on tensors that have no values."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fsdp_dp import dynamo_compat
from fsdp_dp.parallel.blocks import find_blocks
from fsdp_dp.trees import tensors_in

EXAMPLES = 2  # as one alone would be broadcast


class Layer(NamedTuple):
    """One call of a module that has trained parameters of its own, for one example."""

    block: int | None
    input: float  # in bytes, as are the next two. It is 0 if a layer before has counted it.
    output: float
    gradient: float  # the example's, if it is materialized

    @property
    def kept(self) -> float:
        """What clipping keeps until the clip factor is known."""
        return min(self.input + self.output, self.gradient)


_FROZEN = Layer(None, 0, 0, 0)


@dataclass
class Footprint:
    """In bytes for one example."""

    saved: Counter[int | None] = field(default_factory=Counter)  # by block; None is the rest
    block_inputs: float = 0  # which activation checkpointing keeps
    layers: list[Layer] = field(default_factory=list)  # but for the head
    head: Layer = _FROZEN  # the last layer, if it makes the outputs
    outputs: int = 0  # a number of values


def trace(
    module: nn.Module,
    forward: Callable[[], Tensor],
    dtype: torch.dtype,
    device: torch.device,
) -> Footprint:
    """Run `forward`, which calls `module` on `EXAMPLES` examples. The module loses its values."""
    _strip(module, dtype, device)
    tracer = _Tracer(module)
    with tracer.watching():
        outputs = forward()
    found = tracer.found
    found.outputs = outputs.numel() // EXAMPLES
    if found.layers and found.layers[-1].output == found.outputs * dtype.itemsize:
        found.head = found.layers.pop()
    return found


def _strip(module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Take the parameters' values. Buffers and inputs have some, so masks are made as ever."""
    made: dict[Tensor, Tensor] = {}
    mode = dynamo_compat.without_values()
    for owner in module.modules():
        for name, old in list(owner.named_parameters(recurse=False)):
            with mode:
                new = nn.Parameter(torch.empty(old.shape, dtype=dtype, device=device), False)
            setattr(owner, name, made.setdefault(old, new.requires_grad_(old.requires_grad)))
        for name, buffer in list(owner.named_buffers(recurse=False)):
            setattr(owner, name, torch.zeros_like(buffer, device=device))


class _Tracer:
    def __init__(self, module: nn.Module) -> None:
        self._module, self._block, self.found = module, None, Footprint()
        self._saved: set[torch.UntypedStorage] = set()
        self._inputs: set[torch.UntypedStorage] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._saved.update(p.untyped_storage() for p in self._module.parameters())
        for number, block in enumerate(find_blocks(self._module)):
            block.register_forward_pre_hook(functools.partial(self._enter, number))
            block.register_forward_hook(self._leave)
        for layer in self._module.modules():
            if trained := sum(p.numel() for p in layer.parameters(False) if p.requires_grad):
                layer.register_forward_hook(functools.partial(self._note, trained), prepend=True)
        with torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor):
            yield

    def _enter(self, number: Any, _: nn.Module, args: Any) -> None:
        self._block = number
        self.found.block_inputs += sum(map(_bytes, tensors_in(args)[:1]))

    def _leave(self, *_: Any) -> None:
        self._block = None

    def _save(self, tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()) not in self._saved:
            self._saved.add(storage)
            self.found.saved[self._block] += storage.nbytes() // EXAMPLES
        return tensor.detach()

    def _note(self, trained: int, _: nn.Module, args: Any, output: Any) -> None:
        new = [t for t in tensors_in(args)[:1] if t.untyped_storage() not in self._inputs]
        sizes = sum(map(_bytes, new)), sum(map(_bytes, tensors_in(output)[:1]))
        layer = Layer(self._block, *sizes, 4 * trained)
        if layer.kept < layer.gradient:
            self._inputs.update(tensor.untyped_storage() for tensor in new)
        self.found.layers.append(layer)


def _bytes(tensor: Tensor) -> float:
    return tensor.numel() * tensor.element_size() / EXAMPLES
