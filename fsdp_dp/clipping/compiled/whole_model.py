"""Turns `torch.compile` around a whole model into the same around each of its blocks.

The engine must see the model's call, its embeddings and its loss. And FSDP2 gathers between blocks.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.parallel.blocks import find_blocks


class CompiledBlocks:
    """Has compiled `forward`s for some blocks. They hold them only while the engine runs them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._options: dict[nn.Module, Mapping[str, Any]] = {}
        self._forwards: dict[nn.Module, tuple[Any, Callable[..., Any]]] = {}

    def add(self, module: nn.Module | None, options: Mapping[str, Any]) -> bool:
        """Compile the model's blocks that lie within `module`, and tell whether there are any."""
        within = set() if module is None else set(module.modules()) - {module}
        blocks = [block for block in find_blocks(self._model) if block in within]
        for block in blocks:
            self._options.setdefault(block, options)
        return bool(blocks)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        # A replay resets the modules' attributes, so an outer context's may no longer be in place.
        missing = itertools.filterfalse(self._is_in_place, self._options)
        before = {block: vars(block).get("forward") for block in missing}
        for block, own in before.items():
            vars(block)["forward"] = self._compiled(block, own)
        try:
            yield
        finally:
            for block, own in before.items():
                del vars(block)["forward"]
                if own is not None:
                    vars(block)["forward"] = own

    def _is_in_place(self, block: nn.Module) -> bool:
        return block in self._forwards and vars(block).get("forward") is self._forwards[block][1]

    def _compiled(self, block: nn.Module, own: Any) -> Callable[..., Any]:
        if block not in self._forwards or self._forwards[block][0] is not own:
            self._forwards[block] = own, torch.compile(block.forward, **self._options[block])
        return self._forwards[block][1]


@torch.compiler.disable
def refuse_compiled_call() -> None:
    raise UnsupportedModelError(
        "torch.compile is around the loop's call of the private model, or around its backward, "
        "where it would hide what the engine must check; compile the model alone, as in "
        "torch.compile(model)"
    )
