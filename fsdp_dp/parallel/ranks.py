"""The set of ranks that train one model, and the small messages between them."""

import atexit
import functools
import hashlib
import os
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fsdp_dp.parallel import messages
from fsdp_dp.precision import quantized


@dataclass(frozen=True)
class Axis:
    """One direction of the grid of ranks. Without a group it is this rank alone."""

    group: dist.ProcessGroup | None = None

    @functools.cached_property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    @functools.cached_property
    def index(self) -> int:
        return 0 if self.group is None else self.group.rank()


@dataclass(frozen=True)
class Ranks:
    """A grid of `replicas` copies of the model, each split over `shards` ranks.

    One process is 1 × 1, DP-DDP is n × 1, FSDP2 is 1 × n and HSDP is anything between.
    """

    device: torch.device
    replicas: Axis = Axis()
    shards: Axis = Axis()

    @classmethod
    def of_mesh(cls, mesh: DeviceMesh) -> "Ranks":
        if mesh.ndim > 2:
            raise ValueError(
                f"mesh must have one dimension (FSDP2) or two (HSDP), got {mesh.ndim}; "
                "slice out its data-parallel dimensions"
            )
        replicas = Axis(mesh.get_group(0)) if mesh.ndim == 2 else Axis()
        return cls(current_device(mesh.device_type), replicas, Axis(mesh.get_group(mesh.ndim - 1)))

    @functools.cached_property
    def size(self) -> int:
        return self.replicas.size * self.shards.size

    @functools.cached_property
    def index(self) -> int:
        return self.replicas.index * self.shards.size + self.shards.index

    @functools.cached_property
    def groups(self) -> list[dist.ProcessGroup]:
        """The groups over which a collective must run, in turn, to span all ranks."""
        axes = (self.shards, self.replicas)
        groups = [axis.group for axis in axes if axis.group is not None and axis.size > 1]
        if groups:
            _pause_at_exit()
        return groups

    def broadcast_(self, tensor: Tensor) -> None:
        """Overwrite `tensor`, on whichever device it lies, with the first rank's."""
        if not self.groups:
            return
        staged = tensor.detach().to(self.device).contiguous()
        for group in self.groups:
            dist.broadcast(staged.view(-1).view(torch.uint8), group=group, group_src=0)
        tensor.detach().copy_(staged)

    def first_ranks_bytes(self, message: bytes) -> bytes:
        """Return the first rank's `message`, which must be equally long on all ranks.

        It may be a secret, so it never passes through a store, and this may wait for the device.
        """
        tensor = torch.tensor(list(message), dtype=torch.uint8)
        self.broadcast_(tensor)
        return bytes(tensor.tolist())

    # The messages below pass between the hosts, and none of them waits for the device.

    def first_ranks_number(self, number: float) -> float:
        """Return the first rank's `number`, which other processors may have rounded otherwise."""
        return self.sum_on_hosts(number if self.index == 0 else 0)[0]

    def first_text(self, text: str | None) -> str:
        """Return the `text` of the first rank that has one."""
        encoded = (text or "").encode()
        lengths = self.count_on_hosts(*(len(encoded) * (i == self.index) for i in range(self.size)))
        first = next(index for index, length in enumerate(lengths) if length)
        own = encoded if first == self.index else bytes(lengths[first])
        return bytes(self.count_on_hosts(*own)).decode()

    def sum_on_hosts(self, *values: float) -> list[float]:
        """Return the float64 sum of each value over all ranks, with the same bits on every rank."""
        sums = [float(value) for value in values]
        for group in self.groups:
            sums = messages.all_reduce(sums, "sum", group)
        return sums

    def count_on_hosts(self, *counts: int) -> list[int]:
        """Return the sum of each count over all ranks."""
        sums: list[float] = list(counts)
        for group in self.groups:
            sums = list(map(int, messages.all_reduce(sums, "count", group)))
        return list(map(int, sums))

    def differs(self, message: bytes) -> list[bool]:
        """Tell every rank, for each byte of `message`, whether any two ranks disagree on it."""
        extremes: list[float] = [*message, *(-byte for byte in message)]
        for group in self.groups:
            extremes = messages.all_reduce(extremes, "max", group)
        return [extremes[i] != -extremes[len(message) + i] for i in range(len(message))]

    def most_among_shards(self, *counts: int) -> list[int]:
        """Return the largest of each count among the ranks that must run each pass together."""
        if self.shards.group is None or self.shards.size == 1:
            return list(counts)
        return [int(most) for most in messages.all_reduce(counts, "max", self.shards.group)]


