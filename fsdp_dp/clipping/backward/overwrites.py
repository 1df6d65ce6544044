"""Undoes what a custom backward writes into its saved tensors, or into the gradient that it gets.

Fused kernels do that to save memory, past autograd's version counters. It is harmless in a plain
step. But the engine may run a backward again, and it keeps layers' inputs and output gradients.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_dp import dynamo_compat, torch_compat
from fsdp_dp.trees import map_tensors, tensors_in

# Their backwards only read, or are FSDP2's own, or were compiled so as to.
_TRUSTED = ("fsdp_dp.", "torch.distributed.", "torch.utils.checkpoint", dynamo_compat.COMPILED)


def is_custom(node: Any) -> bool:
    """Tell whether this autograd node's backward is Python code that may do anything."""
    function = torch_compat.function_of(node)
    return function is not None and not function.__module__.startswith(_TRUSTED)


@contextlib.contextmanager
def guarded(nodes: Sequence[Any]) -> Iterator[None]:
    """Have the backwards of these custom nodes leave all tensors as they found them."""
    kinds = list(map(type, nodes))
    for node, kind in zip(nodes, kinds, strict=True):
        if "fsdp_dp_guarded" not in vars(kind):  # on the class, to live no longer than that
            kind.fsdp_dp_guarded = _guarded_class(kind)  # type: ignore[attr-defined]
        node.__class__ = vars(kind)["fsdp_dp_guarded"]
    try:
        yield
    finally:
        for node, kind in zip(nodes, kinds, strict=True):
            node.__class__ = kind


class _Copies:
    """Of what one node's backward has reached so far."""

    def __init__(self) -> None:
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}

    def keep(self, tree: Any) -> None:
        with torch_compat.unwatched():
            for tensor in filter(_can_be_overwritten, tensors_in(tree)):
                if id(tensor) not in self._pairs:
                    self._pairs[id(tensor)] = tensor, tensor.detach().clone()

    def restore(self, results: Any) -> Any:
        """Put back what was kept, and return `results`, apart from the memory that it lies in."""

        def apart(result: Tensor) -> Tensor:
            inside = result.layout == torch.strided and result.untyped_storage() in storages
            return result.clone() if inside else result

        with torch_compat.unwatched():
            pairs = [pair for pair in self._pairs.values() if _can_be_overwritten(pair[0])]
            storages = {tensor.untyped_storage() for tensor, _ in pairs}
            results = map_tensors(apart, results)
            for tensor, copy in pairs:
                tensor.data.copy_(copy)
        return results


def _guarded_class(kind: Any) -> type:
    def saved_tensors(node: Any) -> Any:
        saved = kind.saved_tensors.__get__(node)  # a checkpoint allows that only once
        if copies := vars(node).get("fsdp_dp_copies"):
            copies.keep(saved)
        return saved

    def guard(method: Any) -> Any:
        def run(node: Any, *gradients: Any) -> Any:
            node.fsdp_dp_copies = copies = _Copies()
            try:
                copies.keep(vars(node))
                return copies.restore(method(node, *map_tensors(Tensor.clone, gradients)))
            finally:
                del node.fsdp_dp_copies

        return run

    methods = {name: guard(getattr(kind, name)) for name in torch_compat.BACKWARD_METHODS}
    return type(kind.__name__, (kind,), {"saved_tensors": property(saved_tensors), **methods})


def _can_be_overwritten(tensor: Tensor) -> bool:
    """Tell whether `tensor` is an activation with memory for each element."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    repeats = any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.is_floating_point() and not repeats and tensor.untyped_storage().nbytes() > 0
