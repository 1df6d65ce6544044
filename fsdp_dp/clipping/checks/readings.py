"""Picks, among the ways in which a reduction may hold the examples, one that keeps them apart."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from fsdp_dp.clipping.forward.own_loss import OwnLoss
from fsdp_dp.clipping.forward.reductions import OwnersKind


def unmixed_readings(
    loss: OwnLoss, changed: Sequence[tuple[Tensor, OwnLoss]], allowed: float
) -> dict[Hashable, OwnersKind]:
    """Return a reading for each reduction in which no example that was kept has moved.

    `changed` has, for each round, the examples that it kept and the loss that it gave. Where the
    data does not tell, as with a mask of ones, a reduction is read like the others of its shape.
    """
    alike = [(kept, other) for kept, other in changed if other.readings == loss.readings]
    found = []
    for index, own in enumerate(loss.readings):
        if own is not None:
            before = loss.inputs[index].cpu().double()
            limit = allowed * before.nan_to_num(0, 0, 0).abs().max()
            moved = [(other.inputs[index].cpu() - before)[:, kept].abs() for kept, other in alike]
            rows = enumerate(own.kinds)
            found.append(
                (own, [kind for n, kind in rows if not any((m[n] > limit).any() for m in moved)])
            )
    chosen = {}
    for own, kinds in found:
        certain = [left[0] for other, left in found if other.shape == own.shape and len(left) == 1]
        if kinds:
            chosen[own.key] = next((kind for kind in certain if kind in kinds), kinds[0])
    return chosen
