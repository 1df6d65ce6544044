"""Makes private models ordinary for a while, as for public data."""

import contextlib
from collections.abc import Iterable, Iterator

from fsdp_dp.mechanism import Mechanism, mechanism_of


@contextlib.contextmanager
def non_private(mechanisms: Iterable[Mechanism]) -> Iterator[None]:
    """Make ordinary the models of those `mechanisms` that are in use and private."""
    chosen = [m for m in mechanisms if is_in_use(m) and m.hooks.private]
    try:
        for mechanism in chosen:
            switch_off(mechanism)
        yield
    except BaseException:
        for mechanism in chosen:
            mechanism.hooks.make_private(with_all_ranks=False)
        raise
    for mechanism in chosen:
        mechanism.hooks.make_private()


def switch_off(mechanism: Mechanism) -> None:
    """Make the model ordinary, unless what it does then could depend on a draw's size."""
    ledger = mechanism.ledger
    mechanism.clipper.drop_abandoned_draw()
    if ledger.mid_draw or (ledger.cuts_draws and ledger.matcher.mid_step):
        raise RuntimeError(
            "non_private() or disable_hooks() came in the middle of a draw that may be split into "
            "micro-batches. Their number depends on the data, so that of the plain steps would "
            "too; put it after optimizer.step(), under `if not optimizer.accumulating:`"
        )
    mechanism.hooks.make_ordinary()


def is_in_use(mechanism: Mechanism) -> bool:
    """Tell whether its model has neither been made standard, nor private anew."""
    return mechanism_of(mechanism.hooks.recorder.model) is mechanism
