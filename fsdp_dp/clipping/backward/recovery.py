"""Lets the loop retry or drop a micro-batch whose backward has raised.

Note [Failed backwards]
A backward counts only once it has ended, with the checks of its loss. Until then it writes to
copies of the sums that earlier micro-batches have left, and the ledger knows nothing of it. So one
that raises leaves no trace, and a retry, whole or in pieces, is an ordinary backward.

A drop is not free. Memory runs out on large batches, so which examples are missing depends on the
data. The step is charged with no amplification, as after any batch that the loop has skipped.

An error in the loss passes through none of the engine's code. It shows at the next forward or step,
as a backward that has started and has never reached the model.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch

from fsdp_dp import torch_compat
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.following.trace import TRACE, Backward
from fsdp_dp.parallel.accumulator import Accumulator
from fsdp_dp.parallel.failures import ShardFailures
from fsdp_dp.parallel.layout import Layout
from fsdp_dp.privacy.accounting.ledger import Ledger


class Recovery:
    """Call `notice_failure` before each forward, backward and step. See Note [Failed backwards]."""

    def __init__(self, layout: Layout, accumulator: Accumulator, ledger: Ledger) -> None:
        self._accumulator, self._ledger, self._shards = accumulator, ledger, ShardFailures(layout)
        self._in_forward = False
        self._backwards: int | None = None  # the process's count, while a forward awaits its own
        # A backward whose sum is complete, and what is to be done when it has ended.
        self._pending: tuple[Backward | None, Callable[[], None]] | None = None

    def begin_forward(self) -> None:
        self._in_forward = True

    def end_forward(self) -> None:
        if self._in_forward:
            self._in_forward, self._backwards = False, torch_compat.count_backwards()

    def notice_failure(self) -> None:
        """Undo what has raised outside `watching`. Raise if the shards cannot go on together."""
        if self._pending is not None and self._pending[0] is TRACE.backward:
            self._commit()  # a reentrant checkpoint runs several backwards inside one
        unreached = False
        if (before := self._backwards) is not None and not torch_compat.in_a_backward():
            self._backwards = torch_compat.count_backwards()
            unreached = self._backwards > before + 1
        if unreached or self._in_forward or self._pending is not None:
            self._ledger.matcher.note_failure()
            self._undo(inside_model=self._in_forward)
        self._shards.require_alike()

    def reach_model(self) -> None:
        """Do as `notice_failure` does, in a backward that has got as far as the model."""
        self._backwards = None
        self.notice_failure()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Return a context that adds nothing to the sum if it raises. All shards enter it."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, UnsupportedModelError):
                self._ledger.matcher.note_failure()
            self._undo(inside_model=True)
            if isinstance(error, torch.OutOfMemoryError):  # its handler may start collectives
                self._shards.require_alike()
            raise

    def commit_at_the_end(self, then: Callable[[], None]) -> None:
        """Keep what the running backward has added, and call `then`, unless it still raises."""
        self._pending = TRACE.backward, then
        if TRACE.backward is None:
            self._commit()
        else:
            TRACE.backward.afterwards.append(self._commit)

    def forget_pending(self) -> None:
        self._pending = None

    def _commit(self) -> None:
        if self._pending is not None:
            (_, then), self._pending = self._pending, None
            self._accumulator.commit()
            then()

    def _undo(self, inside_model: bool) -> None:
        self._in_forward, self._backwards, self._pending = False, None, None
        self._accumulator.roll_back()
        self._shards.announce(inside_model)
