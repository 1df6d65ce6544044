"""Lets the ranks of a sharded model go on after an error, if it has stopped all at one point.

Otherwise some are inside a collective that the others never join, and the next one would pair the
wrong tensors. So the ranks compare notes in the group's store, which that leaves usable.
"""

import datetime

from fsdp_dp import torch_compat
from fsdp_dp.parallel.layout import Layout

# The ranks wait for each other at every block, so those that fail together are never far apart.
_PATIENCE = datetime.timedelta(seconds=30)


class ShardFailures:
    """After `announce`, call `require_alike` before any collective."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._shards = layout, layout.ranks.shards
        self._keys: list[str] = []  # that all shards must have set
        self._interrupted = False  # whether FSDP2 was left in the middle of a pass
        self._apart = False

    def announce(self, inside_model: bool) -> None:
        """Tell the other shards where this one has failed, without waiting for them."""
        self._interrupted |= inside_model
        if (group := self._shards.group) is not None and self._shards.size > 1:
            point = torch_compat.count_collectives(group)
            self._keys = [f"fsdp_dp/failed/{point}/{rank}" for rank in range(self._shards.size)]
            torch_compat.store_of(group).set(self._keys[self._shards.index], "")

    def require_alike(self) -> None:
        """Raise, from now on, unless all shards have failed where this one last did."""
        if self._keys:
            keys, self._keys = self._keys, []
            try:
                torch_compat.store_of(self._shards.group).wait(keys, _PATIENCE)
            except RuntimeError:
                self._apart = True
        if self._apart:
            raise RuntimeError(
                "a forward or backward has raised on this rank, but not at the same point on all "
                "ranks that share the model, so they cannot go on together. End the job and resume "
                "it from a checkpoint; if memory ran out, lower max_physical_batch_size"
            )
        if self._interrupted:  # only now, as this waits for the gathers that are under way
            self._interrupted = False
            self._layout.end_pass()
