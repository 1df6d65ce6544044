"""Tells which of the loader's batches some backward passes were over.

Note [Recognising batches]
Rows that were followed (Note [Following]) name their batch and their examples. Others, such as
those that went through NumPy or a tokenizer, are known only by their order and number. A wrong
Poisson draw soon shows by its size. Fixed batches all have one size, so they are believed only
while the loop reads little ahead.

Both functions take the batches that they recognise off `waiting`. `summed` are the micro-batches
that the step holds already, and `sampled` tells Poisson draws from fixed batches.
"""

from collections import Counter, deque
from itertools import accumulate, islice
from typing import NamedTuple

from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.following.trace import Origin
from fsdp_dp.identity import Identity
from fsdp_dp.privacy.sampling.batches import MicroBatch
from fsdp_dp.privacy.sampling.passes import Pass

_MOST_AHEAD = 2  # batches; a framework and its user may each prefetch one
_EMPTY = "the loop seems to skip empty batches, which makes its steps depend on the data"


class Match(NamedTuple):
    """The micro-batches that the passes are taken to be over. For the rest, see `Step`."""

    batches: list[MicroBatch]
    doubt: str | None = None
    copies: int = 0
    dropped: bool = False


def match_by_origin(
    passes: list[Pass],
    waiting: deque[MicroBatch],
    summed: list[MicroBatch],
    sampled: bool,
    failed: MicroBatch | None,
) -> Match:
    """Match passes that were followed. Batches that wait before theirs count as skipped."""
    counts: Counter[Origin | None] = Counter()
    for record in passes:
        counts.update({origin: len(own) for origin, own in record.by_origin().items()})
    places = [place for place, b in enumerate(waiting) if b.origin in counts]
    taken = list(islice(waiting, places[-1] + 1 if places else 0))
    draws = {(b.epoch, b.draw) for b in (*summed, *(taken[place] for place in places))}
    used = [b for b in taken if b.origin in counts or (not b.size and (b.epoch, b.draw) in draws)]
    skipped = [b for b in taken if b not in used]
    if sampled and len(draws) > 1:
        raise _two_draws()
    split = summed or any(b.parts > 1 for b in (*taken, *islice(waiting, 1)))
    if split and (not used or any(sampled or (b.epoch, b.draw) in draws for b in skipped)):
        raise _not_the_next(sum(record.rows for record in passes))
    for _ in taken:
        waiting.popleft()

    strays = sum(record.strays for record in passes)
    copied = any(origin.left_torch for record in passes for origin in record.origins)
    copies = max(len(counts), 1) + (strays if copied else 0)
    partial = [b for b in used if counts[b.origin] < b.size]
    doubt = None
    if len(places) < len(counts):
        doubt = "its batch was trained on before, or is another loader's"
    elif strays:
        doubt = "the model got rows that were not made from the loader's batch"
    elif not used:
        doubt = "the model got none of the batch's examples"
    elif any(b is not failed for b in partial):
        doubt = "the model got only some of the batch's examples"
    elif skipped and sampled:
        doubt = "the loop skipped a batch" if all(b.size for b in skipped) else _EMPTY
    return Match(used, doubt, copies, dropped=any(b is failed for b in partial))


def match_by_size(
    passes: list[Pass],
    waiting: deque[MicroBatch],
    summed: list[MicroBatch],
    sampled: bool,
    latest: Origin | None,
    earlier_calls: list[Identity],
) -> Match:
    """Match the next batches, if they have as many examples as the passes.

    `latest` was handed out last, and `earlier_calls` are those of the previous match's passes.
    """
    sizes = [record.size for record in passes]
    used = _next_of_sizes(sizes, waiting)
    while used is None and sizes and not sampled and not summed and _next_ends_epoch(waiting):
        waiting.popleft()  # the loop skipped an epoch's short last batch
        used = _next_of_sizes(sizes, waiting)
    if used is None:
        _refuse_misuse(passes, waiting, summed, sampled)
        copies = _most_copies(passes, waiting) + _copies_in_extra_rows(passes, waiting, latest)
        skips = len(waiting) > 1 and waiting[0].size == 0
        if waiting and not sampled:
            waiting.popleft()
        reason = _EMPTY if skips else "the model's rows are not the loader's next batch"
        return Match([], reason, copies)

    if sampled and len({b.number for b in (*summed, *used)}) > 1:
        raise _two_draws()
    copies = _most_copies(passes, waiting)
    for _ in used:
        waiting.popleft()
    own = {b.origin for b in used}
    others = any(p.origins and own.isdisjoint(p.origins) for p in passes)
    doubt = None
    if others or any(call in earlier_calls for p in passes if p.rows for call in p.calls):
        doubt = "its batch was trained on before, or is not the loader's next"
    elif not sampled and len(waiting) > _MOST_AHEAD and not any(p.origins for p in passes):
        doubt = "the loop reads so far ahead that its batches cannot be told apart"
    return Match(used, doubt, copies)


