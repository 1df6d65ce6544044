"""One training step each for non-private FSDP2, fsdp_dp and Opacus, on the same model."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import fsdp_dp

Step = Callable[[], None]


def non_private(model: nn.Module, tokens: Tensor, size: int, policy: MixedPrecisionPolicy) -> Step:
    mesh = init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    for block in [m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")]:
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    cross_entropy = nn.CrossEntropyLoss()

    def criterion(logits: Tensor, targets: Tensor, shape: torch.Size) -> Tensor:
        return cross_entropy(logits.float(), targets)

    return _step(model, _optimizer(model), criterion, _loader(tokens, size))


def ours(
    model: nn.Module,
    tokens: Tensor,
    size: int,
    policy: MixedPrecisionPolicy,
    clipping: str = "flat",
) -> Step:
    return wrapped(fsdp_dp.FSDP2Wrapper(model, mp_policy=policy), tokens, size, clipping)


def wrapped(model: nn.Module, tokens: Tensor, size: int, clipping: str = "flat") -> Step:
    return _private_step(
        fsdp_dp.PrivacyEngine(secure_mode=True), model, _loader(tokens, size), clipping
    )


def opacus_fsdp(model: nn.Module, tokens: Tensor, size: int, policy: MixedPrecisionPolicy) -> Step:
    from opacus import PrivacyEngine
    from opacus.utils.fsdp_utils import FSDP2Wrapper

    model = FSDP2Wrapper(model, mp_policy=policy)
    return _private_step(PrivacyEngine(), model, _loader(tokens, size))


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)


def _loader(tokens: Tensor, size: int) -> DataLoader[Any]:
    return DataLoader(tokens, batch_size=size, sampler=DistributedSampler(tokens))


def _private_step(
    engine: Any, model: nn.Module, loader: DataLoader[Any], clipping: str = "flat"
) -> Step:
    # Fixed batches, so that every contender's every step has the same size.
    private = engine.make_private(
        module=model,
        optimizer=_optimizer(model),
        criterion=nn.CrossEntropyLoss(),
        data_loader=loader,
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
        grad_sample_mode="ghost_fsdp",
        clipping=clipping,
    )
    return _step(*private)


def _step(model: nn.Module, optimizer: Any, criterion: Any, loader: DataLoader[Any]) -> Step:
    device = next(model.parameters()).device

    def forever() -> Iterator[Tensor]:
        while True:
            yield from loader

    batches = forever()

    def step() -> None:
        tokens = next(batches).to(device)
        logits = model(tokens[:, :-1].contiguous()).logits
        loss = criterion(logits.flatten(0, 1), tokens[:, 1:].flatten(), shape=logits.shape)
        del logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
