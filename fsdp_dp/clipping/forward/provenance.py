"""Knows the batch-independent tensors, and which parameters each comes from."""

import contextlib
import copy
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed.tensor import DTensor

from fsdp_dp import torch_compat
from fsdp_dp.clipping.forward.tables import ByIdentity
from fsdp_dp.clipping.gradients.forms import (
    Lookups,
    Materialized,
    PerExampleGrad,
    PerExampleGrads,
    Product,
    Target,
    in_order,
    materialized,
    matrix,
)
from fsdp_dp.precision.dtypes import wide


@dataclass(frozen=True, eq=False)
class Source:
    """Where tracing ends: at a parameter, or at a tensor that knows its own way to parameters."""

    names: tuple[str, ...]
    edge: Tensor | GradientEdge
    shape: torch.Size
    # Takes gradients of shape (B, *shape). None for a parameter.
    onward: Callable[[Tensor], PerExampleGrads] | None = None
    is_lookup: bool = False  # it comes from rows of a table, behind that lookup's tap

    def parts(self, gradients: Tensor) -> PerExampleGrads:
        if self.onward is not None:
            return self.onward(gradients)
        return [(Target(self.names[0], 0, matrix(self.shape)), Materialized(gradients))]


class ViewLayout(NamedTuple):
    """Where a view's elements lie in its source, were that contiguous."""

    start: int
    strides: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "ViewLayout":
        return cls(0, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def has_strides(self, strides: Sequence[int], shape: Sequence[int]) -> bool:
        return all(a == b or n == 1 for a, b, n in zip(self.strides, strides, shape, strict=True))


class Origin(NamedTuple):
    """How a batch-independent tensor came about. With no sources it is constant, or untraced."""

    sources: tuple[Source, ...] = ()
    view: ViewLayout | None = None  # if it is its one source, or a view or cast of it
    version: int | None = None  # None for the model's own tensors, which training may write to
    trace: "Trace | None" = None  # of a parameter, made once


UNTRACED = Origin()


class Provenance:
    """A table from batch-independent tensors, by identity, to their origins."""

    def __init__(self) -> None:
        self.table = ByIdentity[Origin]()
        self.gradients_expected = False  # whether autograd may now reach a parameter

    @contextlib.contextmanager
    def expecting(self) -> Iterator[None]:
        """Let autograd reach the parameters."""
        before, self.gradients_expected = self.gradients_expected, True
        try:
            yield
        finally:
            self.gradients_expected = before

    def of(self, tensor: Any) -> Origin | None:
        """Return `tensor`'s origin, or None if it may hold something of the examples."""
        if (entry := self.table.entries.get(id(tensor))) is None:
            return None
        origin = entry[0]
        if origin.version is not None and origin.version != torch_compat.version(tensor):
            return None  # a write in place may have brought in anything
        return origin if tensor.requires_grad else UNTRACED

    def trace(self, tensor: Any) -> "Trace | None":
        """Return the way from `tensor` to the trainable parameters that it is a function of."""
        if (entry := self.table.entries.get(id(tensor))) is None or not tensor.requires_grad:
            return None
        if entry[0].trace is not None:
            return entry[0].trace
        origin = self.of(tensor)
        return Trace(self, origin, tensor) if origin and origin.sources else None

    def add(
        self,
        tensor: Tensor,
        sources: tuple[Source, ...] = (),
        view: ViewLayout | None = None,
        *,
        lasting: bool = False,
    ) -> None:
        version = None if lasting else torch_compat.version(tensor)
        self._enter(tensor, Origin(sources, view, version))

    def add_parameter(self, name: str, parameter: Tensor) -> None:
        """Take note of a trainable parameter, at which tracing ends."""
        source = Source((name,), parameter, parameter.shape)
        origin = Origin((source,), ViewLayout.whole(source.shape))
        self._enter(parameter, origin._replace(trace=Trace(self, origin, parameter)))

    def add_source(
        self,
        tensor: Tensor,
        names: tuple[str, ...],
        onward: Callable[[Tensor], PerExampleGrads],
        lookup: bool,
    ) -> None:
        source = Source(names, get_gradient_edge(tensor), tensor.shape, onward, lookup)
        self.add(tensor, (source,), ViewLayout.whole(tensor.shape))

    def carry(self, before: Tensor, after: Tensor) -> None:
        """Let `after`, which has `before`'s values, be traced without the graph between them."""
        if after.requires_grad and (trace := self.trace(before)):
            self.add_source(
                after, trace.names, lambda g: trace.parts(Materialized(g)), trace.is_lookup
            )

    def joint_sources(self, operands: Sequence[Tensor]) -> tuple[Source, ...]:
        """Return the sources of a function of batch-independent tensors, if it can be traced."""
        sources: dict[Source, None] = {}
        for operand in operands:
            if operand.requires_grad:
                own = (self.table.get(operand) or UNTRACED).sources
                if not own:
                    return ()
                sources.update(dict.fromkeys(own))
        names = [name for source in sources for name in source.names]
        # One source may lie on the way to another of the same parameter, and count twice.
        if len(set(names)) < len(names) or len({source.is_lookup for source in sources}) > 1:
            return ()
        return tuple(sources)

    def _enter(self, tensor: Tensor, origin: Origin) -> None:
        # `Module.to` refuses a sharded parameter to which there is a weak reference.
        if origin.version is None and isinstance(tensor, DTensor):
            self.table.hold(tensor, origin)
        else:
            self.table.put(tensor, origin)


class Trace:
    """Turns per-example gradients for a batch-independent tensor into those for its parameters."""

    def __init__(self, provenance: Provenance, origin: Origin, tensor: Tensor) -> None:
        self._provenance, self._sources, self._view = provenance, origin.sources, origin.view
        self._dtype = tensor.dtype
        self._edge: Any = None if origin.view else get_gradient_edge(tensor)
        self.shape = tensor.shape
        self.names = tuple(name for source in origin.sources for name in source.names)
        self.is_lookup = origin.sources[0].is_lookup
        self.is_view = origin.view is not None
        self.is_parameter = tensor is origin.sources[0].edge
        self.memo: dict[Hashable, Any] = {}  # what rules work out once for a parameter

    def entry(self, index: int) -> "Trace":
        """Return the trace of `tensor[index]`, for a view."""
        assert self._view is not None
        start, strides = self._view
        entry = copy.copy(self)
        entry._view = ViewLayout(start + index * strides[0], strides[1:])
        entry.shape = self.shape[1:]
        entry.is_parameter, entry.memo = False, {}
        return entry

    def parts(self, part: PerExampleGrad, interleaved: int = 1) -> PerExampleGrads:
        """Return the parts for the parameters, given the `part` for the tensor.

        The part's columns may be `interleaved`; see `in_order`.
        """
        if self.is_parameter:
            return [(Target(self.names[0], 0, matrix(self.shape), interleaved), part)]
        view, shape, source = self._view, self.shape, self._sources[0]
        if view and source.onward is None:
            if view.has_strides(ViewLayout.whole(shape).strides, shape):
                return [(Target(source.names[0], view.start, matrix(shape), interleaved), part)]
            transposed = len(shape) == 2 and view.has_strides((1, shape[0]), shape)
            if transposed and isinstance(part, Product):
                target = Target(source.names[0], view.start, (shape[1], shape[0]))
                return [(target, part.transposed())]
        if isinstance(part, Lookups):
            part = Lookups.merged([part])
        gradients = in_order(materialized(part, matrix(shape)), interleaved)
        gradients = gradients.reshape(len(gradients), *shape)
        if view is None:
            return self._pulled_back(gradients)
        if shape == source.shape and view == ViewLayout.whole(shape):
            return source.parts(gradients)
        whole = gradients.new_zeros(len(gradients), *source.shape)
        strides = (source.shape.numel(), *view.strides)
        whole.as_strided(gradients.shape, strides, view.start).copy_(gradients)
        return source.parts(whole)

    def _pulled_back(self, gradients: Tensor) -> PerExampleGrads:
        def pull(gradient: Tensor) -> tuple[Tensor, ...]:
            edges: Any = [source.edge for source in self._sources]
            found = torch.autograd.grad(
                [self._edge],
                edges,
                [gradient],
                retain_graph=True,
                allow_unused=True,
            )
            pairs = zip(self._sources, found, strict=True)
            return tuple(gradient.new_zeros(s.shape) if g is None else g for s, g in pairs)

        gradients = gradients.to(self._dtype)
        with self._provenance.expecting():
            pulled = torch_compat.map_over_rows(pull, gradients)
        for source, values in zip(self._sources, pulled, strict=True):
            yield from source.parts(values.to(wide(values.dtype), copy=True))
