"""Replays the loop in rounds, each with about half of the examples replaced by others.

Each example is replaced in a set of rounds of its own, its code, and no code contains another. So
the rounds in which a value moves spell out whose it is, and one that two examples move fits none.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_dp.clipping.checks.rounds import codes_of, kept_examples, rounds_for
from fsdp_dp.clipping.checks.tolerances import relative_change_by_row, rounding_allowed
from fsdp_dp.documents import Documents
from fsdp_dp.following import operations as ops
from fsdp_dp.following.collate.findings import RecordLayout, may_index
from fsdp_dp.following.lines import quoted
from fsdp_dp.following.replay import Replay, Values
from fsdp_dp.following.trace import Kind, Node, Origin, Ref
from fsdp_dp.trees import tensors_in

Look = Callable[[Values], list[Tensor]]

_PROBED_ROWS, _PROBED_OTHERS = 64, 4  # entries on each axis of a result that are compared


class ReplacingReplay(Replay):
    """Replaces the examples of `origins`, which are numbered in a row.

    `owners` gives the example of each row of the `stops`, and of the sources with no origin. The
    `sorts` keep the order that they found, as the rows would otherwise move with the data. If the
    stops are calls on a packed row, its `documents` count as their rows.
    """

    def __init__(
        self,
        refs: Sequence[Ref],
        also: Sequence[Node],
        origins: Sequence[Origin],
        stops: Sequence[Node] = (),
        owners: Sequence[int] | None = None,
        sorts: Sequence[Node] = (),
        tolerance: float = 1e-4,
        documents: Documents | None = None,
    ) -> None:
        super().__init__(refs, also, stops)
        self._starts, self.examples, self._documents = {}, 0, documents
        for origin in origins:
            self._starts[origin], self.examples = self.examples, self.examples + origin.size
        self._owners = None if owners is None else torch.tensor(list(owners), device="cpu")
        self.examples = max([self.examples, *(owner + 1 for owner in owners or ())])
        self._rounds = kept_examples(self.examples, rounds_for(self.examples))
        self.codes = codes_of(self._rounds)
        self.donors = 0  # seeds the choice of the example that replaces each
        self._orders: dict[Node, Tensor | None] = dict.fromkeys(sorts)
        self._tolerance = rounding_allowed(True).same_kernels if self.half else tolerance
        # Of the run under way.
        self._replaced: Tensor | None = None
        self._disturbed = False
        self.probes: dict[Node, Tensor] = {}
        self._shapes: list[torch.Size] = []  # of the matrix products
        # Of the run on the real examples.
        self._real: dict[Node, list[Tensor]] = {}  # the operands of row-wise nodes
        self._moves: dict[Node, Tensor] = {}
        self.real_probes: dict[Node, Tensor] = {}
        self.complete = True  # whether every round could be compared

    def find_codes(self, look: Look, rows: int, differentiable: bool) -> list[Tensor]:
        """Return for each tensor that `look` gives the rounds in which each of its rows moved.

        One whose length is no multiple of `rows` counts as a single row.
        """
        self._replaced, self._look, self._differentiable = None, look, differentiable
        self._base = self._take()
        self.real_probes, self._base_lost, self._base_shapes = self.probes, self.lost, self._shapes
        self._rows = [rows if t.dim() and len(t) % rows == 0 else 1 for t in self._base]
        # What moves with nothing replaced is the kernels' own noise.
        if (changes := self._changes()) is None:
            self._noise = [0.0] * len(self._base)
        else:
            self._noise = [10 * float(change.max()) for change in changes]
        codes = [torch.zeros(count, dtype=torch.long, device="cpu") for count in self._rows]
        for number, replaced in enumerate(self._rounds):
            self._replaced = replaced
            if (moved := self._moved()) is None:
                self.complete = False
                continue
            codes = [
                code | flags.long() << number for code, flags in zip(codes, moved, strict=True)
            ]
            self._note_moves(number)
        self._replaced = None
        return codes

    def moved_by_other_records(self, rows: int) -> Tensor:
        """After `find_codes`, return which rows move with the `foreign` nodes."""
        moved = torch.zeros(rows, dtype=torch.bool, device="cpu")
        if self.foreign():
            self._disturbed = True
            for flags in self._moved() or ():
                moved |= flags
            self._disturbed = False
        return moved

    def foreign(self) -> list[Node]:
        """Return the nodes that hold earlier batches, or statistics of this one."""
        return list(filter(self._is_foreign, self.nodes))

    def fit_one_example(self, codes: Tensor) -> Tensor:
        """Tell for each code whether a single example explains it."""
        distinct, places = codes.unique(return_inverse=True)
        return (distinct[:, None] & ~self.codes == 0).any(1)[places]

    def merges(self) -> list[Node]:
        """Return the first operations whose results depend on several examples."""
        merged: set[Node] = set()
        first = []
        for node in self.inner:
            if not merged.isdisjoint(node.operands):
                merged.add(node)
            elif node in self._moves and not self.fit_one_example(self._moves[node]).all():
                merged.add(node)
                first.append(node)
        return first

    def lines(self, nodes: Sequence[Node], otherwise: Node) -> str:
        """Quote the user's lines that ran, or else that used, these nodes."""
        users = [user for user in self.nodes if not set(nodes).isdisjoint(user.operands)]
        own = [node.line for node in nodes if node.kind is Kind.OPERATION]
        return quoted(own or [user.line for user in users] or [otherwise.line])

    def source(self, node: Node) -> Tensor:
        tensor = super().source(node)
        if self._disturbed and self._is_foreign(node):
            return _disturbed(tensor)
        if self._replaced is None:
            return tensor
        if not node.origins:
            return self._replace_owned(tensor)
        (origin,) = node.origins
        if origin not in self._starts or not origin.size:
            return tensor
        replaced = self._replaced[self._starts[origin] :][: origin.size]
        if origin.documents and _runs_over_tokens(tensor, origin.documents):
            return _refilled(tensor, origin.documents, replaced, self.donors)
        findings = origin.collation.findings
        found = findings.locate(node.leaf, origin.size, len(origin.sources))
        if isinstance(found, RecordLayout) and found.fits(tensor, origin.size):
            _replace_(found.by_record(tensor), replaced, self.donors)
        elif isinstance(found, list) and not (findings.ragged and may_index(tensor)):
            leaves = torch.tensor(found, device="cpu")
            _replace_(leaves, replaced, self.donors)
            _fill_(tensor, origin.sources[int(leaves[found.index(node.leaf)])]())
        return tensor

    def forgotten(self, node: Node) -> list[Tensor]:
        tensors = super().forgotten(node)
        disturbed = self._disturbed and self._is_foreign(node)
        return list(map(_disturbed, tensors)) if disturbed else tensors

    def row_wise(self, node: Node, arguments: Any) -> list[Any]:
        results = super().row_wise(node, arguments)
        if node in self.stops:
            return [t if t is None else self._replace_owned(t) for t in results]
        operands = [tensor.detach() for tensor in tensors_in(arguments) if tensor.dim()]
        if documents := next((o.documents for o in node.origins if o.documents), None):
            return self._of_documents(node, operands, results, documents)
        pairs = list(zip(self._real.setdefault(node, operands), operands, strict=True))
        for result in results:
            if result is None or not result.dim() or not result.numel():
                continue
            like = [(a, b) for a, b in pairs if a.shape == b.shape and len(a) == len(result)]
            if moved := [relative_change_by_row(a, b, len(a)) > self._tolerance for a, b in like]:
                _replace_(result, torch.stack(moved).any(0), self.donors)
        return results

    def _of_documents(
        self, node: Node, operands: list[Tensor], results: list[Any], documents: Documents
    ) -> list[Any]:
        """Like `row_wise`, for a call on a packed row."""
        own = [documents.by_document(t) for t in operands if documents.axes_of(t.shape)]
        moved = torch.zeros(documents.count, dtype=torch.bool, device="cpu")
        for real, now in zip(self._real.setdefault(node, own), own, strict=True):
            moved |= relative_change_by_row(real, now, documents.count) > self._tolerance
        return [t if t is None else _refilled(t, documents, moved, self.donors) for t in results]

    def operation(self, node: Node, args: Any, kwargs: Any) -> Any:
        if _fills_a_selection(node, args):  # whose values would shift with the selected places
            args = [*args[:2], args[2][:1]]
        result = super().operation(node, args, kwargs)
        if node in self._orders and args[0].dim() == 1:
            if (order := self._orders[node]) is None:
                order = self._orders[node] = result if isinstance(result, Tensor) else result[1]
            return order.clone() if isinstance(result, Tensor) else (args[0][order], order.clone())
        if node.func in ops.PRODUCTS:
            self._shapes.append(result.shape)
        return result

    def observe(self, node: Node, results: list[Any]) -> None:
        if node.kind is Kind.OPERATION and results:
            result = torch.as_tensor(results[0]).detach()
            most = [_PROBED_ROWS, *[_PROBED_OTHERS] * result.dim()]
            steps = (max(size // count, 1) for size, count in zip(result.shape, most, strict=False))
            self.probes[node] = result[tuple(slice(None, None, step) for step in steps)].clone()

    def _take(self) -> list[Tensor]:
        self.probes, self._shapes = {}, []
        return self._look(self.run(self._differentiable))

    def _changes(self) -> list[Tensor] | None:
        """Run again, and return each row's relative change, if the results can be compared."""
        found = self._take()
        same_shapes = [t.shape for t in found] == [t.shape for t in self._base]
        if self.lost != self._base_lost or not same_shapes:
            return None
        return list(map(relative_change_by_row, self._base, found, self._rows))

    def _moved(self) -> list[Tensor] | None:
        if (changes := self._changes()) is None:
            return None
        allowed = self._tolerance
        if self._shapes != self._base_shapes:  # as where a teacher routes its rows
            allowed = rounding_allowed(self.half).other_kernels
        return [c > max(allowed, noise) for c, noise in zip(changes, self._noise, strict=True)]

    def _note_moves(self, number: int) -> None:
        for node, real in self.real_probes.items():
            if (now := self.probes.get(node)) is not None and now.shape == real.shape:
                moved = ((now != real) & (real == real)).flatten().long().cpu() << number
                self._moves[node] = self._moves.get(node, 0) | moved

    def _replace_owned(self, tensor: Tensor) -> Tensor:
        owners = self._owners
        if self._replaced is None or owners is None or not (tensor.dim() and tensor.numel()):
            return tensor
        if self._documents and _runs_over_tokens(tensor, self._documents):
            return _refilled(tensor, self._documents, self._replaced[owners], self.donors)
        if len(tensor) % len(owners) == 0:
            _replace_(tensor.unflatten(0, (len(owners), -1)), self._replaced[owners], self.donors)
        return tensor

    def _is_foreign(self, node: Node) -> bool:
        if node.kind is Kind.SOURCE and node.origins <= self._starts.keys():
            return any(node.leaf in o.collation.findings.statistics for o in node.origins)
        return (
            node.kind in (Kind.SOURCE, Kind.FORGOTTEN) and not node.origins <= self._starts.keys()
        )


def _fills_a_selection(node: Node, args: Sequence[Any]) -> bool:
    """Tell whether this is `x[mask] = constants`, with a mask that is made from the data."""
    if node.name != "setitem" or not isinstance(node.arguments[0][1], Ref):
        return False
    values = node.arguments[0][2]
    has_rows = isinstance(values, Tensor) and values.dim() > args[0].dim() - args[1].dim()
    return has_rows and args[1].dtype == torch.bool


def _replace_(rows: Tensor, replaced: Tensor, seed: int) -> None:
    """Overwrite the `replaced` rows, each always with the same other one."""
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed), device="cpu")
    donors = order.roll(1)[order.argsort()]
    places = replaced.nonzero()[:, 0]
    rows[places.to(rows.device)] = rows[donors[places].to(rows.device)]


def _runs_over_tokens(tensor: Tensor, documents: Documents) -> bool:
    return bool(documents.axes_of(tensor.shape)) or documents.marks_borders(tensor)


def _refilled(tensor: Tensor, documents: Documents, replaced: Tensor, seed: int) -> Tensor:
    donors = torch.arange(documents.count, device="cpu")
    _replace_(donors, replaced, seed)
    return documents.refilled(tensor, donors)


def _fill_(tensor: Tensor, donor: Node | None) -> None:
    """Give a record's own tensor the values of another's, repeated or cut to its size."""
    if donor is not None and donor.values and len(values := donor.values[0].flatten()):
        places = torch.arange(tensor.numel(), device=values.device) % len(values)
        tensor.copy_(values[places].view(tensor.shape))


def _disturbed(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point():
        return 0.75 * tensor
    return (tensor == 0).to(tensor.dtype)
