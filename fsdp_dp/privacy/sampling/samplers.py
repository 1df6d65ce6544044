"""Which examples go into which step: Poisson draws, or the user's own batches."""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from fsdp_dp.parallel.ranks import Ranks
from fsdp_dp.privacy.accounting.account import Account
from fsdp_dp.privacy.keys import Key
from fsdp_dp.privacy.sampling.epochs import Epochs
from fsdp_dp.privacy.sampling.lengths import Lengths, Units


class Share(NamedTuple):
    """This rank's part of one step's batch."""

    units: Units  # the examples of each person, or else each example alone
    largest: int  # the most units that any rank has
    number: int  # names the batch, with its place in the epoch; the same on every rank
    smallest: int  # the fewest units that any rank has
    deal: Sequence[Units] = ()  # the units of all ranks, if they were dealt by their lengths


class Sampler(Protocol):
    def choose_order(self) -> Any:
        """Return what fixes a new epoch's batches, such that a checkpoint can hold it."""

    def shares(self, order: Any, start: int) -> Iterator[Share]:
        """Yield an epoch from batch `start` on. Reading ahead uses nothing up."""

    def claim(self, number: int) -> bool:
        """Use up a batch for the loop, unless another loop has done so since it was planned."""


class PoissonSampler:
    """Deals each draw evenly to the ranks. No draw is handed out twice in an engine's life."""

    def __init__(
        self, key: Key, account: Account, epochs: Epochs, ranks: Ranks, lengths: Lengths | None
    ) -> None:
        self._key, self._account, self._epochs, self._ranks = key, account, epochs, ranks
        self._lengths = lengths
        self._groups = groups(key, epochs.data_size, epochs.bands) if epochs.bands > 1 else None

    def choose_order(self) -> None:
        return None

    def shares(self, order: None, start: int) -> Iterator[Share]:
        first = self._account.draws
        return map(self._share, range(first, first + self._epochs.batches - start))

    def claim(self, number: int) -> bool:
        if number != self._account.draws:
            return False
        self._account.draws += 1
        return True

    def _share(self, number: int) -> Share:
        drawn = self._draw(number)
        rank, ranks = self._ranks.index, self._ranks.size
        largest, smallest = math.ceil(len(drawn) / ranks), len(drawn) // ranks
        if self._lengths is None:
            return Share(self._units(drawn[rank::ranks], number), largest, number, smallest)
        deal = self._lengths.deal(self._units(drawn, number), ranks)
        return Share(deal[rank], largest, number, smallest, deal)

    def _draw(self, number: int) -> np.ndarray:
        rate = self._epochs.rate_in_group
        if self._groups is None:
            return draw(self._key, number, self._epochs.data_size, rate)
        group = self._groups[number % len(self._groups)]
        return group[draw(self._key, number, len(group), rate)]

    def _units(self, drawn: np.ndarray, number: int) -> Units:
        users = self._epochs.users
        return [users.records_of(i, self._key, number) if users else [i] for i in drawn.tolist()]


class FixedSampler:
    """The batches that the user's loader would give."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._generator = loader.generator
        self._batcher: Any = loader.batch_sampler

    def choose_order(self) -> np.ndarray | int:
        sampler = self._batcher.sampler
        if not isinstance(sampler, RandomSampler):
            return getattr(sampler, "epoch", 0)
        # A DataLoader draws its workers' seed before it shuffles.
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self._generator)
        return np.array(list(sampler))

    def shares(self, order: np.ndarray | int, start: int) -> Iterator[Share]:
        indices, number = copy.copy(self._batcher.sampler), 0
        if isinstance(order, np.ndarray):
            indices = map(int, order)
        elif isinstance(indices, DistributedSampler):
            number = order
            indices.set_epoch(number)
        batches = BatchSampler(indices, self._batcher.batch_size, self._batcher.drop_last)
        return (
            Share([[i] for i in batch], len(batch), number, len(batch))
            for batch in itertools.islice(batches, start, None)
        )

    def claim(self, number: int) -> bool:
        return True


def groups(key: Key, data_size: int, count: int) -> list[np.ndarray]:
    """Return the sorted indices in each of `count` groups. Each falls into one independently."""
    words = np.frombuffer(key.derive("groups").stream(0).update(bytes(8 * data_size)), dtype="<u8")
    chosen = (words % np.uint64(count)).astype(np.int64)
    ends = np.bincount(chosen, minlength=count).cumsum()
    return np.split(np.argsort(chosen, kind="stable"), ends[:-1])


def draw(key: Key, number: int, data_size: int, rate: float) -> np.ndarray:
    """Return sorted indices that hold each example independently with probability `rate`.

    They are a pure function of (key, number). The gaps between them are geometric, so the cost is
    in the size of the draw.
    """
    if rate == 1:
        return np.arange(data_size)
    stream = key.stream(number)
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
