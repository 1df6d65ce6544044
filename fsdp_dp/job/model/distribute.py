"""Spreads the model over the ranks. Of a pretrained one, each reads only its own slices."""

import ctypes
import mmap
import os
import sys
from collections import Counter
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import DTensor

from fsdp_dp import DPDDP, FSDP2Wrapper
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.schema import Config
from fsdp_dp.parallel.gather import rows_per_shard
from fsdp_dp.precision.models import store_in


def distribute(module: nn.Module, config: Config, device: torch.device) -> None:
    """Wrap `module` as the config says. A pretrained one must be the same on all ranks."""
    parallel, precision, mesh = config.parallel, config.precision.setting(), None
    if parallel.strategy == "hsdp":
        size = dist.get_world_size()
        shards = parallel.shard_count(size, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
        mesh = init_device_mesh(device.type, (size // shards, shards))
    offload = CPUOffloadPolicy(device.type == "cuda") if parallel.cpu_offload else None

    def shard() -> None:
        FSDP2Wrapper(module, precision=precision, mesh=mesh, offload_policy=offload)

    try:
        if parallel.strategy == "ddp":
            store_in(torch.float32, module, ())
            DPDDP(module.to(device), precision=precision)
        elif config.model.quantization:  # each rank has quantized the whole, and keeps a slice
            store_in(torch.float32, module, ())
            shard()
        elif config.model.pretrained:
            _load_slices(module, shard, device, torch.device("cpu") if offload else device)
        else:
            shard()
    except ValueError as error:
        raise JobError(str(error)) from None


@torch.no_grad()
def _load_slices(
    module: nn.Module, shard: Callable[[], None], device: torch.device, home: torch.device
) -> None:
    """Move the weights to the meta device, `shard` them, and fill each slice on `home`."""
    sources = {name: parameter.data for name, parameter in module.named_parameters()}
    starts = Counter(source.data_ptr() for source in sources.values())
    for parameter in module.parameters():  # in place, so that tied ones stay tied
        blank = torch.empty(parameter.shape, device="meta")
        torch.utils.swap_tensors(parameter, nn.Parameter(blank, parameter.requires_grad))
    shard()
    buffers = [(m, *entry) for m in module.modules() for entry in m.named_buffers(recurse=False)]
    module.to_empty(device=home)
    for owner, name, buffer in buffers:
        setattr(owner, name, buffer.to(device))
    for name, parameter in module.named_parameters():
        assert isinstance(parameter, DTensor)
        source, local, mesh = sources.pop(name), parameter.to_local(), parameter.device_mesh
        first = rows_per_shard(len(source), mesh.size(-1)) * mesh.get_local_rank(mesh.ndim - 1)
        local.copy_(source[first : first + len(local)])
        if starts[source.data_ptr()] == 1:
            _give_back_pages(source)


def _give_back_pages(tensor: Tensor) -> None:
    """Unmap what was read of a tensor that is done with. Its file stays mapped for the others."""
    if sys.platform == "linux" and tensor.is_contiguous():
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if length > 0:
            advise = ctypes.CDLL(None).madvise
            advise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
