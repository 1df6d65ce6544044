"""Reads a reduction of the whole batch as terms and weights, and adds those up by example."""

import functools
import inspect
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_dp.clipping.forward.operations import LISTS
from fsdp_dp.clipping.forward.routing import Route
from fsdp_dp.documents import Documents, document_sums, token_axis
from fsdp_dp.operations import named
from fsdp_dp.precision.dtypes import wide, widen

_SUMS, _MEANS, _COUNTS = named("sum"), named("mean"), named("count_nonzero")
LINEAR = _SUMS | _MEANS
_NAN_MEANS = named("nanmean")
_WITHOUT_NAN = _NAN_MEANS | named("nansum")
ALONG_AXES = LINEAR | _COUNTS | _WITHOUT_NAN
NORMS = named("norm") | {torch.linalg.norm, torch.linalg.vector_norm}
DOTS = named("dot")
LOSSES = frozenset(
    function
    for name, function in vars(F).items()
    if name.endswith(("_loss", "_with_logits", "cross_entropy", "kl_div"))
)
REDUCTIONS = ALONG_AXES | NORMS | DOTS | LOSSES

_signature = functools.cache(inspect.signature)


class Terms(NamedTuple):
    """The sum of `values` over that of `weights`, which have their shape. None stands for 1."""

    values: Tensor
    weights: Tensor | float | None


def reduced_axes(args: Sequence[Any], kwargs: dict[str, Any]) -> set[int]:
    """Return the axes that one of `ALONG_AXES` removes."""
    if kwargs.get("keepdim") or (len(args) > 2 and args[2]):
        return set()
    axes = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
    dimensions = max(args[0].dim(), 1)
    if axes is not None and not isinstance(axes, LISTS):
        return {int(axes) % dimensions}
    return {int(axis) % dimensions for axis in axes or range(dimensions)}


