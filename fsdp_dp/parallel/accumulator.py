"""The private sum of clipped gradients, from the first micro-batch of a step until its noise."""

from collections.abc import Callable, Container, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.parallel.cap import Cap
from fsdp_dp.parallel.layout import Layout, Slice
from fsdp_dp.parallel.ranks import Axis, Ranks
from fsdp_dp.parallel.wire import Wire
from fsdp_dp.precision.dtypes import wide

# Elements in a bucket of unsharded parameters. One bucket travels while the next is noised.
_BUCKET_SIZE = 2**23

# Counts that travel behind a bucket's sums, which spares DP-DDP a collective.
_COUNTS = 6

# Adds noise in place to (the flat values, the parameter's name, the index of the first value).
AddNoise = Callable[[Tensor, str, int], None]

# Returns this rank's whole gradient for a parameter's name; None stands for zero.
_Take = Callable[[str], Tensor | None]


class _Bucket:
    """The sums of several parameters' slices in one flat tensor, reduced by one collective."""

    def __init__(self, slices: list[Slice], ranks: Ranks) -> None:
        self.slices = slices
        sharded = slices[0].unit is not None
        self.shards = ranks.shards if sharded else Axis()
        # The ranks that hold a partial sum of these same slices.
        self.holders = Ranks(ranks.device, ranks.replicas) if sharded else ranks
        *self.offsets, size = accumulate((s.padded_size for s in slices), initial=0)
        device = ranks.device if sharded else slices[0].parameter.device
        dtype = wide(slices[0].parameter.dtype)
        self.message = torch.zeros(size + _COUNTS, dtype=dtype, device=device)
        self.sum, self.counts = self.message[:size], self.message[size:]

    @property
    def travels(self) -> bool:
        """Whether each micro-batch's sums are reduce-scattered."""
        return self.shards.size > 1

    def placed(self) -> Iterator[tuple[Slice, int]]:
        return zip(self.slices, self.offsets, strict=True)

    def pack(self, take: _Take) -> Tensor:
        """Return whole gradients as (shards, size): row r is what rank r keeps."""
        packed = self.sum.new_empty(self.shards.size, len(self.sum))
        for piece, offset in self.placed():
            rows = packed[:, offset : offset + piece.padded_size]
            if (gradient := take(piece.name)) is None:
                rows.zero_()
                continue
            flat = gradient.reshape(-1)
            if missing := rows.numel() - len(flat):
                flat = torch.nn.functional.pad(flat, (0, missing))
            rows.copy_(flat.view(rows.shape))
        return packed

    def add_noise(self, add_noise: AddNoise, share: int = 0, shares: int = 1) -> None:
        """Noise one of several equal shares of the bucket."""
        low, high = (len(self.sum) * number // shares for number in (share, share + 1))
        for piece, offset in self.placed():
            begin, end = max(low, offset), min(high, offset + piece.size)
            if begin < end:
                add_noise(self.sum[begin:end], piece.name, piece.start + begin - offset)


class Intake:
    """Takes this rank's whole gradients from one backward, each at most once.

    All ranks that share a sharded model must call `send` and `close` together.
    """

    def __init__(self, buckets: list[_Bucket], wire: Wire) -> None:
        self._carrier, self._wire = buckets[0], wire
        self._unsent = buckets[::-1]
        self._local = {
            piece.name: bucket.sum[offset : offset + piece.size]
            for bucket in buckets
            if not bucket.travels
            for piece, offset in bucket.placed()
        }
        self._waiting: dict[str, Tensor] = {}
        self._travelling: tuple[Any, _Bucket, Tensor] | None = None

    def vote(self, votes: Tensor) -> None:
        self._carrier.counts[-1] += votes.to(self._carrier.counts.device)

    def put(self, name: str, gradient: Tensor) -> None:
        if name in self._local:
            self._local[name].add_(gradient.reshape(-1).to(self._local[name].device))
        else:
            self._waiting[name] = gradient

    def send(self, final: Container[str]) -> None:
        """Start reducing the buckets whose parameters are all `final`."""
        for bucket in list(self._unsent):
            if bucket.travels and all(piece.name in final for piece in bucket.slices):
                self._unsent.remove(bucket)
                self._start(bucket, lambda name: self._waiting.pop(name, None))

    def close(self, take: _Take | None = None) -> None:
        """Reduce the rest. `take` is asked for each name, while the previous bucket travels."""
        take = take or (lambda name: self._waiting.pop(name, None))
        for bucket in self._unsent:
            if bucket.travels:
                self._start(bucket, take)
                continue
            for piece in bucket.slices:
                if (gradient := take(piece.name)) is not None:
                    self.put(piece.name, gradient)
        self._land()

    def _start(self, bucket: _Bucket, take: _Take) -> None:
        assert bucket.shards.group is not None
        packed = self._wire.encode(bucket.pack(take))
        received = torch.empty_like(packed[0])
        self._land()
        work = torch_compat.start_reduce_scatter(received, packed.view(-1), bucket.shards.group)
        self._travelling = (work, bucket, received)

    def _land(self) -> None:
        if self._travelling is not None:
            (work, bucket, received), self._travelling = self._travelling, None
            work.wait()
            self._wire.add_decoded(bucket.sum, received)


class Accumulator:
    """Sums clipped gradients over micro-batches and ranks, and lets them out only with noise.

    Sharded parameters are reduce-scattered at every micro-batch, as FSDP2 does, so no rank keeps
    more than its slice. Replicas are summed once a step.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._buckets: list[_Bucket] = []

    def open_intake(self, wire: Wire) -> Intake:
        return Intake(self._open_buckets(), wire)

    @torch.no_grad()
    def release(
        self, add_noise: AddNoise, divisor: float, counts: Sequence[int], wire: Wire, cap: Cap
    ) -> tuple[Sequence[int], Tensor]:
        """Write (sum over all ranks + noise) / `divisor` to each trainable parameter's `grad`.

        Every element is noised exactly once, whether or not any example touched it, and only then
        held to `cap`. Return the sums of `counts` over all ranks, and that of the votes, un-noised.
        """
        buckets, self._buckets = self._open_buckets(), []
        carrier, alone = buckets[0], self._layout.ranks.size == 1
        if not alone:
            carrier.counts[:-1].copy_(torch.tensor(counts))
        if carrier.shards.size > 1:
            dist.all_reduce(carrier.counts, group=carrier.shards.group)
        if wire.dtype is None:
            _sum_with_noise(buckets, add_noise)
        else:
            _sum_rounded_then_noise(buckets, add_noise, wire)
        for bucket in buckets:
            bucket.sum.div_(divisor)
        cap.apply_([(bucket.sum, bucket.travels) for bucket in buckets], self._layout.ranks)
        for bucket in buckets:
            for piece, offset in bucket.placed():
                piece.parameter.grad = piece.as_gradient(bucket.sum[offset : offset + piece.size])
        return counts if alone else carrier.counts[:-1].long().tolist(), carrier.counts[-1]

    def discard(self) -> None:
        """Forget what was summed since the last release."""
        self._buckets = []

    def _open_buckets(self) -> list[_Bucket]:
        trainable = [piece for piece in self._layout.slices if piece.parameter.requires_grad]
        if not trainable:
            raise RuntimeError("every parameter is frozen; unfreeze those to be trained")
        if not self._buckets:
            self._buckets = [_Bucket(group, self._layout.ranks) for group in _group(trainable)]
        summed = {piece.name for bucket in self._buckets for piece in bucket.slices}
        if changed := summed.symmetric_difference(piece.name for piece in trainable):
            raise RuntimeError(
                f"{min(changed)} was frozen or unfrozen in the middle of a step; "
                "change requires_grad after optimizer.step() and before the next forward"
            )
        return self._buckets


def _sum_with_noise(buckets: list[_Bucket], add_noise: AddNoise) -> None:
    """Sum over the holders, each of which noises its share first."""
    works = []
    for bucket in buckets:
        bucket.add_noise(add_noise, bucket.holders.index, bucket.holders.size)
        works.append(_start_sum(bucket.message, bucket.holders))
    for work in filter(None, works):
        work.wait()


def _sum_rounded_then_noise(buckets: list[_Bucket], add_noise: AddNoise, wire: Wire) -> None:
    """Sum over the holders in half precision. Each then adds all the noise, which stays fp32."""
    sent = [wire.encode(b.sum) if b.holders.size > 1 else b.sum for b in buckets]
    works = [_start_sum(values, b.holders) for values, b in zip(sent, buckets, strict=True)]
    counted = _start_sum(buckets[0].counts, buckets[0].holders)
    for bucket, values, work in zip(buckets, sent, works, strict=True):
        if work is not None:
            work.wait()
            wire.add_decoded(bucket.sum.zero_(), values)
        bucket.add_noise(add_noise)
    if counted is not None:
        counted.wait()


def _start_sum(values: Tensor, holders: Ranks) -> Any:
    work: Any = None
    for group in holders.groups:
        if work is not None:
            work.wait()
        work = dist.all_reduce(values, group=group, async_op=True)
    return work


def _group(slices: list[Slice]) -> Iterator[list[Slice]]:
    """Yield one group per FSDP2 module, and groups of about `_BUCKET_SIZE` for the rest."""
    filling: dict[object, list[Slice]] = {}
    filled: dict[object, int] = {}
    for piece in slices:
        key = (piece.unit, wide(piece.parameter.dtype), piece.parameter.device)
        filling.setdefault(key, []).append(piece)
        filled[key] = filled.get(key, 0) + piece.padded_size
        if piece.unit is None and filled[key] >= _BUCKET_SIZE:
            del filled[key]
            yield filling.pop(key)
    yield from filling.values()
