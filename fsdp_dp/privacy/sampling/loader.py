"""The loader that `make_private` returns."""

import copy
import itertools
import math
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from fsdp_dp.documents import find_documents
from fsdp_dp.following.collate.collation import Collation
from fsdp_dp.following.sources import follow
from fsdp_dp.following.trace import Origin
from fsdp_dp.privacy.accounting.ledger import Ledger
from fsdp_dp.privacy.keys import Key
from fsdp_dp.privacy.sampling import cuts
from fsdp_dp.privacy.sampling.batches import Epoch, MicroBatch
from fsdp_dp.privacy.sampling.empty_batch import empty_batch
from fsdp_dp.privacy.sampling.lengths import Units
from fsdp_dp.privacy.sampling.row_order import KeepingOrder, row_hashes
from fsdp_dp.privacy.sampling.samplers import Sampler, Share
from fsdp_dp.trees import tensors_in


class _Feed:
    """A batch sampler that passes on the indices it is given."""

    indices: Iterator[list[int]] | None = None

    def __iter__(self) -> Iterator[list[int]]:
        if self.indices is None:
            raise TypeError(
                "only the private loader can read its batch_sampler; for smaller batches, use "
                "max_physical_batch_size or fsdp_dp.BatchMemoryManager, and under Accelerate, "
                "fsdp_dp.integrations.accelerate.prepare_private"
            )
        return self.indices


