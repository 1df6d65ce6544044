"""The loader that `make_private` returns."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from fsdp_dp.privacy.empty_batch import empty_batch
from fsdp_dp.privacy.ledger import Epoch, Ledger, MicroBatch

# Starts an epoch of (this rank's indices for a step, the most that any rank has for that step).
Shares = Callable[[], Iterable[tuple[list[int], int]]]


class _Feed:
    """A batch sampler that passes on the indices it is given."""

    indices: Iterator[list[int]]

    def __iter__(self) -> Iterator[list[int]]:
        return self.indices


class PrivateLoader(DataLoader[Any]):
    """Yields this rank's share of each draw, in the same number of micro-batches on every rank.

    Its length is the number of draws, and so of optimizer steps, in an epoch.
    """

    def __init__(
        self, original: DataLoader[Any], shares: Shares, ledger: Ledger, max_size: int | None
    ) -> None:
        self._feed = _Feed()
        super().__init__(
            original.dataset,
            batch_sampler=self._feed,
            num_workers=original.num_workers,
            collate_fn=original.collate_fn,
            pin_memory=original.pin_memory,
            timeout=original.timeout,
            worker_init_fn=original.worker_init_fn,
            multiprocessing_context=original.multiprocessing_context,
            generator=original.generator,
            prefetch_factor=original.prefetch_factor,
            persistent_workers=original.persistent_workers,
        )
        # For scripts that call `loader.sampler.set_epoch`. Iteration reads neither.
        vars(self).update(sampler=original.sampler, batch_size=original.batch_size)
        self.original = original
        self._shares = shares
        self._ledger = ledger
        self._max_size = max_size
        self._newest: Epoch | None = None

    def __len__(self) -> int:
        return self._ledger.epochs.batches

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        epoch = self._newest = Epoch()
        ahead, here = itertools.tee(self._micro_batches(epoch, self._shares()))
        self._feed.indices = (indices for _, indices in ahead if indices)
        return self._hand_out(epoch, here, super().__iter__())

    def _micro_batches(
        self, epoch: Epoch, shares: Iterable[tuple[list[int], int]]
    ) -> Iterator[tuple[MicroBatch, list[int]]]:
        for draw, (share, largest) in enumerate(shares):
            parts = max(1, math.ceil(largest / self._max_size)) if self._max_size else 1
            for part in range(parts):
                indices = share[len(share) * part // parts : len(share) * (part + 1) // parts]
                yield MicroBatch(epoch, draw, part, parts, len(indices)), indices

    def _hand_out(
        self, epoch: Epoch, planned: Iterator[tuple[MicroBatch, list[int]]], loaded: Iterator[Any]
    ) -> Iterator[Any]:
        for micro_batch, indices in planned:
            if self.persistent_workers and epoch is not self._newest:
                raise RuntimeError(
                    "a second loop over the loader took over its persistent workers; "
                    "finish one loop before the next, or set persistent_workers=False"
                )
            batch = next(loaded) if indices else self._empty_batch()
            self._ledger.hand_out(micro_batch)
            yield batch
        epoch.exhausted = True

    def _empty_batch(self) -> Any:
        example = self.dataset[0]
        return empty_batch(self.collate_fn([example]), self.collate_fn([example, example]))
