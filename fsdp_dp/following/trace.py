"""The record of what the loop does with followed tensors. See Note [Following]."""

import enum
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_dp.documents import Documents
from fsdp_dp.following.numbers import Numbers

_IN_USE = 3  # the origins that a model saw last, whose nodes are kept
_RECENT = 32  # operations that are kept though their results are gone
_MOST_ORIGINS = 32  # of one node, such as a running total
_NUMBERS = itertools.count()


@dataclass(eq=False)
class Origin:
    """One micro-batch of `size` examples."""

    size: int
    indices: Sequence[int] = ()  # in the data set
    collation: Any = None  # the `Collation` that made it
    documents: Documents | None = None  # if the examples are packed into one row
    width: int = 1  # the second size of its first tensor that has one, which may be padded
    sources: list["weakref.ref[Node]"] = field(default_factory=list)
    number: int = field(default_factory=_NUMBERS.__next__)
    trained: bool = False  # whether a step has taken it
    over: bool = False  # whether the loop has moved on, so that its nodes may be forgotten
    size_was_read: bool = False
    left_torch: bool = False  # whether Python or NumPy holds some of its values, row by row


# Stands for the origins of a node that has too many.
MANY = Origin(0, trained=True, over=True)


class Kind(enum.Enum):
    SOURCE = enum.auto()
    OPERATION = enum.auto()
    # A private model's call, or a backward. Row i of the results depends on row i of the operands.
    ROW_WISE = enum.auto()
    FORGOTTEN = enum.auto()


class Result(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Node:
    """One operation. In its `arguments`, a `Ref` stands for each followed tensor."""

    __slots__ = (
        "__weakref__",
        "any_width",
        "arguments",
        "autocast",
        "differentiable",
        "func",
        "in_function",
        "inputs",
        "kind",
        "leaf",
        "line",
        "number",
        "operands",
        "origins",
        "results",
        "signature",
        "values",
    )

    def __init__(
        self,
        kind: Kind,
        func: Any,
        arguments: tuple[Sequence[Any], dict[str, Any]],
        operands: Sequence["Node"],
        signature: int,
    ) -> None:
        self.kind, self.func, self.arguments, self.operands = kind, func, arguments, operands
        self.signature, self.number = signature, next(_NUMBERS)
        self.origins = _origins_of(operands)
        self.results: list[Result] = []
        # A source's tensor, samples of a row-wise node's results, or a likelihood's target.
        self.values: list[Tensor] = []
        self.leaf = -1  # a source's place among the batch's tensors
        self.inputs = 0  # the signature of a row-wise node's operands, which its own leaves out
        self.line: tuple[CodeType, int] | None = None  # of the user's code
        self.differentiable = False  # whether autograd was on
        self.in_function = False  # whether it ran in an autograd function's forward
        self.autocast: torch.dtype | None = None
        self.any_width = False  # whether a row-wise node's results are known not to see padding

    @property
    def name(self) -> str:
        return getattr(self.func, "__name__", "").strip("_")

    def forget(self) -> None:
        """Let go of the batch and the constants."""
        self.kind, self.arguments, self.operands, self.values = Kind.FORGOTTEN, ((), {}), (), []
        self.signature = 0


class Ref:
    """Result number `slot` of `node`."""

    __slots__ = ("node", "slot")

    def __init__(self, node: Node, slot: int) -> None:
        self.node, self.slot = node, slot


@dataclass
class Backward:
    """A backward that the user has started from a followed `loss`."""

    loss: Ref
    afterwards: list[Callable[[], None]] = field(default_factory=list)


class Trace:
    """What outlasts one operation. There is one, as batches pass between threads and models."""

    def __init__(self) -> None:
        # The latest write to each storage, which its other views depend on too.
        self.writes: weakref.WeakKeyDictionary[Any, Node] = weakref.WeakKeyDictionary()
        self.numbers: Numbers[Node] = Numbers()
        self.backward: Backward | None = None  # while one runs
        self.public: weakref.WeakSet[Any] = weakref.WeakSet()  # models that are ordinary for now
        self.recent: deque[Node] = deque(maxlen=_RECENT)
        self._nodes: deque[weakref.ref[Node]] = deque()
        self._in_use: list[Origin] = []

    def add(self, node: Node) -> None:
        if len(node.origins) > _MOST_ORIGINS:
            node.forget()
            node.origins = frozenset([MANY])
        else:
            self._nodes.append(weakref.ref(node))
            self.recent.append(node)

    def note_use(self, origins: Iterable[Origin]) -> None:
        """Note that a model is called on these."""
        current = list(origins)
        if new := [origin for origin in current if origin not in self._in_use]:
            earlier = [origin for origin in self._in_use if origin not in current]
            for origin in earlier[:-_IN_USE]:
                origin.over = True
            self._in_use = earlier[-_IN_USE:] + current
            for origin in new:
                origin.over = origin.trained

    def sweep(self, stepped: bool) -> None:
        """Forget the nodes of batches that are over, which a kept loss would keep alive.

        Nodes with no origin last until the loop has `stepped`.
        """
        for _ in range(len(self._nodes)):
            try:
                reference = self._nodes.popleft()
            except IndexError:  # a thread that prefetches sweeps too
                break
            if (node := reference()) is None:
                continue
            if (stepped or node.origins) and all(origin.over for origin in node.origins):
                node.forget()
            else:
                self._nodes.append(reference)
        if stepped:
            self.numbers.clear()
            self.recent.clear()


TRACE = Trace()


def upstream(ends: Iterable[Node], stops: Iterable[Node] = ()) -> list[Node]:
    """Return `ends` and what they depend on, in the order in which it ran, up to the `stops`."""
    found, stopping = set(ends), set(stops)
    pending = list(found)
    while pending:
        if (node := pending.pop()) not in stopping:
            new = set(node.operands) - found
            found |= new
            pending += new
    return sorted(found, key=lambda node: node.number)


def _origins_of(operands: Sequence[Node]) -> frozenset[Origin]:
    origins = operands[0].origins if operands else frozenset()
    for operand in operands[1:]:
        if operand.origins is not origins:
            origins = origins | operand.origins
    return origins