def current_device(device_type: str) -> torch.device:
    """Return this process's device of the given type."""
    if device_type == "cpu":
        return torch.device("cpu")
    return torch.device(device_type, torch.get_device_module(device_type).current_device())


def communication_device(
    model: nn.Module, group: dist.ProcessGroup | None, prefer_gpu: bool = False
) -> torch.device:
    """Return the device on which `group` can exchange the model's tensors."""
    for parameter in model.parameters():
        if parameter.device.type not in ("cpu", "meta"):
            return parameter.device
    back_ends = messages.back_ends(group)
    if "cpu" not in back_ends and "cuda" not in back_ends:  # another accelerator's alone
        return current_device(next(iter(back_ends)))
    has_nccl = back_ends.get("cuda") == dist.Backend.NCCL and torch.cuda.is_available()
    if not has_nccl or ("cpu" in back_ends and not prefer_gpu):
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ and not torch.cuda.is_initialized():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))  # else all ranks would take GPU 0
    return current_device("cuda")


def require_process_group(wrapper: str) -> None:
    """Raise unless `torch.distributed` is set up."""
    if not dist.is_initialized():
        raise RuntimeError(
            f"{wrapper} needs a process group: start the script with torchrun and call "
            "torch.distributed.init_process_group() first. On one process, pass the plain module "
            "to make_private"
        )


def adopt_first_ranks_state(model: nn.Module, ranks: Ranks) -> None:
    """Overwrite the model's parameters and buffers with the first rank's.

    The other ranks may hold them on the meta device, as transformers leaves them to save memory.
    """
    state = [*model.named_parameters(), *model.named_buffers(), *quantized.scales(model)]
    outline = [(name, tuple(t.shape), t.dtype) for name, t in state]
    require_agreement(ranks, {"the model's parameters and buffers": outline})
    blank = ranks.first_ranks_bytes(bytes(tensor.is_meta for _, tensor in state))
    pairs = [(tensor, bool(is_blank)) for (_, tensor), is_blank in zip(state, blank, strict=True)]
    fits = all(tensor.is_meta for tensor, is_blank in pairs if is_blank)
    require_agreement(ranks, {"which tensors are on the meta device": fits})
    for tensor, is_blank in pairs:
        if tensor.is_meta and not is_blank:
            allocate_(tensor)
        if not is_blank and tensor.numel():
            ranks.broadcast_(tensor)


def allocate_(tensor: Tensor) -> None:
    """Move a tensor from the meta device to the CPU, in place, so that tied ones stay tied."""
    empty = torch.empty_like(tensor, device="cpu")
    is_parameter = isinstance(tensor, nn.Parameter)
    torch.utils.swap_tensors(
        tensor, nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
    )


def require_agreement(ranks: Ranks, facts: dict[str, object]) -> None:
    """Raise on every rank unless each fact has the same `repr` on all of them."""
    if ranks.size == 1:
        return
    width = 8
    digests = [hashlib.sha256(repr(fact).encode()).digest()[:width] for fact in facts.values()]
    differs = ranks.differs(b"".join(digests))
    disputed = [name for i, name in enumerate(facts) if any(differs[i * width : (i + 1) * width])]
    if disputed:
        raise ValueError(
            f"the ranks disagree about {', '.join(disputed)}; give every rank the same model, "
            "the whole data set and the same privacy settings"
        )


@functools.cache
def _pause_at_exit() -> None:
    """Give gloo's threads time to free the last collective's tensors.

    They need the interpreter for that, and abort the process if it has begun to shut down.
    """
    atexit.register(time.sleep, 0.1)
