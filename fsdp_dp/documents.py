"""The records of a batch whose collate function has packed them into one row.

Note [Packed rows]
Such a batch has tensors of shape (1, N, ...), and one that marks the borders. The loader reads the
*documents* off that on the host, one for each record. The model runs on the row as it is, and its
forward is followed like that of a single example. From its own loss on, each document is an
example: the probe finds the axis on which each use holds the N tokens, and that is what a plan
keeps. The lengths come with each call.

Nothing is taken on trust from the marks. The checks replace documents and run some alone, and so
refuse a collate function, a model or a loss in which anything crosses a border.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

_WHOLE_NUMBERS = (torch.int32, torch.int64)


class Documents:
    """B runs of tokens of these `lengths`, N in all. There are none in an empty batch's row.

    `ignored` counts for each the batch's tensors in which it starts with a negative number, as it
    must in labels that are shifted. A check holds only for rows of the same `kind`.
    """

    in_use = False  # whether this process has met any

    def __init__(self, lengths: Sequence[int], ignored: Sequence[int] = ()) -> None:
        Documents.in_use = True
        self.kind = "packed", min(ignored[1:], default=0)
        # The document that is likeliest to get a label of the next.
        self.exposed = list(ignored[1:]).index(self.kind[1]) if ignored else 0
        self.lengths, self.edges = tuple(lengths), (0, *itertools.accumulate(lengths))
        self.count, self.tokens = len(self.lengths), self.edges[-1]
        self._on_device: dict[tuple[str, torch.device], Tensor] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Documents) and self.lengths == other.lengths

    def __hash__(self) -> int:
        return hash(self.lengths)

    def owners(self, device: torch.device | str = "cpu") -> Tensor:
        """Return each token's document, (N,)."""
        return self._table("_owners", torch.device(device))

    def axes_of(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the axes that run over the tokens, in an argument or an output of this shape."""
        shape, tokens = tuple(shape), self.tokens
        if len(shape) == 4 and shape[0] == 1 and shape[2:] == (tokens, tokens):  # a mask
            return 2, 3
        if shape[:1] == (1,) and tokens in shape[1:]:
            return (shape.index(tokens, 1),)
        if shape[:1] == (tokens,):
            return (0,)
        return (2,) if shape[1:] == (1, tokens) else ()  # several kinds of position

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Return a view of each document's part, of the tokens or else of the first axis."""
        if not (axes := self.axes_of(tensor.shape)):
            return list(tensor.unflatten(0, (self.count, -1)))
        pieces = [tensor] * self.count
        for axis in axes:
            runs = zip(pieces, self.edges, self.lengths, strict=False)
            pieces = [piece.narrow(axis, start, length) for piece, start, length in runs]
        return pieces

    def by_document(self, tensor: Tensor) -> Tensor:
        """Return a tensor that runs over the tokens as (B, longest, ...), filled up with zeros.

        Any other is returned as it is.
        """
        if not (axes := self.axes_of(tensor.shape)):
            return tensor
        slots = self._table("_slots", tensor.device)
        rows = tensor.movedim(axes[0], 0)
        return torch.cat([rows, torch.zeros_like(rows[:1])])[slots]

    def spread(self, values: Tensor, shape: Sequence[int]) -> Tensor | None:
        """Return one value per document for each token, to broadcast to a `shape` that has them."""
        if not (axes := self.axes_of(shape)):
            return None
        sizes = [-1 if axis == axes[0] else 1 for axis in range(len(shape))]
        return values[self.owners(values.device)].view(sizes)

    def repacked(
        self, tensor: Tensor, order: Sequence[int], other: "Documents | None" = None
    ) -> Tensor:
        """Return a tensor of the batch as it would be if that held the documents in this `order`.

        They are cut to the lengths of `other`.
        """
        other = other or Documents([self.lengths[number] for number in order])
        if self._is_offsets(tensor):
            return tensor.new_tensor(other.edges)
        if not (axes := self.axes_of(tensor.shape)):
            return tensor[list(order)] if tensor.shape[:1] == (self.count,) else tensor
        if _differs_by_a_constant(tensor, self._owners) and tensor.min() in (0, 1):
            shape = [other.tokens if axis in axes else 1 for axis in range(tensor.dim())]
            return other._owners.to(tensor).view(shape) + tensor.min()
        starts = torch.tensor([self.edges[number] for number in order], device="cpu")
        places = (starts[other._owners] + other._positions).to(tensor.device)
        for axis in axes:
            tensor = tensor.index_select(axis, places)
        return tensor

    def refilled(self, tensor: Tensor, donors: Tensor) -> Tensor:
        """Return a tensor of the batch in which document i holds the tokens of `donors[i]`.

        They are stretched to its length, from the first to the last, so the borders stay.
        """
        axes = self.axes_of(tensor.shape)
        if self.marks_borders(tensor) or len(axes) > 1:
            return tensor
        if not axes:
            return tensor[donors.to(tensor.device)] if tensor.shape[:1] == donors.shape else tensor
        last, starts = (torch.tensor(own, device="cpu") for own in (self.lengths, self.edges))
        last, donors = last - 1, donors[self._owners]
        own = last[self._owners].clamp(min=1)
        places = starts[donors] + (self._positions * last[donors] + own - 1) // own
        return tensor.index_select(axes[0], places.to(tensor.device))

    def marks_borders(self, tensor: Tensor) -> bool:
        """Tell whether `tensor` holds the positions, the documents' numbers or their offsets."""
        counting = self._positions, self._owners
        return self._is_offsets(tensor) or any(_differs_by_a_constant(tensor, t) for t in counting)

    def _is_offsets(self, tensor: Tensor) -> bool:
        return tensor.shape == (self.count + 1,) and tuple(tensor.tolist()) == self.edges

    def _table(self, name: str, device: torch.device) -> Tensor:
        if (name, device) not in self._on_device:
            with torch.inference_mode(False):
                self._on_device[name, device] = getattr(self, name).to(device, non_blocking=True)
        return self._on_device[name, device]

    @functools.cached_property
    def _owners(self) -> Tensor:
        return torch.from_numpy(np.repeat(np.arange(self.count), self.lengths))

    @functools.cached_property
    def _positions(self) -> Tensor:
        return torch.from_numpy(np.arange(self.tokens) - np.repeat(self.edges[:-1], self.lengths))

    @functools.cached_property
    def _slots(self) -> Tensor:
        """Each document's tokens, (B, longest), and N beyond its end."""
        edges = np.array(self.edges)[:, None]
        places = edges[:-1] + np.arange(max(self.lengths, default=0))
        return torch.from_numpy(np.where(places < edges[1:], places, self.tokens))


def find_documents(tensors: Sequence[Tensor], records: int) -> Documents | None:
    """Return the documents, if these are the tensors of one row that holds so many records.

    A single record needs none: its row is an ordinary batch.
    """
    rows = [tensor for tensor in tensors if tensor.dim() > 1]
    if records == 1 or not rows or len(rows[0]) != 1:
        return None
    tokens = rows[0].shape[1]
    if not records:
        return None if tokens else Documents(())
    integers = [t for t in tensors if t.dtype in _WHOLE_NUMBERS and t.layout == torch.strided]
    by_token = [t[0].cpu().numpy() for t in integers if tokens and t.shape == (1, tokens)]
    offsets = (t.cpu().numpy() for t in integers if t.shape == (records + 1,))
    for edges in itertools.chain(map(_restarts, by_token), offsets, map(_steps, by_token)):
        spans_the_row = len(edges) == records + 1 and edges[0] == 0 and edges[-1] == tokens
        if spans_the_row and (np.diff(edges) > 0).all():
            ignored = sum((values[edges[:-1]] < 0 for values in by_token), np.zeros(records, int))
            return Documents(np.diff(edges).tolist(), ignored.tolist())
    return None


def document_sums(values: Tensor, documents: Documents) -> Tensor:
    """Return the sum of each document's `values`, (B,).

    They are (N, ...) or (1, N, ...), and may lack the last token, as after a shift of the labels.
    The loop's record has this as one operation, so that a check can move the borders.
    """
    if has_torch_function_unary(values):
        return handle_torch_function(document_sums, (values,), values, documents)
    if (axis := token_axis(values.shape, documents)) is None:
        raise ValueError(f"shape {tuple(values.shape)} does not hold {documents.tokens} tokens")
    each = values.flatten(0, axis)[..., None].flatten(1).sum(1)
    return documents.by_document(F.pad(each, (0, documents.tokens - len(each)))).sum(1)


def token_axis(shape: Sequence[int], documents: Documents) -> int | None:
    """Return the axis along which `document_sums` would add up values of this shape."""
    axis = int(len(shape) > 1 and shape[0] == 1)
    return axis if shape and documents.tokens - shape[axis] in (0, 1) else None


def _restarts(values: np.ndarray) -> np.ndarray:
    """Return the edges that positions such as 0 1 2 0 1 mark, or none."""
    starts = values == values[0]
    counts = (np.diff(values) == 1) | starts[1:]
    return np.append(np.flatnonzero(starts), len(values)) if counts.all() else values[:0]


def _steps(values: np.ndarray) -> np.ndarray:
    """Return the edges that documents' numbers such as 0 0 0 1 1 mark, or none."""
    steps = np.diff(values)
    if values[0] not in (0, 1) or not np.isin(steps, (0, 1)).all():
        return values[:0]
    return np.concatenate([[0], np.flatnonzero(steps) + 1, [len(values)]])


def _differs_by_a_constant(tensor: Tensor, counting: Tensor) -> bool:
    if tensor.dtype not in _WHOLE_NUMBERS or tensor.shape[-1:] != counting.shape:
        return False
    return len((tensor.cpu() - counting).unique()) == 1
