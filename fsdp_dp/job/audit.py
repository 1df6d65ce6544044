"""`fsdp-dp audit`: trains on canaries through the public surface. See Note [Auditing]."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

from fsdp_dp import DPDDP, FSDP2Wrapper, PrivacyEngine
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.schema import AuditSettings
from fsdp_dp.job.terminal import say
from fsdp_dp.parallel import gather
from fsdp_dp.privacy.accounting.audit import lower_bound
from fsdp_dp.privacy.noise.banded import best_coefficients

_BOUND = 0.5
_HEIGHT = 64.0  # of a canary's gradient in each of its coordinates: far above the bound


class Finding(NamedTuple):
    lower_bound: float
    reported: float


class Canaries(nn.Module):
    """Canary i has a gradient in row i of each of the equal `parts` of two tables.

    Its signs cancel over the parts and over the tables. So noise that repeats from shard to shard,
    or from parameter to parameter, leaves it exposed.
    """

    signs: Tensor

    def __init__(self, canaries: int, parts: int) -> None:
        super().__init__()
        self.canaries, self.parts = canaries, parts
        self.tables = nn.ModuleList(nn.Embedding(parts * canaries, 1) for _ in range(2))
        signs = torch.tensor([(-1.0) ** part for part in range(parts)])
        signs[-1] -= signs.sum()
        self.register_buffer("signs", torch.stack([signs, -signs]))

    def forward(self, canaries: Tensor) -> Tensor:
        rows = canaries[:, None] + self.canaries * torch.arange(self.parts, device=canaries.device)
        values = torch.stack([table(rows)[..., 0] for table in self.tables], 1)
        return (values * self.signs * _HEIGHT).sum((1, 2))

    def released(self) -> Tensor:
        """Return the step's noised sum along each canary's direction."""
        gradients: list[Any] = [table.weight.grad for table in self.tables]
        whole = [gather.whole(gradient) for gradient in gradients]
        sums, signs = torch.stack(whole).view(2, self.parts, -1).double(), self.signs.double()
        return torch.einsum("tpc,tp->c", sums, signs / signs.norm()).cpu()


def audit(settings: AuditSettings, device: torch.device) -> Finding:
    """Run the audit on all ranks. Every other canary is a member."""
    model = _wrapped(settings, device)
    engine = PrivacyEngine(secure_mode=settings.seed is None, seed=settings.seed)
    members: Any = range(0, settings.canaries, 2)
    _, optimizer, criterion, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
        criterion=lambda values: values,
        data_loader=DataLoader(members, collate_fn=torch.tensor),
        sample_rate=settings.sample_rate,
        noise_multiplier=settings.noise_multiplier,
        max_grad_norm=_BOUND,
        max_physical_batch_size=8192,
        bands=settings.bands,
        steps=settings.steps,
    )
    steps: list[Tensor] = []
    drawn = torch.zeros(settings.steps, settings.canaries, device=device)
    while len(steps) < settings.steps:
        for batch in loader:
            drawn[len(steps), batch.to(device)] = 1
            criterion(model(batch.to(device))).backward()
            optimizer.step()
            if not optimizer.accumulating:
                steps.append(model.released() * optimizer.expected_batch_size / _BOUND)
            if len(steps) == settings.steps:
                break
    dist.all_reduce(drawn)
    whole_groups = settings.bands > 1 and settings.bands * settings.sample_rate >= 1
    sums = torch.stack(steps).numpy()
    if not np.isfinite(sums).all() or not sums.any():
        raise JobError("the audit failed: the steps released no finite gradient to examine")
    found = lower_bound(
        sums[:, 0::2],
        sums[:, 1::2],
        sigma=settings.noise_multiplier,
        rate=settings.sample_rate,
        coefficients=best_coefficients(settings.bands, settings.steps),
        drawn=drawn[:, 0::2].cpu().numpy() if whole_groups else None,
        delta=settings.delta,
        confidence=settings.confidence,
    )
    return Finding(found, engine.get_epsilon(settings.delta))


def report_audit(settings: AuditSettings, device: torch.device) -> None:
    """Print the finding, and raise if it contradicts the reported ε."""
    found, reported = audit(settings, device)
    if dist.get_rank() == 0:
        bands = f", {settings.bands} bands" if settings.bands > 1 else ""
        say(
            f"{settings.canaries} canaries on {dist.get_world_size()} x {device.type}, "
            f"{settings.strategy}, {settings.precision}: {settings.steps} steps at sample rate "
            f"{settings.sample_rate:g}, noise multiplier {settings.noise_multiplier:g}{bands}\n"
            f"reported epsilon:    {reported:.3f} at delta = {settings.delta:g}\n"
            f"audited lower bound: {found:.3f} with {100 * settings.confidence:g}% confidence"
        )
    dist.barrier()
    if found > reported:
        raise JobError("the audit failed: the run leaked more than its epsilon allows")


def _wrapped(settings: AuditSettings, device: torch.device) -> Canaries:
    size, mesh = dist.get_world_size(), None
    if settings.strategy == "hsdp":
        if size % 2:
            raise JobError(f"an audit of hsdp needs an even number of ranks, got {size}")
        mesh = init_device_mesh(device.type, (2, size // 2))
    model = Canaries(settings.canaries, max(size, 2) if mesh is None else max(size // 2, 2))
    if settings.strategy == "ddp":
        return DPDDP(model.to(device), precision=settings.precision)
    return FSDP2Wrapper(model, precision=settings.precision, mesh=mesh)
