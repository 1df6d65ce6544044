"""Tests the divisor of a mean cross entropy whose targets do not come from the loader.

No replay can replace such targets. So this counts what each example adds to the divisor, which must
be the same for all.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fsdp_dp.clipping.loop import faults
from fsdp_dp.clipping.loop.loss import Loss
from fsdp_dp.clipping.loop.replacing import ReplacingReplay
from fsdp_dp.following import operations as ops
from fsdp_dp.following.lines import quoted
from fsdp_dp.following.replay import Values
from fsdp_dp.following.trace import Node, Ref, upstream

_CLASSES = 8  # whose scores show which example a label belongs to


def look_unequal(loss: Loss) -> bool:
    """Tell cheaply whether to `check`, by the labels on the host, in either usual order."""
    for node in _means(loss):
        if node.values[0].is_cpu and node.values[0].numel() % loss.rows == 0:
            shares = _shares(node)
            sums = shares.reshape(loss.rows, -1).sum(1), shares.reshape(-1, loss.rows).sum(0)
            if not any(map(_are_equal, sums)):
                return True
    return False


def check(loss: Loss) -> str | None:
    """Return a fault if the model's rows add unequally to a divisor."""
    for node in _means(loss):
        if isinstance(scores := node.arguments[0][0], Ref):
            shares = _shares(node).cpu()
            owned = _owners(loss, scores, len(shares))
            if owned.any(0).all() and not _are_equal((owned[owned.any(1)] * shares).sum(1)):
                return faults.LOSS_MIXES + quoted([node.line])
    return None


def _means(loss: Loss) -> Iterator[Node]:
    for node in upstream([loss.value.node], loss.calls):
        if node.func in ops.LIKELIHOODS and node.values:
            (target,), (args, options) = node.values, node.arguments
            followed = isinstance(args[1], Ref) and args[1].node.origins
            has_labels = target.numel() > 1 and not target.is_floating_point()
            if has_labels and not followed and options["reduction"] == "mean":
                yield node


def _shares(node: Node) -> Tensor:
    """Return what each label adds to the divisor."""
    target, options = node.values[0].flatten(), node.arguments[1]
    counts = target != options["ignore_index"]
    weight = options["weight"]
    return weight[target * counts] * counts if isinstance(weight, Tensor) else counts


def _owners(loss: Loss, scores: Ref, labels: int) -> Tensor:
    """Return flags of shape (the model's rows, labels)."""

    def look(values: Values) -> list[Tensor]:
        return [values[scores.node][scores.slot][:, :_CLASSES].movedim(1, -1).flatten(0, -2)]

    replay = ReplacingReplay(
        [scores], (), (), list(loss.calls), range(loss.rows), documents=loss.documents
    )
    (codes,) = replay.find_codes(look, labels, differentiable=False)
    return replay.codes[:, None] == codes


def _are_equal(sums: Tensor) -> bool:
    return torch.allclose(sums, sums[0])
