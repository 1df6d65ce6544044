"""Flat tensors that hold the sums of several parameters, and one backward's way into them."""

import operator
from collections.abc import Callable, Container, Iterator, Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.parallel.grad_slot import GradSlot
from fsdp_dp.parallel.layout import Slice
from fsdp_dp.parallel.ranks import Axis, Ranks
from fsdp_dp.parallel.reduce_codec import ReduceCodec
from fsdp_dp.precision.dtypes import narrowed, wide

# The most elements in a bucket that does not travel with a block, as in DDP. One bucket is reduced
# while the next is noised.
_BUCKET_SIZE = 25 * 2**18
_DEVICE = operator.attrgetter("device")

# Each is (a parameter's name, its first element's index there, its offset in a bucket, its length).
Runs = tuple[tuple[str, int, int, int], ...]
# Takes (flat values, runs, divisor), noises the runs and divides all the values, in place.
AddNoise = Callable[[Tensor, Runs, float], None]


class Bucket:
    """The sums of several parameters' slices in one flat tensor, reduced by one collective.

    It lasts from step to step, but takes memory only once a sum arrives, after the activations'
    peak.
    """

    def __init__(self, slices: list[Slice], ranks: Ranks) -> None:
        self.slices, self.names = slices, [piece.name for piece in slices]
        sharded = slices[0].block is not None
        self.shards = ranks.shards if sharded else Axis()
        self.travels = self.shards.size > 1  # each micro-batch's sums are reduce-scattered
        # The ranks that hold a partial sum of these same slices.
        self.holders = Ranks(ranks.device, ranks.replicas) if sharded else ranks
        self._widths = [piece.padded_size for piece in slices]
        *self._offsets, self.size = accumulate(self._widths, initial=0)
        self.all_runs = self._runs(0, self.size)
        ends = (self.size * (self.holders.index + end) // self.holders.size for end in (0, 1))
        self.own_runs = self._runs(*ends)  # this holder's share
        self.home = slices[0].parameter.device  # the CPU, if the parameters are offloaded
        self._device = ranks.device if sharded else self.home
        self._dtypes = {piece.parameter.dtype for piece in slices}
        self._dtype = wide(slices[0].parameter.dtype)
        self._sum: Tensor | None = None

    @property
    def sum(self) -> Tensor:
        if self._sum is None:
            self._sum = self.zeros(self.size)
        return self._sum

    def take(self) -> Tensor:
        """Return the sum, and start another."""
        total, self._sum = self.sum, None
        return total

    def fork(self) -> Tensor | None:
        """Go on with a copy of the sum, if there is one yet, and return the original."""
        if (original := self._sum) is not None:
            self._sum = original.clone()
        return original

    def reset(self, total: Tensor | None = None) -> None:
        self._sum = total

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self._dtype, device=self._device)

    def by_name(self, values: Tensor) -> dict[str, Tensor]:
        """Return each parameter's columns of `values`, whose last axis is laid out as the sum."""
        return dict(zip(self.names, values.split_with_sizes(self._widths, -1), strict=True))

    def write_gradients(self, values: Tensor) -> None:
        """Make `values`, which lie where the parameters do, their gradients."""
        if len(self._dtypes) == 1:
            values = narrowed(values, *self._dtypes)
        for piece, own in zip(self.slices, values.split_with_sizes(self._widths), strict=True):
            piece.parameter.grad = piece.as_gradient(own)

    def _runs(self, low: int, high: int) -> Runs:
        runs = []
        for piece, offset in zip(self.slices, self._offsets, strict=True):
            begin, end = max(low, offset), min(high, offset + piece.size)
            if begin < end:
                runs.append((piece.name, piece.start + begin - offset, begin, end - begin))
        return tuple(runs)


def make_buckets(slices: list[Slice], ranks: Ranks) -> list[Bucket]:
    """Return one bucket for each block that travels, and buckets of a fixed size for the rest."""
    groups: list[list[Slice]] = []
    filling: dict[object, list[Slice]] = {}
    filled: dict[object, int] = {}
    for piece in slices:
        travels = piece.block is not None and ranks.shards.size > 1
        kind = wide(piece.parameter.dtype), piece.parameter.device
        key = piece.block if travels else piece.block is None, kind
        if not travels and key in filled and filled[key] + piece.size > _BUCKET_SIZE:
            del filled[key]
            groups.append(filling.pop(key))
        filling.setdefault(key, []).append(piece)
        filled[key] = filled.get(key, 0) + piece.size
    return [Bucket(group, ranks) for group in (*groups, *filling.values())]