def _next_of_sizes(sizes: list[int], waiting: deque[MicroBatch]) -> list[MicroBatch] | None:
    first = list(islice(waiting, len(sizes) or 1))
    if sizes and [b.size for b in first] == sizes:
        return first
    # The loop may cut or join batches itself, or skip the backward of an empty one.
    for count, total in enumerate(accumulate(b.size for b in waiting), 1):
        joined = total > first[0].size > 0 and len(waiting) - count <= _MOST_AHEAD
        if total == sum(sizes) and (count == 1 or joined):
            return list(islice(waiting, count))
        if total > sum(sizes):
            break
    return None


def _next_ends_epoch(waiting: deque[MicroBatch]) -> bool:
    return len(waiting) > 1 and waiting[0].epoch is not waiting[1].epoch


def _most_copies(passes: list[Pass], waiting: deque[MicroBatch]) -> int:
    """Return how many clipped gradients of one example the passes hold, if no row is a copy."""
    if len(waiting) > 1 and any(len(set(p.calls)) > 1 for p in passes):
        return 2 * len(passes)  # rows of two batches may have been clipped as one
    return len(passes)


def _copies_in_extra_rows(
    passes: list[Pass], waiting: deque[MicroBatch], latest: Origin | None
) -> int:
    """Return how many more they may hold if their sizes are not those of any batch."""
    if latest is None:
        return 0
    if any(p.examples is not None for p in passes) and not latest.left_torch:
        return 0  # the others are generated
    # Every row beyond one for each example may be a copy of the same.
    size = waiting[0].size if waiting else latest.size
    extra = sum(max(p.size - max(size, 1), 0) for p in passes)
    # A row that all examples are packed into is replaced by another, which moves twice as far.
    packed = sum(p.size == 1 and size > 1 and bool(p.origins) for p in passes)
    return extra + packed


def _refuse_misuse(
    passes: list[Pass], waiting: deque[MicroBatch], summed: list[MicroBatch], sampled: bool
) -> None:
    if not passes:
        raise RuntimeError(
            "optimizer.step() has no new gradients to apply; call loss.backward() on the "
            "model's output before each step"
        )
    size, total = waiting[0].size if waiting else 0, sum(p.size for p in passes)
    if size and sum(p.size * len(set(p.calls)) for p in passes) == size:
        raise UnsupportedModelError(
            "one loss depends on calls of the model that each hold a part of the batch; give "
            "each call all examples in the same order, or call backward once per call"
        )
    if len(passes) > 1 and total > size:
        if sampled and total in accumulate(b.size for b in waiting):
            raise _two_draws()
        if size and total % size == 0:
            raise two_passes()
    if summed or (waiting and waiting[0].parts > 1):
        raise _not_the_next(total)


def _not_the_next(rows: int) -> RuntimeError:
    return RuntimeError(
        f"the model got {rows} examples, which is not the loader's next micro-batch; where draws "
        "are split, train on every batch that the loader yields, empty ones too, in order"
    )


def two_passes() -> RuntimeError:
    return RuntimeError(
        "two backward passes over the same examples in one step would count each of them twice; "
        "add the losses and call backward once. For the gradient by the model's input, use "
        "torch.autograd.grad"
    )


def _two_draws() -> RuntimeError:
    return RuntimeError(
        "one step summed two Poisson draws, which can hold an example twice; call "
        "optimizer.step() after every backward, and get a larger batch from the loader's "
        "batch_size with max_physical_batch_size"
    )
