"""The private sum of clipped gradients, from the first micro-batch of a step until its noise."""

import operator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_dp.parallel.buckets import AddNoise, Bucket, BucketWriter, make_buckets
from fsdp_dp.parallel.layout import Layout
from fsdp_dp.parallel.post_noise_clip import PostNoiseClip
from fsdp_dp.parallel.ranks import Ranks
from fsdp_dp.parallel.reduce_codec import ReduceCodec
from fsdp_dp.precision.setting import Precision
from fsdp_dp.transfers import HostCopies

_STATE = operator.attrgetter("requires_grad", "dtype", "device")


class Accumulator:
    """Sums clipped gradients over micro-batches and ranks, and lets them out only with noise.

    Sharded parameters are reduce-scattered at every micro-batch, as FSDP2 does, so no rank keeps
    more than its slice. Replicas are summed once a step.
    """

    def __init__(self, layout: Layout, precision: Precision, batch_size: float) -> None:
        self._layout, self._batch_size = layout, batch_size
        self._reduce_dtype = precision.reduce_dtype
        self._post_clip = PostNoiseClip(precision.max_gradient_norm, precision.max_gradient_value)
        self._parameters = [piece.parameter for piece in layout.slices]
        self._buckets: list[Bucket] = []
        self._made_for: list[Any] = []  # each parameter's `_STATE`
        self._summing = False  # whether a step is under way
        self._was_summing = False  # as of the latest `commit`, as are the next
        self._originals: dict[Bucket, Tensor | None] = {}  # of the sums that have changed since
        self._released = False  # whether the parameters may hold the last step's gradients

    def open_writer(self, bound: float) -> BucketWriter:
        """Return the way in for gradients whose norms are within `bound`.

        Afterwards call `commit` or `roll_back`.
        """
        self.free_gradients()
        return BucketWriter(self._open_buckets(), self._codec(bound), self._originals)

    def commit(self) -> None:
        """Keep what was written."""
        self._was_summing = self._summing
        self._originals.clear()

    def roll_back(self) -> None:
        """Put the sums back, bit for bit, as they were at the latest `commit`."""
        for bucket, original in self._originals.items():
            bucket.reset(original)
        self._summing = self._was_summing
        self._originals.clear()

    @torch.no_grad()
    def release(self, add_noise: AddNoise, divisor: float, bound: float) -> None:
        """Write (sum over all ranks + noise) / `divisor` to each trainable parameter's `grad`.

        Every element is noised exactly once, whether or not any example touched it, and only then
        clipped as the precision setting asks.
        """
        sums = {bucket: bucket.take() for bucket in self._open_buckets()}
        self._summing, self._released = False, True
        self.commit()
        if (codec := self._codec(bound)).dtype is None:
            _sum_with_noise(sums, add_noise, divisor)
        else:
            _sum_rounded_then_noise(sums, add_noise, divisor, codec)
        parts = [(values, bucket.travels) for bucket, values in sums.items()]
        self._post_clip.apply_(parts, self._layout.ranks)
        offloaded = [bucket for bucket, values in sums.items() if values.device != bucket.home]
        copies = HostCopies([sums[bucket] for bucket in offloaded]).wait()
        sums.update(zip(offloaded, copies, strict=True))
        for bucket, values in sums.items():
            bucket.write_gradients(values)

    def free_gradients(self) -> None:
        """Drop the last step's gradients, in a loop that has no `zero_grad`."""
        if self._released:
            self.clear_gradients()

    def clear_gradients(self) -> None:
        self._released = False
        for parameter in self._parameters:
            parameter.grad = None

    def discard(self) -> None:
        """Forget what was summed since the last release."""
        self._summing = False
        for bucket in self._buckets:
            bucket.reset()
        self.commit()

    def _codec(self, bound: float) -> ReduceCodec:
        return ReduceCodec.of(self._reduce_dtype, bound, self._batch_size, self._layout.ranks.size)

    def _open_buckets(self) -> list[Bucket]:
        if (state := list(map(_STATE, self._parameters))) != self._made_for:
            slices = self._layout.slices
            if not (trainable := [piece for piece in slices if piece.parameter.requires_grad]):
                raise RuntimeError("every parameter is frozen; unfreeze those to be trained")
            changes = zip(slices, state, self._made_for, strict=False)
            changed = [s.name for s, now, old in changes if now != old and (now[0] or old[0])]
            if changed and self._summing:
                raise RuntimeError(
                    f"{min(changed)} was frozen or unfrozen in the middle of a step, or moved; do "
                    "that after optimizer.step() and before the next forward"
                )
            if changed or not self._buckets:
                self._buckets = make_buckets(trainable, self._layout.ranks)
            self._made_for = state
        self._summing = True
        return self._buckets


def _sum_with_noise(sums: dict[Bucket, Tensor], add_noise: AddNoise, divisor: float) -> None:
    """Sum over the holders, each of which noises its share and divides first."""
    works = []
    for bucket, values in sums.items():
        add_noise(values, bucket.own_runs, divisor)
        works.append(_start_sum(values, bucket.holders))
    for work in filter(None, works):
        work.wait()


def _sum_rounded_then_noise(
    sums: dict[Bucket, Tensor], add_noise: AddNoise, divisor: float, codec: ReduceCodec
) -> None:
    """Sum over the holders in half precision. Each then adds all the noise, which stays fp32."""
    sent = [codec.encode(values) if b.holders.size > 1 else values for b, values in sums.items()]
    works = [_start_sum(rounded, b.holders) for rounded, b in zip(sent, sums, strict=True)]
    for (bucket, values), rounded, work in zip(sums.items(), sent, works, strict=True):
        if work is not None:
            work.wait()
            codec.add_decoded(values.zero_(), rounded)
        add_noise(values, bucket.all_runs, divisor)


def _start_sum(values: Tensor, holders: Ranks) -> Any:
    work: Any = None
    for group in holders.groups:
        if work is not None:
            work.wait()
        work = dist.all_reduce(values, group=group, async_op=True)
    return work