def is_euclidean(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Tell whether one of `NORMS` gives the root of the sum of all squares."""
    order = args[1] if len(args) > 1 else kwargs.get("p", kwargs.get("ord"))
    if func is torch.linalg.norm and order == 2 and args[0].dim() == 2:  # the spectral norm
        return False
    return len(args) < 3 and kwargs.get("dim") is None and order in (None, 2, "fro")


def terms_of(func: Any, values: Tensor, *others: Any) -> Terms:
    """Return the terms of a reduction that is no loss. Those of a norm are the squares."""
    if func in DOTS:
        return Terms(values * others[0], None)
    if func in NORMS:
        return Terms(widen(values).square(), None)
    if func in _WITHOUT_NAN:
        missing = values.isnan()
        return Terms(values.masked_fill(missing, 0), ~missing if func in _NAN_MEANS else None)
    if func in _COUNTS:
        return Terms(values != 0, None)
    return Terms(values, 1.0 if func in _MEANS else None)


class LossCall:
    """A call of one of `LOSSES`."""

    def __init__(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._func, self._given = func, _signature(func).bind(*args, **kwargs).arguments
        self.reduction = self._given.pop("reduction", "mean")
        mean, reduce = self._given.pop("size_average", None), self._given.pop("reduce", None)
        if mean is not None or reduce is not None:  # the older spelling, which torch prefers
            self.reduction = "none" if reduce is False else "sum" if mean is False else "mean"
        classes = func.__name__ in ("cross_entropy", "nll_loss", "linear_cross_entropy")
        self._has_labels = classes and not self._given["target"].is_floating_point()
        # Whether autograd saves the same tensors for the terms as for their reduction.
        self.saves_alike = (
            func is F.cross_entropy and self._has_labels and not self._given.get("label_smoothing")
        )

    def terms(self) -> Terms:
        func, given = self._func, self._given
        first, *rest = list(given)[:2]
        options = {name: value for name, value in given.items() if name not in (first, *rest)}
        values = func(*(given[name] for name in (first, *rest)), **options, reduction="none")
        weight = given.get("weight")
        if self.reduction == "sum":
            return Terms(values, None)
        if self.reduction == "batchmean":
            return Terms(values, 1 / max(values.shape[1:].numel(), 1))
        if self._has_labels:
            ignored = given.get("ignore_index")
            counts = given["target"] != (-100 if ignored is None else ignored)
            if weight is None:
                return Terms(values, counts)
            return Terms(
                values, F.embedding(given["target"] * counts, weight[:, None])[..., 0] * counts
            )
        if func is F.ctc_loss:
            lengths = torch.as_tensor(given["target_lengths"]).to(values.device)
            return Terms(values / lengths.clamp(min=1), 1.0)
        if func in (F.mse_loss, F.l1_loss) and weight is not None:
            return Terms(values, weight)
        return Terms(values, 1.0)


def reduced(terms: Terms) -> Tensor:
    """Return the value for the whole batch."""
    values, weights = terms
    total = values.sum(dtype=wide(values.dtype))
    if isinstance(weights, Tensor):
        total = total / weights.sum(dtype=total.dtype)
    elif weights is not None:
        total = total / (weights * values.numel())
    return total.to(values.dtype)


class OwnersKind(NamedTuple):
    """What of `Owners` stays the same from batch to batch."""

    axis: int
    flat: bool
    interleaved: bool
    routed: bool
    staged: bool
    packed: bool


class Readings(NamedTuple):
    """The ways in which the rows of one reduction may belong to the examples."""

    key: Hashable
    shape: torch.Size
    kinds: list[OwnersKind]


class Owners(NamedTuple):
    """Whose each element of a tensor is."""

    examples: int
    axis: int = 0
    flat: bool = False  # that axis has several rows for each example
    interleaved: bool = False  # it is (T · B), and not (B · T)
    route: Route | None = None  # to that axis, if the data has picked the rows
    staged: bool = False  # the elements are those of an earlier reduction's operand
    documents: Documents | None = None  # if the axis, or the route's, runs over their tokens

    @property
    def kind(self) -> OwnersKind:
        routed, packed = self.route is not None, self.documents is not None
        return OwnersKind(self.axis, self.flat, self.interleaved, routed, self.staged, packed)

    def reduced(self, terms: Terms) -> Tensor:
        """Return the value for each example alone, which is zero where the divisor is."""
        values, weights = terms
        sums = self.sums(values)
        if weights is None:
            return sums
        if isinstance(weights, Tensor):
            return quotient(sums, self.sums(weights))
        if self.route is None and self.documents is None:
            return sums / (weights * max(values.numel() // self.examples, 1))
        return quotient(sums, self.sums(sums.new_full((), weights).expand(values.shape)))

    def sums(self, values: Tensor) -> Tensor:
        dtype = wide(values.dtype) if values.is_floating_point() else torch.int64
        if self.route is not None:
            positions, length = self.route
            if self.documents:
                owners = self.documents.owners(positions.device)[positions]
            else:
                each = length // self.examples
                owners = positions % self.examples if self.interleaved else positions // each
            rows = values[..., None].flatten(1).sum(1, dtype=dtype)
            return rows.new_zeros(self.examples).index_add(0, owners, rows)
        if self.documents:
            return document_sums(values.to(dtype), self.documents)
        if self.examples == 1:
            return values.sum(dtype=dtype)[None]
        each = values.shape[self.axis] // self.examples
        sizes = (each, self.examples) if self.interleaved else (self.examples, each)
        values, own = values.unflatten(self.axis, sizes), self.axis + self.interleaved
        return values.sum([axis for axis in range(values.dim()) if axis != own], dtype=dtype)


def quotient(dividend: Any, divisor: Tensor) -> Tensor:
    """Divide, with zero for a result and for its gradient where `divisor` is zero."""
    absent = divisor == 0
    return (dividend / divisor.masked_fill(absent, 1)).masked_fill(absent, 0)


def root(squares: Tensor) -> Tensor:
    """Return the square root, with a gradient of zero at zero, as a norm has."""
    absent = squares == 0
    return squares.masked_fill(absent, 1).sqrt().masked_fill(absent, 0)


class OwnerFinder:
    """Reads the possible owners off shapes. What is ruled out stays so when sizes later coincide.

    Where several readings fit, a check picks one. A wrong one would make the examples seem to mix.
    """

    def __init__(self, batch_first: bool) -> None:
        self.batch_first = batch_first
        self._possible: dict[Hashable, list[OwnersKind]] = {}

    def fitting(self, shape: torch.Size, examples: int, route: Route | None) -> list[Owners]:
        """Return the readings that fit a shape, the likeliest first."""
        if route is not None and (not route.length or route.length % examples):
            route = None
        if examples == 1:
            return [Owners(1, route=route)]
        axes = [] if route else [axis for axis, size in enumerate(shape) if size == examples]
        if not self.batch_first:
            axes.sort(key=lambda axis: axis != 1)
        found = [Owners(examples, axis) for axis in axes]
        if route or (shape and shape[0] % examples == 0 and 0 not in axes):
            orders = not self.batch_first, self.batch_first
            found += [Owners(examples, 0, True, interleaved, route) for interleaved in orders]
        return found

    def fitting_a_row(
        self, shape: torch.Size, documents: Documents, route: Route | None
    ) -> list[Owners]:
        """Like `fitting`, where the examples are packed."""
        examples = documents.count
        if route is not None:
            fits = token_axis((route.length,), documents) is not None
            return [Owners(examples, route=route, documents=documents)] if fits else []
        found = [Owners(examples)] if shape[:1] == (examples,) else []
        if token_axis(shape, documents) is not None:
            found.insert(0, Owners(examples, documents=documents))
        return found

    def narrow(self, key: Hashable, kinds: list[OwnersKind]) -> list[OwnersKind]:
        """Rule out all but these `kinds` for the reduction known by `key`. Return what is left."""
        self._possible[key] = self.left(key, kinds)
        return self._possible[key]

    def left(self, key: Hashable, kinds: list[OwnersKind]) -> list[OwnersKind]:
        """Return the `kinds` that are not ruled out, or all if they all are."""
        return [kind for kind in kinds if kind in self._possible.get(key, ())] or kinds