class BucketWriter:
    """Takes this rank's whole gradients from one backward.

    All ranks that share a sharded model must call `send`, `in_turn` and `close` together. Each
    bucket that is written to leaves its earlier sum, untouched, in `originals`.
    """

    def __init__(
        self, buckets: list[Bucket], codec: ReduceCodec, originals: dict[Bucket, Tensor | None]
    ) -> None:
        self._codec, self._unsent, self._originals = codec, buckets[::-1], originals
        self.travels = any(bucket.travels for bucket in buckets)
        self._bucket_of = {name: bucket for bucket in buckets for name in bucket.names}
        self._packed: dict[Bucket, Tensor] = {}  # (shards, size): row r is what rank r keeps
        self._columns: dict[str, Tensor] = {}  # of those, or else of the buckets' sums
        self._travelling: tuple[Any, Bucket, Tensor] | None = None

    def slot(self, name: str) -> GradSlot:
        """Return the slot to which a parameter's gradient is added."""
        columns = self._columns_of(name)
        return GradSlot(columns if columns.dim() == 2 else columns[None])

    def add_all(self, gradients: Mapping[str, Tensor]) -> None:
        """Add whole parameters' flat gradients, in one launch."""
        slots, values = list(map(self._columns_of, gradients)), list(gradients.values())
        if not slots:
            return
        if not self.travels and len(set(map(_DEVICE, slots + values))) == 1:
            torch_compat.add_each_(slots, values)
            return
        fitting = []
        for name, slot, own in zip(gradients, slots, values, strict=True):
            if (slot.numel(), slot.device) == (own.numel(), own.device):
                fitting.append((slot, own.view(slot.shape)))
            else:
                self.slot(name).add(0, own)
        if fitting:
            torch_compat.add_each_(*map(list, zip(*fitting, strict=True)))

    def send(self, final: Container[str]) -> None:
        """Start reducing the buckets whose parameters are all `final`."""
        for bucket in list(self._unsent):
            if bucket.travels and all(name in final for name in bucket.names):
                self._start(bucket)

    def in_turn(self, still_to_come: frozenset[str] = frozenset()) -> Iterator[list[str]]:
        """Yield the names in each bucket that is left, and reduce it while the next is filled.

        A bucket that holds a parameter whose sum is `still_to_come` stays open.
        """
        for bucket in list(self._unsent):
            yield bucket.names
            if bucket.travels and still_to_come.isdisjoint(bucket.names):
                self._start(bucket)
        self._land()

    def close(self) -> None:
        """Reduce the rest."""
        for _ in self.in_turn():
            pass

    def _columns_of(self, name: str) -> Tensor:
        if name not in self._columns:
            bucket = self._bucket_of[name]
            assert bucket in self._unsent, f"{name} comes after its bucket was sent"
            if bucket.travels:
                self._packed[bucket] = bucket.zeros(bucket.shards.size, bucket.size)
            values = self._packed[bucket] if bucket.travels else self._sum_of(bucket)
            self._columns |= bucket.by_name(values)
        return self._columns[name]

    def _sum_of(self, bucket: Bucket) -> Tensor:
        if bucket not in self._originals:
            self._originals[bucket] = bucket.fork()
        return bucket.sum

    def _start(self, bucket: Bucket) -> None:
        assert bucket.shards.group is not None
        self._unsent.remove(bucket)
        self._land()
        for name in bucket.names:
            self._columns.pop(name, None)
        packed = self._packed.pop(bucket, None)
        packed = bucket.zeros(bucket.shards.size, bucket.size) if packed is None else packed
        packed = self._codec.encode(packed)
        received = torch.empty_like(packed[0])
        work = torch_compat.start_reduce_scatter(received, packed.view(-1), bucket.shards.group)
        self._travelling = (work, bucket, received)

    def _land(self) -> None:
        if self._travelling is not None:
            (work, bucket, received), self._travelling = self._travelling, None
            work.wait()
            self._codec.add_decoded(self._sum_of(bucket), received)
