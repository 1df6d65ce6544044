"""The private sum of clipped gradients, from the first micro-batch of a step until its noise."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.parallel.layout import Layout, Slice
from fsdp_dp.parallel.ranks import Axis, Ranks
from fsdp_dp.precision.dtypes import wide

# Elements in a bucket of unsharded parameters. One bucket travels while the next is noised.
_BUCKET_SIZE = 2**23

# Counts that travel behind a bucket's sums, which spares DP-DDP a collective.
_COUNTS = 2

# Adds noise in place to (the flat values, the parameter's name, the index of the first value).
AddNoise = Callable[[Tensor, str, int], None]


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

    def placed(self) -> Iterator[tuple[Slice, int]]:
        return zip(self.slices, self.offsets, strict=True)

    def add_locally(self, take: Callable[[str], Tensor | None]) -> None:
        for piece, offset in self.placed():
            if (gradient := take(piece.name)) is not None:
                self.sum[offset : offset + piece.size].add_(gradient.reshape(-1))

    def pack(self, take: Callable[[str], Tensor | None]) -> Tensor:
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

    def add_own_noise(self, add_noise: AddNoise) -> None:
        """Noise this rank's share of the bucket, so that the holders' sum is noised just once."""
        low = len(self.sum) * self.holders.index // self.holders.size
        high = len(self.sum) * (self.holders.index + 1) // self.holders.size
        for piece, offset in self.placed():
            begin, end = max(low, offset), min(high, offset + piece.size)
            if begin < end:
                add_noise(self.sum[begin:end], piece.name, piece.start + begin - offset)


class Accumulator:
    """Sums clipped gradients over micro-batches and ranks, and lets them out only with noise.

    Sharded parameters are reduce-scattered at every micro-batch, as FSDP2 does, so no rank keeps
    more than its slice. Replicas are summed once a step.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._buckets: list[_Bucket] = []

    def add(self, take: Callable[[str], Tensor | None]) -> None:
        """Add this rank's whole gradient for each trainable parameter; None stands for zero.

        All ranks that share a sharded model must call this together. `take` is called once for
        each name, while the previous bucket travels.
        """
        travelling: deque[tuple[Any, _Bucket, Tensor]] = deque()

        def land() -> None:
            work, bucket, received = travelling.popleft()
            work.wait()
            bucket.sum.add_(received)

        for bucket in reversed(self._open_buckets()):
            if bucket.shards.group is None or bucket.shards.size == 1:
                bucket.add_locally(take)
                continue
            packed, received = bucket.pack(take), torch.empty_like(bucket.sum)
            if travelling:
                land()
            work = torch_compat.start_reduce_scatter(received, packed.view(-1), bucket.shards.group)
            travelling.append((work, bucket, received))
        if travelling:
            land()

    @torch.no_grad()
    def release(
        self, add_noise: AddNoise, divisor: float, counts: tuple[int, int]
    ) -> Sequence[int]:
        """Write (sum over all ranks + noise) / `divisor` to each trainable parameter's `grad`.

        Every element is noised exactly once, whether or not any example touched it. Return the
        sums of `counts` over all ranks.
        """
        buckets, self._buckets = self._open_buckets(), []
        carrier, alone = buckets[0], self._layout.ranks.size == 1
        if not alone:
            carrier.counts.copy_(torch.tensor(counts))
        if carrier.shards.size > 1:
            dist.all_reduce(carrier.counts, group=carrier.shards.group)
        works = []
        for bucket in buckets:
            bucket.add_own_noise(add_noise)
            work: Any = None
            for group in bucket.holders.groups:
                if work is not None:
                    work.wait()
                work = dist.all_reduce(bucket.message, group=group, async_op=True)
            works.append(work)
        for bucket, work in zip(buckets, works, strict=True):
            if work is not None:
                work.wait()
            bucket.sum.div_(divisor)
            for piece, offset in bucket.placed():
                piece.parameter.grad = piece.as_gradient(bucket.sum[offset : offset + piece.size])
        return counts if alone else carrier.counts.long().tolist()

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
