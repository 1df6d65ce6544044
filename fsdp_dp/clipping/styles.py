"""Clipping styles: how an example's norms become its clip factors.

In every style one example's clipped gradient has a norm of at most `bound`, over all parameters.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, ClassVar

from torch import Tensor

# Automatic clipping adds this to each norm, as Bu et al. do in "Automatic Clipping" (2023).
_STABILITY = 0.01


@dataclass(frozen=True, eq=False)
class Group:
    """Parameters whose gradients are measured as one."""

    names: Sequence[str]
    bound: float


@dataclass
class ClippingStyle:
    """Turns norms into clip factors. By default one bound covers all parameters together."""

    bound: float
    # The bytes for records under activation checkpointing, if given. See Note [Two passes].
    memory: float | None = field(default=None, kw_only=True)
    by_group: ClassVar[bool] = False  # whether a group's factors need only that group's norms

    def groups(self, trainable: Sequence[str]) -> list[Group]:
        return [Group(trainable, self.bound)]

    def factors(self, norms: Tensor, bounds: Tensor | float) -> Tensor:
        return (bounds / norms).clamp_(max=1)

    def negligible(self, groups: Sequence[Group]) -> float:
        """Return a norm below which the factors hardly change."""
        return min([_STABILITY, *(group.bound for group in groups)]) / 1000

    def votes(self, norms: Tensor) -> Tensor | None:
        """Return what each example adds, at most ±½, to a statistic of the norms, if any."""
        return None

    def adapt(self, mean_vote: float) -> None:
        """Take in a step's noised votes, over the expected batch size."""

    def rescale(self, bound: float) -> None:
        """Change the bound over all parameters. Those of the groups keep their proportions."""
        self.bound = bound


@dataclass
class Flat(ClippingStyle):
    """Each gradient that is longer than the bound is clipped to it."""


@dataclass
class Automatic(ClippingStyle):
    """Every gradient is normalised to just under the bound."""

    def factors(self, norms: Tensor, bounds: Tensor | float) -> Tensor:
        return bounds / (norms + _STABILITY)


@dataclass
class Adaptive(ClippingStyle):
    """The bound follows a quantile of the norms (Andrew et al., 2021)."""

    quantile: float
    learning_rate: float
    lowest: float
    highest: float

    def votes(self, norms: Tensor) -> Tensor:
        return ((norms <= self.bound).float() - 0.5).where(norms.isfinite(), 0)

    def adapt(self, mean_vote: float) -> None:
        change = -self.learning_rate * (mean_vote + 0.5 - self.quantile)
        self.bound = min(max(self.bound * math.exp(min(change, 700)), self.lowest), self.highest)


@dataclass
class PerLayer(ClippingStyle):
    """A bound for each parameter: its own in `bounds`, or else an equal share of `bound`."""

    bounds: dict[str, float] | None = None
    by_group: ClassVar[bool] = True

    def groups(self, trainable: Sequence[str]) -> list[Group]:
        if self.bounds is None:
            return [Group((name,), self.bound / math.sqrt(len(trainable))) for name in trainable]
        if missing := [name for name in trainable if name not in self.bounds]:
            raise ValueError(
                f"{missing[0]} was frozen at make_private, so max_grad_norm has no bound for it; "
                "call make_private again, or give one number for all layers"
            )
        return [Group((name,), self.bounds[name]) for name in trainable]

    def rescale(self, bound: float) -> None:
        self.bound, self.bounds = bound, self.bounds and _rescaled(self.bounds, bound)


@dataclass
class PerBlock(ClippingStyle):
    """An equal share of `bound` for each block, for what comes before them, and for the rest.

    `blocks` holds the prefixes of the blocks' names, and `before` the names before the first.
    """

    blocks: tuple[str, ...]
    before: tuple[str, ...]
    by_group: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._group_of = dict.fromkeys(self.before, "before")

    def groups(self, trainable: Sequence[str]) -> list[Group]:
        members: dict[str, list[str]] = {}
        for name in trainable:
            if name not in self._group_of:
                self._group_of[name] = next(filter(name.startswith, self.blocks), "rest")
            members.setdefault(self._group_of[name], []).append(name)
        return [Group(names, self.bound / math.sqrt(len(members))) for names in members.values()]


@dataclass
class PerGroup(ClippingStyle):
    """A bound for each tuple of patterns. A parameter joins the first group that matches it."""

    bounds: dict[tuple[str, ...], float]
    by_group: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._patterns_of: dict[str, tuple[str, ...]] = {}

    def groups(self, trainable: Sequence[str]) -> list[Group]:
        members: dict[tuple[str, ...], list[str]] = {}
        for name in trainable:
            if name not in self._patterns_of:
                if (patterns := self.first_match(name)) is None:
                    raise ValueError(
                        f"no key of max_grad_norm matches {name}; add one for it, or '*' for all "
                        "that the others leave"
                    )
                self._patterns_of[name] = patterns
            members.setdefault(self._patterns_of[name], []).append(name)
        return [Group(names, self.bounds[patterns]) for patterns, names in members.items()]

    def rescale(self, bound: float) -> None:
        self.bound, self.bounds = bound, _rescaled(self.bounds, bound)

    def first_match(self, name: str) -> tuple[str, ...] | None:
        for patterns in self.bounds:
            if any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns):
                return patterns
        return None


def _rescaled(bounds: dict[Any, float], total: float) -> dict[Any, float]:
    factor = total / math.hypot(*bounds.values())
    return {key: bound * factor for key, bound in bounds.items()}
