"""Turns the clipping arguments of `make_private` into a style."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from fsdp_dp import check
from fsdp_dp.clipping.styles import (
    Adaptive,
    Automatic,
    ClippingStyle,
    Flat,
    PerBlock,
    PerGroup,
    PerLayer,
)
from fsdp_dp.parallel.blocks import block_prefixes

STYLES = ("flat", "per_block", "per_layer", "per_group", "automatic", "adaptive")

Bounds = float | Sequence[float] | Mapping[Any, float]

# The bound stays where its square, and the noise, are ordinary fp32 numbers.
_LOWEST, _HIGHEST = 1e-12, 1e12


def choose_style(
    model: nn.Module,
    clipping: str,
    bounds: Bounds,
    adaptive: Mapping[str, float | None],
    memory: float | str | None = None,
) -> ClippingStyle:
    """`adaptive` holds the arguments for adaptive clipping, None where they were not given."""
    style = _style(model, clipping, bounds, adaptive)
    style.memory = None if memory is None else check.in_bytes("clipping_memory", memory)
    return style


def _style(
    model: nn.Module, clipping: str, bounds: Bounds, adaptive: Mapping[str, float | None]
) -> ClippingStyle:
    check.choice("clipping", clipping, STYLES)
    given = {name: value for name, value in adaptive.items() if value is not None}
    if given and clipping != "adaptive":
        raise ValueError(f"{next(iter(given))} needs clipping='adaptive', got {clipping!r}")
    trainable = [name for name, p in model.named_parameters() if p.requires_grad]
    if clipping == "per_group":
        return _per_group(model, bounds, trainable)
    if clipping == "per_layer" and isinstance(bounds, list | tuple):
        if len(bounds) != len(trainable):
            raise ValueError(
                f"max_grad_norm has {len(bounds)} bounds for {len(trainable)} trainable "
                "parameters; give one for each, in the model's order, or one number for all"
            )
        values = [check.positive("each bound in max_grad_norm", bound) for bound in bounds]
        return PerLayer(math.hypot(*values), dict(zip(trainable, values, strict=True)))
    if isinstance(bounds, list | tuple | Mapping):
        wanted = "per_group" if isinstance(bounds, Mapping) else "per_layer"
        raise ValueError(
            f"a {type(bounds).__name__} for max_grad_norm needs clipping={wanted!r}, "
            f"got {clipping!r}"
        )
    bound = check.positive("max_grad_norm", bounds)
    if clipping == "adaptive":
        return _adaptive(bound, given)
    if clipping == "per_block":
        return _per_block(model, bound)
    return {"flat": Flat, "automatic": Automatic, "per_layer": PerLayer}[clipping](bound)


def _per_block(model: nn.Module, bound: float) -> PerBlock:
    names, blocks = [name for name, _ in model.named_parameters()], block_prefixes(model)
    if not any(name.startswith(blocks) for name in names):
        raise ValueError(
            "clipping='per_block' finds no blocks, which are the entries of a ModuleList or a "
            "Sequential; name the groups yourself, with clipping='per_group'"
        )
    before = itertools.takewhile(lambda name: not name.startswith(blocks), names)
    return PerBlock(bound, blocks, tuple(before))


def _per_group(model: nn.Module, bounds: Bounds, trainable: list[str]) -> PerGroup:
    if not isinstance(bounds, Mapping) or not bounds:
        raise ValueError(
            "clipping='per_group' takes a dict from name patterns to bounds as max_grad_norm, "
            f"such as {{'encoder': 1.0, '*': 0.5}}, got {bounds!r}"
        )
    checked = {}
    for key, bound in bounds.items():
        patterns = key if isinstance(key, tuple) else (key,)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise ValueError(f"max_grad_norm's keys are names or tuples of names, got {key!r}")
        checked[patterns] = check.positive(f"max_grad_norm[{key!r}]", bound)
    style = PerGroup(math.hypot(*checked.values()), checked)
    used = {style.first_match(name) for name, _ in model.named_parameters()}
    if idle := [patterns for patterns in checked if patterns not in used]:
        raise ValueError(
            f"max_grad_norm's key {', '.join(map(repr, idle[0]))} matches no parameter that an "
            "earlier key does not; use the names in model.named_parameters()"
        )
    style.groups(trainable)
    return style


def _adaptive(bound: float, given: Mapping[str, float]) -> Adaptive:
    def read(name: str, default: float, checked: Any = check.positive) -> float:
        return checked(name, given.get(name, default))

    lowest = read("min_clipbound", min(bound, _LOWEST))
    highest = read("max_clipbound", max(bound, _HIGHEST))
    if not lowest <= bound <= highest:
        raise ValueError(
            f"max_grad_norm = {bound} must lie between min_clipbound = {lowest} and "
            f"max_clipbound = {highest}"
        )
    read("unclipped_num_std", 0.0, check.non_negative)
    quantile = read("target_unclipped_quantile", 0.5, check.probability)
    return Adaptive(bound, quantile, read("clipbound_learning_rate", 0.2), lowest, highest)
