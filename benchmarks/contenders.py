"""One training step each without privacy, with fsdp_dp and with Opacus, on the same workload."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import fsdp_dp
from benchmarks.workloads import Workload
from fsdp_dp.parallel.blocks import find_blocks

Step = Callable[[], None]

STRATEGIES = ("fsdp", "ddp", "single")


@dataclass(frozen=True)
class Setting:
    workload: Workload
    strategy: str
    device: torch.device
    bf16: bool = False
    foreach: bool | None = None  # of AdamW

    @property
    def policy(self) -> MixedPrecisionPolicy:
        return MixedPrecisionPolicy(torch.bfloat16 if self.bf16 else None, torch.float32)

    def model(self) -> nn.Module:
        return self.workload.model(self.device)

    def loader(self) -> DataLoader[Any]:
        size, alone = self.workload.examples, self.strategy == "single"
        data = self.workload.data(8 * size * (1 if alone else dist.get_world_size()))
        return DataLoader(data, size, sampler=None if alone else DistributedSampler(data))


def non_private(setting: Setting) -> Step:
    model = setting.model()
    if setting.strategy == "fsdp":
        model = _sharded_by_block(model, setting)
    elif setting.strategy == "ddp":
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return _step(setting, model, _optimizer(model, setting), _plain_criterion, setting.loader())


def ours(setting: Setting, **precision: str) -> Step:
    model = setting.model()
    if setting.strategy == "fsdp":
        model = fsdp_dp.FSDP2Wrapper(model, mp_policy=setting.policy, precision=precision or None)
    elif setting.strategy == "ddp":
        model = fsdp_dp.DPDDP(model, precision=precision or None)
    engine, memory = fsdp_dp.PrivacyEngine(secure_mode=True), setting.workload.clipping_memory
    return _private_step(setting, engine, model, "ghost", clipping_memory=memory)


def opacus(setting: Setting, way: str) -> Step:
    """`way` is one of `OPACUS_WAYS[setting.strategy]`."""
    from opacus import PrivacyEngine
    from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
    from opacus.utils.fsdp_utils import FSDP2Wrapper

    model = setting.model()
    if way == "its wrapper":
        model = FSDP2Wrapper(model, mp_policy=setting.policy)
    elif way == "by block":
        model = _sharded_by_block(model, setting)
    elif setting.strategy == "ddp":
        model = DifferentiallyPrivateDistributedDataParallel(model)
    mode = "ghost_fsdp" if setting.strategy == "fsdp" else way
    return _private_step(setting, PrivacyEngine(), model, mode)


OPACUS_WAYS = {
    "fsdp": ("its wrapper", "by block"),
    "ddp": ("ghost", "hooks"),
    "single": ("ghost", "hooks"),
}


def _sharded_by_block(model: nn.Module, setting: Setting) -> nn.Module:
    mesh = init_device_mesh(setting.device.type, (dist.get_world_size(),))
    for module in [*find_blocks(model), model]:
        fully_shard(module, mesh=mesh, mp_policy=setting.policy)
    return model


def _optimizer(model: nn.Module, setting: Setting) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trainable, lr=1e-4, foreach=setting.foreach)


def _plain_criterion(logits: Tensor, targets: Tensor, shape: object = None) -> Tensor:
    return nn.functional.cross_entropy(logits.float(), targets)


def _private_step(setting: Setting, engine: Any, model: nn.Module, mode: str, **more: Any) -> Step:
    optimizer, clipping = _optimizer(model, setting), setting.workload.clipping
    count = len(optimizer.param_groups[0]["params"])
    model, optimizer, *criterion, loader = engine.make_private(
        module=model,
        optimizer=optimizer,
        criterion=nn.CrossEntropyLoss(),
        data_loader=setting.loader(),
        noise_multiplier=1.0,
        max_grad_norm=[count**-0.5] * count if clipping == "per_layer" else 1.0,
        poisson_sampling=False,  # so that every contender's every step has the same size
        grad_sample_mode=mode,
        clipping=clipping,
        **more,
    )
    return _step(setting, model, optimizer, next(iter(criterion), _plain_criterion), loader)


def _step(
    setting: Setting, model: nn.Module, optimizer: Any, criterion: Any, loader: DataLoader[Any]
) -> Step:
    def forever() -> Iterator[list[Tensor]]:
        workload = setting.workload
        sizes = itertools.cycle(range(2, workload.examples + 1))
        lengths = itertools.cycle(range(3, workload.length + 1))
        while True:
            for batch in loader:
                if workload.ragged:
                    size, length = next(sizes), next(lengths)
                    batch = [tensor[:size, :length].contiguous() for tensor in batch]
                yield batch

    batches, lowered = forever(), setting.bf16 and setting.strategy != "fsdp"

    def step() -> None:
        inputs, targets = (tensor.to(setting.device) for tensor in next(batches))
        autocast = torch.autocast(setting.device.type, torch.bfloat16)
        with autocast if lowered else contextlib.nullcontext():
            logits = setting.workload.logits(model, inputs)
        shape = {"shape": logits.shape} if logits.dim() > 2 else {}
        loss = criterion(logits.flatten(0, -2), targets.flatten(), **shape)
        del logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
