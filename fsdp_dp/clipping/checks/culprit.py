"""Finds the module in which two runs of a model begin to differ for some examples."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_dp.clipping.gradients.rows import possible_rows
from fsdp_dp.clipping.head.deferred import is_stand_in
from fsdp_dp.documents import Documents
from fsdp_dp.trees import tensors_in


@dataclass
class ModuleCall:
    label: tuple[str, int]  # the module, and how often it was called before
    taken: list[Tensor] = field(default_factory=list)
    given: list[Tensor] = field(default_factory=list)
    inner: list["ModuleCall"] = field(default_factory=list)


@contextlib.contextmanager
def calls_of(model: nn.Module, examples: int, documents: Documents | None) -> Iterator[ModuleCall]:
    """Record the tree of module calls, with fingerprints of their inputs and outputs."""
    names = {m: f"{n} ({type(m).__name__})" for n, m in model.named_modules() if n}
    stack, counts = [ModuleCall(("the model's forward", 0))], Counter[nn.Module]()

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        taken = _fingerprints((args, kwargs), examples, documents)
        call = ModuleCall((names[module], counts[module]), taken)
        counts[module] += 1
        stack[-1].inner.append(call)
        stack.append(call)

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        stack.pop().given = _fingerprints(output, examples, documents)

    with contextlib.ExitStack() as hooks:
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
        yield stack[0]


def _fingerprints(tree: Any, examples: int, documents: Documents | None) -> list[Tensor]:
    """Return (B, 2) for each way in which the first float tensor may hold the examples."""
    floats = (t for t in tensors_in(tree) if t.is_floating_point() and not is_stand_in(t))
    tensor = next(floats, None)
    if tensor is None or examples < 2 or tensor.layout != torch.strided:
        return []
    tensor, found = documents.by_document(tensor) if documents else tensor, []
    for rows in possible_rows(tensor.shape[:2], examples):
        values = rows.by_example(tensor, examples).flatten(1).double()
        weights = torch.arange(values.shape[1], device=values.device).double().cos()
        found.append(torch.stack([values @ weights, values.norm(dim=1)], 1).cpu())
    return found


def find_culprit(before: ModuleCall, after: ModuleCall, kept: Tensor, allowed: float) -> str:
    """Name the innermost module that takes the kept examples unchanged and gives them changed."""

    def changed(old: list[Tensor], new: list[Tensor]) -> bool:
        moved = [
            bool(((a - b).abs() > allowed / 10 * a[:, 1:])[kept].any())
            for a, b in zip(old, new, strict=False)
        ]
        return bool(moved) and all(moved)

    others = {call.label: call for call in after.inner}
    for call in before.inner:
        other = others.get(call.label)
        if other is not None and changed(call.taken, other.taken):
            return f"{before.label[0]}, before it calls {call.label[0]},"
        if other is not None and changed(call.given, other.given):
            return find_culprit(call, other, kept, allowed)
    return before.label[0]
