"""Refuses a forward in which one example changes another's output.

The probe sees only mixing that carries a gradient to a tap. This check sees the rest: it replaces
some examples by copies of others, and compares the outputs of those that stayed.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_dp.clipping.probe import kept_examples
from fsdp_dp.clipping.replay import Recording, WithoutDropout
from fsdp_dp.clipping.rows import possible_rows
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.parallel.ranks import Ranks
from fsdp_dp.precision.dtypes import HALF, wide
from fsdp_dp.trees import tensors_in

# Takes the donors, and returns the outputs that the loss used.
Run = Callable[[Tensor | None], list[Tensor]]


def tolerance(dtypes: set[torch.dtype | None], routed: bool) -> float:
    """Return the relative change of an output that is put down to rounding.

    Other examples may make torch choose other kernels, and rounding may then tip a router.
    """
    if not dtypes.isdisjoint(HALF):
        return 5e-2
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return 1e-2
    return 1e-3 if routed else 1e-4


def refuse_mixing(
    model: nn.Module,
    recording: Recording,
    run: Run,
    examples: int,
    rounds: int,
    allowed: float,
    ranks: Ranks,
) -> None:
    """Raise on all shards if, on any, a kept example's output moves by more than is `allowed`."""
    with torch.no_grad(), WithoutDropout():
        reference, random = run(None), recording.ended_at
        worst, culprit = 0.0, torch.ones(examples, dtype=torch.bool, device="cpu")
        for kept in kept_examples(examples, rounds):
            changed = run(_donors(kept))
            # Other draws would explain a change as well as mixing would.
            if kept.any() and recording.ended_at.equals(random):
                change = _largest_change(reference, changed, kept)
                worst, culprit = (change, kept) if change > worst else (worst, culprit)
        if not ranks.most_among_shards(worst > allowed)[0]:
            return
        with _calls_of(model, examples) as before:
            unsteady = _largest_change(reference, run(None), culprit)
        with _calls_of(model, examples) as after:
            run(_donors(culprit))
    found = worst > max(allowed, 10 * unsteady)
    if ranks.most_among_shards(found)[0]:
        place = _place(before, after, culprit, allowed) if found else "the model, on another rank,"
        raise UnsupportedModelError(
            f"{place} mixes examples: replacing some changed the outputs of the others, so none "
            "has a gradient of its own. Look for statistics, a mean, a softmax, negatives, padding "
            "or an expert's capacity that span the batch, and compute them for each example alone. "
            "Give an argument that all examples share a first dimension of 1"
        )


def _donors(kept: Tensor) -> Tensor | None:
    """Give each example the nearest that is kept, so that a sorted batch stays sorted."""
    places = kept.nonzero()[:, 0]
    if not len(places):
        return None
    return places[(torch.arange(len(kept), device="cpu")[:, None] - places).abs().argmin(1)]


def _largest_change(reference: list[Tensor], changed: list[Tensor], kept: Tensor) -> float:
    largest = 0.0
    for before, after in zip(reference, changed, strict=True):
        if before.dim() != after.dim() or len(before) != len(after) or not len(kept):
            continue
        common = tuple(map(slice, map(min, before.shape, after.shape)))  # padding may shrink
        before, after = (t[common].reshape(len(kept), -1) for t in (before, after))
        for example in kept.nonzero()[:, 0].tolist():
            old, new = (t[example].to(wide(t.dtype)) for t in (before, after))
            sound = old.abs() < 1e15  # neither NaN nor a stand-in for minus infinity
            if not old.isnan().any():
                change = (new - old)[sound].norm() / old[sound].norm().clamp(min=1e-20)
                largest = max(largest, float(change.nan_to_num(torch.inf)))
    return largest


@dataclass
class _ModuleCall:
    label: tuple[str, int]  # the module, and how often it was called before
    taken: list[Tensor] = field(default_factory=list)
    given: list[Tensor] = field(default_factory=list)
    inner: list["_ModuleCall"] = field(default_factory=list)


@contextlib.contextmanager
def _calls_of(model: nn.Module, examples: int) -> Iterator[_ModuleCall]:
    """Record the tree of module calls, with fingerprints of their inputs and outputs."""
    names = {m: f"{n} ({type(m).__name__})" for n, m in model.named_modules() if n}
    stack, counts = [_ModuleCall(("the model's forward", 0))], Counter[nn.Module]()

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        call = _ModuleCall((names[module], counts[module]), _fingerprints((args, kwargs), examples))
        counts[module] += 1
        stack[-1].inner.append(call)
        stack.append(call)

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        stack.pop().given = _fingerprints(output, examples)

    with contextlib.ExitStack() as hooks:
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
        yield stack[0]


def _fingerprints(tree: Any, examples: int) -> list[Tensor]:
    """Return (B, 2) for each way in which the first float tensor may hold the examples."""
    tensor = next((t for t in tensors_in(tree) if t.is_floating_point()), None)
    if tensor is None or examples < 2 or tensor.layout != torch.strided:
        return []
    found = []
    for rows in possible_rows(tensor.shape[:2], examples):
        values = rows.by_example(tensor, examples).flatten(1).double()
        weights = torch.arange(values.shape[1], device=values.device).double().cos()
        found.append(torch.stack([values @ weights, values.norm(dim=1)], 1).cpu())
    return found


def _place(before: _ModuleCall, after: _ModuleCall, kept: Tensor, allowed: float) -> str:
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
            return _place(call, other, kept, allowed)
    return before.label[0]
