"""BatchMemoryManager: `max_physical_batch_size` for the length of a block."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fsdp_dp import check
from fsdp_dp.optimizer import mechanism_behind
from fsdp_dp.parallel.ranks import require_agreement
from fsdp_dp.privacy.sampling import cuts
from fsdp_dp.privacy.sampling.loader import PrivateLoader


@contextlib.contextmanager
def BatchMemoryManager(
    *, data_loader: DataLoader[Any], max_physical_batch_size: int, optimizer: Optimizer
) -> Iterator[DataLoader[Any]]:
    """Yield the private loader's draws, cut to this size. All ranks enter.

    The length of what it yields counts micro-batches, and depends on no draw.
    """
    size = check.count("max_physical_batch_size", max_physical_batch_size)
    mechanism = mechanism_behind(optimizer)
    if mechanism is None or not isinstance(data_loader, PrivateLoader):
        raise TypeError("BatchMemoryManager needs the loader and optimizer of make_private")
    if mechanism.ledger.max_tokens:
        raise ValueError(
            "BatchMemoryManager cannot tell in advance how many micro-batches max_physical_tokens "
            "gives; use one or the other"
        )
    require_agreement(mechanism.layout.ranks, {"max_physical_batch_size": size})
    ledger, before = mechanism.ledger, mechanism.ledger.max_size
    ledger.limit_batches(size)
    try:
        yield _MicroBatches(data_loader, mechanism.layout.ranks.size)
    finally:
        ledger.limit_batches(before)


class _MicroBatches(PrivateLoader):
    """The private loader, with a length at which a framework may stop.

    That length must hold for every epoch and must not show the draws, so it is an upper bound.
    Draws are cut finer to reach it, as Lightning validates and schedules only after the last batch.
    """

    _loader: PrivateLoader
    _ranks: int
    _lengths: dict[int, int]  # that were asked for, by the most examples in a batch

    def __init__(self, loader: PrivateLoader, ranks: int) -> None:
        loader = loader._loader if isinstance(loader, _MicroBatches) else loader
        vars(self).update(_loader=loader, _ranks=ranks, _lengths={})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)

    def __len__(self) -> int:
        if (size := self._ledger.max_size) is None:
            return len(self._loader)
        if size not in self._lengths:
            self._lengths[size] = self._count(size)
        return self._lengths[size]

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Ranks must cut alike, though a progress bar may ask for the length on one alone.
        counted = self._lengths or self._ranks > 1
        yield from self._loader.epoch(len(self) if counted and self.sample_rate else 0)

    def _count(self, size: int) -> int:
        epochs, least = self._ledger.epochs, self.least_parts
        if epochs.sample_rate is not None:
            return cuts.enough_parts(epochs, self._ranks, self._ledger.max_units or size, least)
        batcher: Any = self.original.batch_sampler
        whole, rest = divmod(len(batcher.sampler), batcher.batch_size)
        last = max(least, math.ceil(rest / size)) if rest and not batcher.drop_last else 0
        return whole * max(least, math.ceil(batcher.batch_size / size)) + last
