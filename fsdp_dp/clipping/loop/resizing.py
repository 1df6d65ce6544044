"""Replays the loop on a batch of another width.

The record holds sizes as the numbers that they were, and constants in the shapes that they had. So
numbers that equal the real width are taken for it in slices, and wherever an operation would fail.
"""

import contextlib
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_dp.clipping.loop.loss import Loss
from fsdp_dp.following.collate.findings import Findings, RecordLayout
from fsdp_dp.following.replay import Replay, Values, resolved
from fsdp_dp.following.trace import Kind, Node, Origin, Ref, upstream
from fsdp_dp.trees import leaves_of, map_leaves, tensors_in

_RESHAPES = ("view", "reshape", "unflatten")  # whose -1 may hide a wrong size
_ALIKE = 0.6  # of a record's values must be the same alone, where some are masked at random


class PaddedAndBare(NamedTuple):
    """The sources of a batch of copies of one short record: padded, and bare."""

    sources: dict[Node, tuple[Tensor, Tensor]]
    multiples: tuple[int, ...]  # of a width, which a flattened axis may have
    on_the_left: bool

    @classmethod
    def of(cls, loss: Loss, attempt: int) -> "PaddedAndBare | None":
        """Return them, of another record in each `attempt`, if the batch allows that."""
        if len(loss.owners.origins) != 1 or loss.owners.examples is None:
            return None
        (origin,) = loss.owners.origins
        findings: Findings = origin.collation.findings
        nodes = upstream([loss.value.node])
        if not findings.padded or holds_lengths(upstream(loss.calls), origin):
            return None
        pair, alone = findings.padded[attempt % len(findings.padded)]
        leaves = {node: node.leaf for node in nodes if node.kind is Kind.SOURCE}
        if any(node.origins != {origin} or node.leaf >= len(pair) for node in leaves):
            return None
        layouts = {leaf: found for leaf in leaves.values() if (found := findings.layout_of(leaf))}
        rows = {
            leaf: (way.by_record(pair[leaf]), way.by_record(alone[leaf])[0])
            for leaf, way in layouts.items()
        }
        # The collate function may have sorted the two.
        fits = {
            (row, left): sum(_alike(two[row], own, left) for two, own in rows.values())
            for row, left in itertools.product((0, 1), (False, True))
            if all(_is_padded(two[row], own, left) for two, own in rows.values())
        }
        if not fits:
            return None
        short, left = max(fits, key=fits.__getitem__)
        sources = {}
        for node, leaf in leaves.items():
            both = pair[leaf], alone[leaf]
            if leaf in layouts:
                padded, own = rows[leaf][0][short], rows[leaf][1]
                both = (
                    _repeated(padded, layouts[leaf], origin.size),
                    _repeated(
                        padded[_record_in(padded, own.shape, left)], layouts[leaf], origin.size
                    ),
                )
            device = node.values[0].device
            sources[node] = both[0].to(device), both[1].to(device)
        if all(two[short].shape == own.shape for two, own in rows.values()):
            return None
        return cls(sources, (loss.rows, origin.size, 1), left)


class ResizingReplay(Replay):
    """Runs on the `bare` one of the `variants`, or else on the padded one."""

    def __init__(
        self,
        refs: Sequence[Ref],
        also: Sequence[Node],
        stops: Sequence[Node],
        variants: PaddedAndBare,
        bare: bool,
    ) -> None:
        super().__init__(refs, also, stops)
        self._variants, self.bare = variants, bare
        self._sizes: dict[int, int] = {}
        for node, both in variants.sources.items():
            shapes = node.values[0].shape, both[0].shape, both[1].shape
            for real, padded, own in zip(*shapes, strict=False):
                if padded != own:
                    self._note_width(real, own if bare else padded)
        self._rows = variants.multiples

    def _note_width(self, real: int, new: int) -> None:
        """Map the sizes that a loop computes from a width, by shifting labels or flattening."""
        for shift in (1, -2, -1, 0):  # the last wins where two give the same size
            if real + shift > 1:
                for times in self._variants.multiples:
                    self._sizes[times * (real + shift)] = times * (new + shift)

    def source(self, node: Node) -> Tensor:
        return self._variants.sources[node][self.bare].clone()

    def row_wise(self, node: Node, arguments: Any) -> list[Any]:
        if not node.any_width:
            raise LookupError("its results are known only at the real width")
        return super().row_wise(node, arguments)

    def operation(self, node: Node, args: Any, kwargs: Any) -> Any:
        args = [map_leaves(self._slice, value) for value in args]
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            result = super().operation(node, args, kwargs)
            wrong = node.name in _RESHAPES and not self._fits(result.shape, node.results[0].shape)
            if not wrong and not self._is_a_stale_mask(result):
                return result
        pairs = zip(node.arguments[0], args, strict=True)
        args = [self._constants(given, value) for given, value in pairs]
        kwargs = {k: self._constants(node.arguments[1][k], v) for k, v in kwargs.items()}
        return super().operation(node, args, kwargs)

    def observe(self, node: Node, results: list[Any]) -> None:
        """Learn the widths that the loop makes by padding, as of labels behind a learnt prompt."""
        if node.name == "pad":
            for real, size in zip(node.results[0].shape, results[0].shape, strict=True):
                if real != size:
                    self._sizes.setdefault(real, size)

    def resized(self, arguments: Any, values: Values) -> Any:
        """Return the model's arguments, with the constant tensors among them at this width."""

        def constant(leaf: Any) -> Any:
            return self._resize(leaf) if isinstance(leaf, Tensor) else leaf

        return resolved(map_leaves(constant, arguments), values)

    def _fits(self, shape: Sequence[int], real: Sequence[int]) -> bool:
        pairs = zip(shape, real, strict=True)
        return all(size in (was, self._sizes.get(was)) for size, was in pairs)

    def _is_a_stale_mask(self, result: Any) -> bool:
        """Tell whether a constant has given a mask the real width, by broadcasting."""
        is_mask = isinstance(result, Tensor) and result.dtype == torch.bool
        new = set(self._sizes.values())
        return is_mask and any(n in self._sizes and n not in new for n in result.shape[1:])

    def _constants(self, given: Any, value: Any) -> Any:
        if isinstance(given, tuple | list) and not isinstance(given, torch.Size):
            return type(value)(map(self._constants, given, value))
        return value if isinstance(given, Ref) else self._resize(value)

    def _slice(self, value: Any) -> Any:
        if isinstance(value, slice):
            return slice(value.start, self._resize(value.stop), value.step)
        return value

    def _resize(self, value: Any) -> Any:
        if isinstance(value, torch.Size):
            return torch.Size(map(self._resize, value))
        if type(value) is int:
            return value if value in self._rows else self._sizes.get(value, value)
        if not isinstance(value, Tensor):
            return value
        for axis, size in enumerate(value.shape):
            if value.shape == (size, size) and size in self._rows and size in self._sizes:
                raise LookupError("the first axis may be the examples' or the width")
            wanted = size if axis == 0 and size in self._rows else self._sizes.get(size, size)
            places = torch.arange(wanted, device=value.device)
            places += size - wanted if self._variants.on_the_left else 0
            value = value.index_select(axis, places.clamp(0, size - 1))
        return value


