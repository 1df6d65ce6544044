"""What the private loader has handed out."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from fsdp_dp.following.trace import Origin
from fsdp_dp.privacy.sampling.row_order import RowHashes


@dataclass(eq=False)
class Epoch:
    """One loop over the loader."""

    order: Any  # see `Sampler.choose_order`
    start: int = 0  # its first batch, if it was resumed
    paid_at: float = math.inf  # the noise multiplier at which its fixed batches are charged
    handed_out: int = 0  # micro-batches
    draws_handed_out: int = 0  # to their last micro-batch
    trained_on: bool = False
    exhausted: bool = False
    closed: bool = False  # exhausted, or left


class MicroBatch(NamedTuple):
    """Part `part` of `parts` of this rank's share of one draw."""

    epoch: Epoch
    draw: int  # its index in the epoch
    number: int  # see `Share`
    part: int
    parts: int
    size: int
    people: tuple[int, ...]  # how many of the examples each has, in order, if they are the unit
    origin: Origin | None = None
    rows: RowHashes | None = None  # if it has people

    @property
    def ends_draw(self) -> bool:
        return self.part + 1 == self.parts