class PrivateLoader(DataLoader[Any]):
    """Yields this rank's share of each draw, in the same number of micro-batches on every rank.

    Its length is the number of draws, and so of optimizer steps, in an epoch. The workers' seeds
    derive from `worker_key`, so that starting a loop, as a resumed run does, moves no generator.
    """

    def __init__(
        self, original: DataLoader[Any], sampler: Sampler, ledger: Ledger, worker_key: Key
    ) -> None:
        self._feed, self._worker_seeds = _Feed(), torch.Generator()
        users = ledger.epochs.users
        super().__init__(
            original.dataset,
            batch_sampler=self._feed,
            num_workers=original.num_workers,
            collate_fn=KeepingOrder(original.collate_fn) if users else original.collate_fn,
            pin_memory=original.pin_memory,
            timeout=original.timeout,
            worker_init_fn=original.worker_init_fn,
            multiprocessing_context=original.multiprocessing_context,
            generator=self._worker_seeds,
            prefetch_factor=original.prefetch_factor,
            persistent_workers=original.persistent_workers,
        )
        # For scripts that call `loader.sampler.set_epoch`. Iteration reads neither.
        vars(self).update(sampler=original.sampler, batch_size=original.batch_size)
        self.original = original
        self._sampler, self._ledger = sampler, ledger
        self.least_parts = 1  # micro-batches in a draw
        self._worker_key = worker_key
        self._newest: Epoch | None = None
        self._collation = Collation(original)

    @property
    def sample_rate(self) -> float | None:
        """Each example's chance to be in a draw. Fixed batches have none."""
        return self._ledger.epochs.sample_rate

    def __len__(self) -> int:
        return self._ledger.epochs.batches

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self.epoch()

    def epoch(self, length: int | None = None) -> Iterator[Any]:
        """Yield an epoch. With a `length`, cut its draws finer to give so many micro-batches."""
        epoch = self._ledger.unfinished or Epoch(self._sampler.choose_order())
        self._ledger.unfinished, start = None, epoch.start
        self._collation.begin_epoch()
        try:
            while start < len(self):
                start = yield from self._read(epoch, start, 0 if start else length or 0)
            epoch.exhausted = True
        finally:
            epoch.closed = True
            if length is None and self._ledger.cuts_draws and not epoch.exhausted:
                self._report_stopping_at_len(epoch)

    def by_draw(self) -> Iterator[list[tuple[Any, int]]]:
        """Yield all of a draw's micro-batches at once, each with its number of examples."""
        draw = []
        for batch in self.epoch(length=0):  # this loop counts draws, so it cannot stop short
            latest = self._ledger.matcher.waiting[-1]
            draw.append((batch, latest.size))
            if latest.ends_draw:
                yield draw
                draw = []

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "a private loader holds the sampling key; use engine.save_checkpoint to resume it"
        )

    def _read(self, epoch: Epoch, start: int, length: int) -> Generator[Any, None, int]:
        """Yield batches from `start` on, until another loop takes one. Return where that was."""
        ahead, here = itertools.tee(
            self._micro_batches(epoch, start, self._sampler.shares(epoch.order, start), length)
        )
        self._feed.indices, self._newest = (indices for _, indices in ahead if indices), epoch
        seed = self._worker_key.derive(str(self._ledger.account.steps)).secret[:7]
        self._worker_seeds.manual_seed(int.from_bytes(seed))
        loaded = super().__iter__()
        for micro_batch, indices in here:
            if micro_batch.part == 0 and not self._sampler.claim(micro_batch.number):
                return micro_batch.draw
            if self.persistent_workers and epoch is not self._newest:
                raise RuntimeError(
                    "a second loop over the loader took over its persistent workers; "
                    "finish one loop before the next, or set persistent_workers=False"
                )
            batch = next(loaded) if indices else self._empty_batch()
            rows = row_hashes(batch, len(indices)) if micro_batch.people else None
            documents = find_documents(tensors_in(batch), len(indices))
            origin = Origin(len(indices), indices, self._collation, documents)
            if self._ledger.follows:
                batch = follow(batch, origin)
            self._ledger.matcher.hand_out(micro_batch._replace(origin=origin, rows=rows))
            epoch.handed_out += 1
            if micro_batch.ends_draw:
                epoch.draws_handed_out += 1
            yield batch
        return len(self)

    def _micro_batches(
        self, epoch: Epoch, start: int, shares: Iterator[Share], length: int
    ) -> Iterator[tuple[MicroBatch, list[int]]]:
        users, finer = self._ledger.epochs.users, self._finer_parts(epoch, length)
        for draw, share in enumerate(shares, start):
            number, parts = share.number, max(self._parts(share), finer[draw] if finer else 1)
            for part, units in enumerate(self._cut(share, parts)):
                indices = [index for unit in units for index in unit]
                people = tuple(map(len, units)) if users else ()
                yield MicroBatch(epoch, draw, number, part, parts, len(indices), people), indices

    def _parts(self, share: Share) -> int:
        """Return the draw's number of micro-batches, which is the same on every rank."""
        lengths, most = self._ledger.lengths, self._ledger.max_units
        parts = math.ceil(share.largest / most) if most else 1
        if lengths is not None and lengths.max_tokens is not None:
            parts = max(lengths.parts(units, most) for units in share.deal)
        return max(self.least_parts, parts)

    def _cut(self, share: Share, parts: int) -> list[Units]:
        if (lengths := self._ledger.lengths) is not None:
            return lengths.cut(share.units, self._ledger.max_units, parts)
        ends = [len(share.units) * part // parts for part in range(parts + 1)]
        return [share.units[start:end] for start, end in itertools.pairwise(ends)]

    def _finer_parts(self, epoch: Epoch, length: int) -> list[int]:
        """Return each draw's parts in an epoch of `length`, with no rank's part newly empty."""
        if not length:
            return []
        sizes = [(self._parts(s), s.smallest) for s in self._sampler.shares(epoch.order, 0)]
        return cuts.spread([parts for parts, _ in sizes], [least for _, least in sizes], length)

    def _report_stopping_at_len(self, epoch: Epoch) -> None:
        unused = sum(batch.epoch is epoch for batch in self._ledger.matcher.waiting)
        stopped = len(self) in (epoch.handed_out, epoch.handed_out - unused)
        if stopped and epoch.start + epoch.draws_handed_out < len(self):
            cuts.warn_of_stopping_at_len(len(self))

    def _empty_batch(self) -> Any:
        example = self.dataset[0]
        one, two = ([copy.copy(example) for _ in range(n)] for n in (1, 2))  # a collator may pop
        return empty_batch(self.collate_fn(one), self.collate_fn(two))