def holds_lengths(nodes: Sequence[Node], origin: Origin) -> bool:
    """Tell whether a node has constants that may belong to the real records, such as lengths."""
    return any(_holds_lengths(node, origin) for node in nodes)


def _holds_lengths(node: Node, origin: Origin) -> bool:
    if node.kind is Kind.FORGOTTEN:
        return True
    indexes = node.name in ("getitem", "setitem", "gather", "index_select", "scatter", "narrow")
    first = (*leaves_of(node.arguments), None)[1] if indexes else None  # an index, or an axis
    picks_a_row = type(first) is int and (first == 0 or node.name.endswith("item"))
    if node.name == "unbind" or picks_a_row:
        return True  # a loop over the examples
    outside = origin.left_torch or origin.collation.findings.has_numbers
    numbers = [x for x in leaves_of(node.arguments) if type(x) is int or hasattr(x, "__array__")]
    if outside and sum(not isinstance(x, Tensor) for x in numbers) >= max(origin.size, 5):
        return True
    if not (outside or indexes):
        return False
    for tensor in tensors_in(node.arguments):
        if tensor.dim() and len(tensor) == origin.size and (outside or tensor.dtype == torch.long):
            counts = tensor.flatten().tolist() == list(range(origin.size))
            if not counts and not (tensor == tensor[0]).all():
                return True
    return False


def unpadded(padded: Tensor, shape: Sequence[int], left: bool) -> Tensor | None:
    """Return a view of `padded` in that `shape`, without its padding, if it is large enough."""
    return padded[_record_in(padded, shape, left)] if _can_hold(padded, shape) else None


def _can_hold(padded: Tensor, shape: Sequence[int]) -> bool:
    return padded.dim() == len(shape) and all(map(operator.ge, padded.shape, shape))


def _record_in(padded: Tensor, shape: Sequence[int], left: bool) -> tuple[slice, ...]:
    """Return where a record lies if it is padded on the `left`, or else on the right."""
    sizes = zip(padded.shape, shape, strict=True)
    return tuple(slice(a - b, a) if left else slice(b) for a, b in sizes)


def _alike(padded: Tensor, alone: Tensor, left: bool) -> float:
    """Return the share of a record's values that are the same with that padding."""
    return float(
        (padded[_record_in(padded, alone.shape, left)] == alone).float().mean().nan_to_num(0)
    )


def _is_padded(padded: Tensor, alone: Tensor, left: bool) -> bool:
    """Tell whether that side is padding. Labels that are drawn at random show it by its values."""
    if padded.shape == alone.shape:
        return True
    if not _can_hold(padded, alone.shape):
        return False
    beyond = torch.ones_like(padded, dtype=torch.bool)
    beyond[_record_in(padded, alone.shape, left)] = False
    rest = padded[beyond]
    return _alike(padded, alone, left) >= _ALIKE or (len(rest) > 1 and len(rest.unique()) == 1)


def _repeated(record: Tensor, layout: RecordLayout, times: int) -> Tensor:
    if layout.interleaved:
        return record.repeat_interleave(times, layout.axis)
    return torch.cat([record] * times, layout.axis)
