"""Which examples go into which step: Poisson draws, or the user's own batches."""

import math
import warnings
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from fsdp_dp.parallel.ranks import Ranks
from fsdp_dp.privacy.keys import Key
from fsdp_dp.privacy.plan import Plan


class PoissonDraws:
    """Draws that are a pure function of (key, draw number), the same on every rank."""

    def __init__(self, key: Key) -> None:
        self._key = key
        self._reserved = 0

    def reserve(self, count: int) -> range:
        """Return draw numbers that no other caller gets, however far workers read ahead."""
        self._reserved += count
        return range(self._reserved - count, self._reserved)

    def draw(self, number: int, data_size: int, rate: float) -> np.ndarray:
        """Return sorted indices that hold each example independently with probability `rate`.

        The gaps between chosen indices are geometric, so the cost is in the size of the draw.
        """
        if rate == 1:
            return np.arange(data_size)
        stream = self._key.stream(number)
        at_once = int(1.1 * rate * data_size) + 32
        found, last = [], -1
        while last < data_size:
            bits = np.frombuffer(stream.update(bytes(8 * at_once)), dtype="<u8")
            uniform = ((bits >> 11) + 1) * 2.0**-53
            skipped = np.minimum(np.log(uniform) / math.log1p(-rate), data_size)
            found.append(last + np.cumsum(skipped.astype(np.int64) + 1))
            last = found[-1][-1]
        indices = np.concatenate(found)
        return indices[indices < data_size]


@dataclass(frozen=True, kw_only=True)
class Epochs:
    """What one pass over the user's loader does, as far as privacy is concerned."""

    data_size: int
    batch_size: int  # over all ranks
    batches: int
    copies: int  # how often the worst-placed example occurs in a pass, over all ranks
    copies_meet: bool  # whether those copies can fall into one batch
    order: object  # what must be equal on all ranks for `copies` to hold

    @property
    def cost(self) -> int:
        """The worst-placed example's squared sensitivity over a pass, in units of the bound."""
        return self.copies**2 if self.copies_meet else self.copies


def read_loader(loader: DataLoader[Any], ranks: Ranks, poisson: bool) -> Epochs:
    """Describe the user's loader, or raise if its batches cannot be accounted for."""
    sampler = _checked_sampler(loader)
    batcher = cast(BatchSampler, loader.batch_sampler)
    size = len(cast(Sized, loader.dataset))
    batch_size, copies, copies_meet, order = batcher.batch_size, ranks.size, True, None
    if isinstance(sampler, DistributedSampler):
        _check_shares(sampler, ranks)
        batch_size *= ranks.size
        # It pads the last batch with the first examples of the pass.
        copies, copies_meet = math.ceil(sampler.total_size / max(size, 1)), len(batcher) == 1
        order = (sampler.shuffle, sampler.seed, sampler.drop_last)
    elif ranks.size > 1 and not poisson:
        warnings.warn(
            f"Each of the {ranks.size} ranks reads the whole loader, so every example counts "
            f"{ranks.size} times, in the gradient and in ε. Give the loader a DistributedSampler.",
            stacklevel=2,
        )
    if poisson and batch_size > size:
        raise ValueError(
            f"the batch size over all ranks, {batch_size}, exceeds the {size} examples of the "
            "data set, so it gives no sampling rate; lower batch_size"
        )
    whole, rest = divmod(size, batch_size)
    batches = whole + (rest > 0 and not batcher.drop_last) if poisson else len(batcher)
    if batches == 0:
        raise ValueError(f"data_loader yields no batch from its {size} examples")
    return Epochs(
        data_size=size,
        batch_size=batch_size,
        batches=batches,
        copies=copies,
        copies_meet=copies_meet,
        order=order,
    )


def poisson_shares(
    draws: PoissonDraws, plan: Plan, batches: int, ranks: Ranks
) -> Iterator[tuple[list[int], int]]:
    """Return an epoch of (this rank's share of a draw, the size of the largest share)."""
    drawn = (draws.draw(n, plan.data_size, plan.sample_rate) for n in draws.reserve(batches))
    return (
        (indices[ranks.index :: ranks.size].tolist(), math.ceil(len(indices) / ranks.size))
        for indices in drawn
    )


def _checked_sampler(loader: DataLoader[Any]) -> object:
    if not isinstance(loader, DataLoader):
        raise TypeError(f"data_loader must be a torch DataLoader, got {type(loader).__name__}")
    if isinstance(loader.dataset, IterableDataset):
        raise ValueError(
            "an IterableDataset cannot be sampled by index, and may repeat examples; "
            "use a data set with __len__ and __getitem__"
        )
    if type(loader.batch_sampler) is not BatchSampler:
        raise ValueError(
            "data_loader has a custom batch_sampler or no batch_size, so its batches cannot be "
            "accounted for; build it with batch_size="
        )
    sampler: Any = loader.batch_sampler.sampler
    size = len(cast(Sized, loader.dataset))
    if type(sampler) is DistributedSampler:
        each_once = len(cast(Sized, sampler.dataset)) == size
    else:
        plain = type(sampler) in (SequentialSampler, RandomSampler)
        plain = plain and not getattr(sampler, "replacement", False)
        each_once = plain and len(sampler) == len(sampler.data_source) == size
    if not each_once:
        raise ValueError(
            f"data_loader's {type(sampler).__name__} may favour, repeat or leave out examples, "
            "which ε does not account for; use shuffle= or a DistributedSampler over the whole "
            "data set, and torch.utils.data.Subset for a part of it"
        )
    return sampler


def _check_shares(sampler: DistributedSampler[Any], ranks: Ranks) -> None:
    # The ranks of a mesh need not be in the order of their global numbers.
    spans_world = dist.is_initialized() and dist.get_world_size() == ranks.size
    numberings = (ranks.index, dist.get_rank() if spans_world else ranks.index)
    if sampler.num_replicas != ranks.size or sampler.rank not in numberings:
        raise ValueError(
            f"the DistributedSampler is for rank {sampler.rank} of {sampler.num_replicas}, but "
            f"the model is on rank {ranks.index} of {ranks.size}; wrap the model in DPDDP or "
            "FSDP2Wrapper over the same ranks"
        )
