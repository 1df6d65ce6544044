"""How FSDP2 cuts a tensor, and how to put it together again."""

import math
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from fsdp_dp.trees import map_tensors

# How FSDP2 and HSDP place a parameter.
BY_ROWS = ((Shard(0),), (Replicate(), Shard(0)))

_SLOW_TO_FREE = 2**20  # elements


def rows_per_shard(rows: int, shards: int) -> int:
    """Return how many rows a shard has, but for the last ones, which may have fewer or none."""
    return math.ceil(rows / shards)


def whole(tensor: Tensor) -> Tensor:
    """Return all of `tensor`, detached, on the mesh's device if it has one. All ranks call this.

    `full_tensor()` now and then crashes a rank on gloo, whose threads write the name of their last
    collective to one string without a lock. Only a long name, as its collective has, reallocates.
    """
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    mesh = tensor.device_mesh
    if tensor.placements not in BY_ROWS:
        moved = tensor.to(mesh.device_type)
        assert isinstance(moved, DTensor)
        return moved.full_tensor()
    group, local = mesh.get_group(mesh.ndim - 1), tensor.to_local().to(mesh.device_type)
    rows = rows_per_shard(len(tensor), group.size())
    parts = local.new_zeros(group.size(), rows, *tensor.shape[1:])
    parts[group.rank(), : len(local)] = local
    work: Any = dist.all_gather(list(parts), parts[group.rank()].clone(), group, async_op=True)
    work.wait()
    if parts.is_cpu and parts.numel() > _SLOW_TO_FREE:
        # Let gloo's thread drop `work` before this one does. Were it still freeing the buffers as
        # Python exits, it would abort the process.
        time.sleep(0.005)
    return parts.flatten(0, 1)[: len(tensor)]


def wholes(tree: Any, keep: bool) -> Any:
    """Return `tree` with its sharded tensors whole, on the CPU of the ranks that `keep` them.

    A tensor that occurs twice, as a tied weight does, stays one.
    """
    done: dict[int, Tensor] = {}

    def gathered(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor.detach()
        if id(tensor) not in done:
            full = whole(tensor)
            done[id(tensor)] = full.cpu() if keep else torch.empty(0)
        return done[id(tensor)]

    return map_tensors(gathered, tree)
