"""Reads off a model how its parameters lie on the ranks."""

import math
import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from fsdp_dp import torch_compat
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.parallel.ddp import replicas_of
from fsdp_dp.parallel.fsdp import fsdp_modules
from fsdp_dp.parallel.gather import BY_ROWS, rows_per_shard
from fsdp_dp.parallel.ranks import Axis, Ranks, communication_device
from fsdp_dp.precision.dtypes import narrowed


@dataclass(frozen=True)
class Slice:
    """This rank's part of a parameter: a range of its elements in row-major order."""

    name: str
    parameter: nn.Parameter
    block: nn.Module | None  # the FSDP2 module that it is gathered with, if it is sharded
    start: int
    size: int
    padded_size: int  # the same on all ranks, whereas the last ranks' `size` may be less, or zero

    def as_gradient(self, values: Tensor) -> Tensor:
        """Return this slice's flat, padded `values` as a tensor that can be the `grad`."""
        whole: Any = self.parameter
        local = whole if self.block is None else torch_compat.local_shard(whole)
        gradient = (values if self.size == self.padded_size else values[: self.size]).view_as(local)
        if gradient.dtype != local.dtype:
            gradient = narrowed(gradient, local.dtype)
        if not local.is_contiguous():  # fused optimizers need the parameter's memory format
            gradient = gradient.new_empty_strided(local.shape, local.stride()).copy_(gradient)
        return gradient if self.block is None else torch_compat.sharded_like(whole, gradient)


class Layout:
    """The ranks that train `model`, and this rank's slice of each parameter."""

    def __init__(self, model: nn.Module) -> None:
        _refuse_other_wrappers(model)
        self._blocks = list(fsdp_modules(model))
        self.reshard()  # a forward without a backward leaves the root's parameters gathered
        self.ranks = _ranks_of(model)
        blocks = _blocks_by_parameter(model, None, {})
        self.slices = [
            _slice_of(name, parameter, blocks[parameter], self.ranks.shards)
            for name, parameter in model.named_parameters()
        ]
        self.parameter_ids = {id(piece.parameter) for piece in self.slices}
        # The modules on whose call FSDP2 puts other parameter objects in place.
        self.gathering_modules = [m for m in model.modules() if isinstance(m, FSDPModule)]

    @property
    def sharded(self) -> bool:
        return bool(self._blocks)

    def layers_gathered_with(self, model: nn.Module) -> list[nn.Module]:
        """Return the modules inside `model` that hold sharded parameters, and lie in no block."""
        ids = {id(piece.parameter) for piece in self.slices if piece.block is model}
        inner = (module for module in model.modules() if module is not model)
        return [m for m in inner if not ids.isdisjoint(map(id, m.parameters(recurse=False)))]

    def keeping_prefetch_order(self) -> AbstractContextManager[None]:
        """Return a context for a backward after which another is to follow."""
        return torch_compat.prefetch_order_kept(self._blocks)

    def share_parameters_missing_from(self, earlier: "Layout") -> None:
        """Take the first rank's values for new, unsharded parameters, which no wrapper has seen."""
        sizes = {id(piece.parameter): piece.size for piece in earlier.slices}
        for piece in self.slices:
            if piece.block is None and piece.size and sizes.get(id(piece.parameter)) != piece.size:
                self.ranks.broadcast_(piece.parameter)

    def end_pass(self) -> None:
        """Leave FSDP2 ready for a forward, after a forward or backward that has raised."""
        torch_compat.end_fsdp_pass(self._blocks)

    def reshard(self) -> None:
        """Free any gathered parameters, so that the next forward sees the current weights."""
        for block in self._blocks:
            block.reshard()


def _refuse_other_wrappers(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, DistributedDataParallel | nn.DataParallel | FullyShardedDataParallel):
            raise UnsupportedModelError(
                f"{type(module).__name__} combines gradients before they are clipped; "
                "wrap the plain model in fsdp_dp.DPDDP or fsdp_dp.FSDP2Wrapper instead"
            )
        if type(module).__name__.startswith("GradSampleModule"):
            raise UnsupportedModelError(
                "the model is in Opacus' GradSampleModule; pass its to_standard_module()"
            )
        if module is not model and replicas_of(module) is not None:
            raise UnsupportedModelError(
                "DPDDP wraps only a part of the model; wrap the module that make_private gets"
            )


def _ranks_of(model: nn.Module) -> Ranks:
    meshes = {p.device_mesh: n for n, p in model.named_parameters() if isinstance(p, DTensor)}
    if len(meshes) > 1:
        raise UnsupportedModelError(
            f"{' and '.join(meshes.values())} lie on different meshes; shard the model over one"
        )
    if meshes:
        return Ranks.of_mesh(next(iter(meshes)))
    if (replicas := replicas_of(model)) is not None:
        return Ranks(communication_device(model, replicas.group), replicas)
    if dist.is_initialized() and dist.get_world_size() > 1:
        warnings.warn(
            "The model is not wrapped in DPDDP or FSDP2Wrapper, so each rank trains a model of "
            "its own, and the reported ε covers one of them.",
            stacklevel=2,
        )
    return Ranks(next(model.parameters()).device)


def _blocks_by_parameter(
    module: nn.Module, block: nn.Module | None, found: dict[nn.Parameter, nn.Module | None]
) -> dict[nn.Parameter, nn.Module | None]:
    block = module if isinstance(module, FSDPModule) else block
    for parameter in module.parameters(recurse=False):
        found.setdefault(parameter, block)
    for child in module.children():
        _blocks_by_parameter(child, block, found)
    return found


def _slice_of(name: str, parameter: nn.Parameter, block: nn.Module | None, shards: Axis) -> Slice:
    if not isinstance(parameter, DTensor):
        return Slice(name, parameter, None, 0, parameter.numel(), parameter.numel())
    if block is None or parameter.placements not in BY_ROWS:
        raise UnsupportedModelError(
            f"{name} is placed as {parameter.placements}; only FSDP2's sharding along the first "
            "dimension is supported, so drop tensor parallelism and shard_placement_fn"
        )
    padded = rows_per_shard(len(parameter), shards.size) * math.prod(parameter.shape[1:])
    start = min(shards.index * padded, parameter.numel())
    return Slice(name, parameter, block, start, min(padded, parameter.numel() - start), padded)
