"""Tests that no example changes the gradient that the loss gives another's outputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fsdp_dp.clipping.forward.call import trace_to_model
from fsdp_dp.clipping.loop import faults
from fsdp_dp.clipping.loop.owners import Owners, sorts_before
from fsdp_dp.clipping.loop.replacing import ReplacingReplay
from fsdp_dp.documents import Documents
from fsdp_dp.following.replay import Values
from fsdp_dp.following.trace import MANY, Node, Origin, Ref
from fsdp_dp.precision.dtypes import wide
from fsdp_dp.privacy.sampling.passes import NOBODY
from fsdp_dp.trees import tensors_in

_DIRECTIONS, _AT_ONCE = 4, 2**20  # onto which the features are projected, and elements at a time


class Loss(NamedTuple):
    """The loss of one backward."""

    value: Ref
    calls: Mapping[Node, Sequence[int]]  # of the model, with the results that got a gradient
    rows: int
    owners: Owners
    documents: Documents | None  # which count as the rows, if the calls are on a packed one

    @property
    def may_hold_sizes(self) -> bool:
        """Whether a number among its operands may have been computed from a batch's shape."""
        origins = self.value.node.origins
        return not origins or any(origin.size_was_read for origin in origins)


class OutputGradients:
    """Makes a replay's outputs differentiable, and takes their gradients."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._edges: list[GradientEdge] = []
        self.all_reached = True

    def attach(self, call: Node, results: list[Any]) -> list[Any]:
        for slot in self._loss.calls[call]:
            if (result := results[slot]) is None:
                self.all_reached = False
                continue
            with torch.enable_grad():  # as a leaf it would live until the backward ends
                results[slot] = result + result.new_zeros((), requires_grad=True)
            self._edges.append(get_gradient_edge(results[slot]))
        return results

    def take(self, values: Values) -> list[Tensor]:
        edges, self._edges = self._edges, []
        loss = values[self._loss.value.node][self._loss.value.slot]
        values.clear()
        try:
            found = torch.autograd.grad(loss, edges, allow_unused=True)  # type: ignore[arg-type]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # the replay has lost the way from the outputs to the loss
            found = ()
        gradients = [gradient for gradient in found if gradient is not None]
        self.all_reached &= bool(gradients) and len(gradients) == len(edges)
        return gradients

    def sketches(self, values: Values) -> list[Tensor]:
        if documents := self._loss.documents:
            return [documents.by_document(sketch_of_row(g, documents)) for g in self.take(values)]
        return list(map(_sketch, self.take(values)))


class LossReplay(ReplacingReplay):
    """Replaces the examples of `origins`, and with `owners` the outputs' rows."""

    def __init__(self, loss: Loss, origins: Sequence[Origin], owners: Sequence[int] | None) -> None:
        calls = list(loss.calls)
        super().__init__(
            [loss.value], (), origins, calls, owners, sorts_before(calls), documents=loss.documents
        )
        self.gradients, self._loss = OutputGradients(loss), loss

    def row_wise(self, node: Node, arguments: Any) -> list[Any]:
        results = super().row_wise(node, arguments)
        return self.gradients.attach(node, results) if node in self.stops else results

    def row_codes(self) -> Tensor:
        """Return the rounds in which the gradient of each row moved."""
        rows = self._loss.rows
        codes = torch.zeros(rows, dtype=torch.long, device="cpu")
        for own in self.find_codes(self.gradients.sketches, rows, differentiable=True):
            codes |= own
        return codes

    def culprits(self) -> str:
        """Quote the lines where examples meet, but for a last mean if there are others."""
        merges = self.merges()
        return self.lines(
            [n for n in merges if n is not self._loss.value.node] or merges, self._loss.value.node
        )


def check(loss: Loss) -> tuple[str | None, LossReplay]:
    """Return why the loss is refused, if it is, and the replay that has replaced the outputs."""
    origins = sorted(loss.value.node.origins - {MANY}, key=lambda origin: origin.number)
    examples = None if loss.owners.guessed else loss.owners.examples
    if examples is not None:
        own = loss.owners.origins
        origins = [*own, *(origin for origin in origins if origin not in own and not origin.over)]
        total = sum(origin.size for origin in origins)
        owners = [total + row if e == NOBODY else e for row, e in enumerate(examples)]
        replay = LossReplay(loss, origins, owners)
    else:
        owners = list(range(loss.rows))
        replay = LossReplay(loss, (), owners)
    mixes = faults.LOSS_CROSSES_BORDERS if loss.documents else faults.LOSS_MIXES
    if (replay.row_codes() & ~replay.codes[owners]).any():
        return mixes + replay.culprits(), replay
    if examples is not None:
        moved = replay.moved_by_other_records(loss.rows).tolist()
        if any(flag and example != NOBODY for flag, example in zip(moved, examples, strict=True)):
            return faults.OTHER_RECORDS + replay.lines(replay.foreign(), loss.value.node), replay
    elif sum(origin.size for origin in origins) > 1:  # whose each row is, only the targets know
        targets = LossReplay(loss, origins, None)
        if not targets.fit_one_example(targets.row_codes()).all():
            return mixes + targets.culprits(), replay
    return None, replay


def has_unfollowed_terms(replay: LossReplay) -> bool:
    """Tell whether a constant of the loss is in truth made of the model's outputs."""
    return any(trace_to_model(t) for t in tensors_in(replay.arguments) if t.requires_grad)


def sketch_of_row(gradient: Tensor, documents: Documents) -> Tensor:
    """Like `_sketch`, but the tokens of a packed row are kept apart if they come last."""
    return (
        gradient if gradient.dim() - 1 in documents.axes_of(gradient.shape) else _sketch(gradient)
    )


def _sketch(gradient: Tensor) -> Tensor:
    """Return `gradient` with its features, which may be a vocabulary, projected onto a few."""
    if gradient.dim() < 2 or gradient.shape[-1] <= 4 * _DIRECTIONS or not gradient.numel():
        return gradient
    features, generator = gradient.shape[-1], torch.Generator().manual_seed(0)
    directions = torch.randn(features, _DIRECTIONS, generator=generator, device="cpu")
    directions = directions.to(gradient.device, wide(gradient.dtype))
    parts = gradient.flatten(0, -2).split(max(_AT_ONCE // features, 1))
    with torch.autocast(gradient.device.type, enabled=False):
        projected = torch.cat([part.to(directions) @ directions for part in parts])
    return projected.unflatten(0, gradient.shape[:-1])
