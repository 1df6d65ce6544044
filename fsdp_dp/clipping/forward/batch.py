"""Finds the examples in a call of the model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsdp_dp.documents import Documents
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.identity import identity_of
from fsdp_dp.trees import children, map_tensors, rebuild, tensors_in


class BatchShape(NamedTuple):
    """What the arguments' shapes suggest, until the output settles the number of examples."""

    examples: int = 1
    lengths: frozenset[int] = frozenset()  # of their other axes


class Batch:
    """The arguments of one call. The examples lie along the first axis of its tensors.

    Or else they are the `documents` of one row, and `shape` is that row's. See Note [Packed rows].
    """

    def __init__(self, arguments: Any, documents: Documents | None = None) -> None:
        self.tensors = tensors_in(arguments)
        self.packed = documents is not None
        self.documents = documents if documents and documents.count else None
        self._shapes = shapes = [t.shape for t in self.tensors if t.dim()]
        self.empty = bool(shapes) and shapes[0][0] == 0 and not _are_empty_bags(shapes)
        likeliest = [shape for shape in shapes if len(shape) > 1 and shape[0] != 1] or shapes
        self._likeliest = likeliest[0] if likeliest and not self.empty else torch.Size([1])
        if self.packed:
            self.empty, self._likeliest = self.documents is None, torch.Size([1])
        lengths = frozenset(size for shape in shapes for size in shape[1:])
        self.shape = BatchShape(max(self._likeliest[0], 1), lengths)
        self.has_numbers = _holds_numbers(arguments)  # such as a list of lengths
        self._arguments = arguments
        self.identity = identity_of(self.tensors)

    @property
    def examples(self) -> int:
        """Their likely number, and 1 for a placeholder."""
        return self.documents.count if self.documents else self.shape.examples

    @property
    def numbers(self) -> list[Any]:
        """The Python numbers among the arguments."""
        args, kwargs = self._arguments
        values = [*args, *kwargs.values()]
        values += [
            entry for value in values if isinstance(value, Mapping) for entry in value.values()
        ]
        return [value for value in values if type(value) in (int, float)]

    def is_batch_independent(self, tensor: Tensor) -> bool:
        """Tell whether an argument is taken to be the same for all examples."""
        examples = self.shape.examples
        if tensor.dim() == 0:
            return True
        if self.documents:
            return False
        if tensor.is_floating_point():
            return len(tensor) == 1 and examples > 1 and tensor is not self.tensors[0]
        if len(tensor) != examples:
            return len(tensor) == 1 or tensor.dim() == 1
        ambiguous = tensor.dim() == 1 and examples in self._likeliest[1:]
        return ambiguous and _is_pattern(tensor)

    def has_row_for_each(self, tensor: Tensor, examples: int) -> bool:
        """Tell an argument that holds the examples from positions or a causal mask of that size."""
        if tensor.shape[:1] != (examples,):
            return False
        if tensor is self.tensors[0] or examples not in self._likeliest[1:]:
            return True
        if not tensor.numel() or not _is_pattern(tensor):
            return True
        if tensor.dim() == 1:
            return not (tensor.diff() == 1).all()
        return bool((tensor == tensor[0]).all())

    def count(self, output: Any) -> tuple[int, tuple[int, ...]]:
        """Return the number of examples, and the sizes of the inputs that hold them."""
        if self.empty:
            return 0, (0,)
        if self.documents:
            return self.documents.count, (self.documents.tokens,)
        shapes = self._shapes
        if len({shape[0] for shape in shapes}) > 1:  # some are shared, such as a causal mask
            leading = next((len(t) for t in tensors_in(output) if t.dim() and t.requires_grad), 0)
            shapes = [shape for shape in shapes if shape[0] == leading]
        if not shapes:
            raise UnsupportedModelError(
                "cannot tell how many examples the model got: its inputs' shapes are "
                f"{[tuple(shape) for shape in self._shapes]}; pass and return tensors that hold "
                "the examples along their first dimension"
            )
        return shapes[0][0], tuple(shape.numel() for shape in shapes)


def with_examples(
    arguments: Any,
    donors: Tensor | None,
    exaggerate: bool = False,
    documents: Documents | None = None,
) -> Any:
    """Return a copy of the arguments in which example i is replaced by example `donors[i]`.

    With `exaggerate`, the replacements' measurements are scaled and shifted far off.
    """
    several = len(tensors_in(arguments)) > 1
    copies: dict[int, Tensor] = {}  # attention tells self- from cross-attention by identity

    def replace(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copy = tensor.clone()
            if donors is not None and documents:
                copy.copy_(documents.refilled(tensor, donors))
            elif donors is not None and tensor.shape[:1] == donors.shape:
                if not (several and _is_pattern(tensor)):
                    copy.copy_(tensor[donors.to(tensor.device)])
                if exaggerate and _holds_measurements(tensor):
                    replaced = (donors != torch.arange(len(donors), device="cpu")).to(tensor.device)
                    copy[replaced] = 8 * copy[replaced] + 8 * copy[replaced].abs().mean()
            copies[id(tensor)] = copy
        return copies[id(tensor)]

    return map_tensors(replace, arguments)


def one_example(arguments: Any, example: int, examples: int, documents: Documents | None) -> Any:
    """Return the arguments for a batch that holds one of the `examples` alone."""
    batch, rows = Batch(arguments), slice(example, example + 1)
    if documents:
        cut = {id(t): documents.repacked(t, [example]) for t in batch.tensors}
    else:
        cut = {id(t): t[rows] for t in batch.tensors if batch.has_row_for_each(t, examples)}

    def alone(tree: Any) -> Any:
        if isinstance(tree, Tensor):
            return cut.get(id(tree), tree)
        if isinstance(tree, np.ndarray):
            return tree[rows] if tree.shape[:1] == (examples,) else tree
        if isinstance(tree, list) and len(tree) == examples and not tensors_in(tree):
            return tree[rows]  # such as lengths
        entries = children(tree)
        return rebuild(tree, {k: alone(v) for k, v in entries.items()}) if entries else tree

    return alone(arguments)


def can_be_exaggerated(arguments: Any, examples: int) -> bool:
    """Tell whether `with_examples` would find any measurements to exaggerate."""
    tensors = (t for t in tensors_in(arguments) if t.shape[:1] == (examples,) and t.numel())
    return any(map(_holds_measurements, tensors))


def _holds_numbers(tree: Any) -> bool:
    if isinstance(tree, list) and tree and isinstance(tree[0], int):
        return True
    return isinstance(tree, np.ndarray) or any(map(_holds_numbers, (children(tree) or {}).values()))


def _holds_measurements(tensor: Tensor) -> bool:
    """Tell whether `tensor` holds floats that are not a mask's, or whole numbers in disguise."""
    if not tensor.is_floating_point():
        return False
    return bool((tensor.frac().abs() > 0).any() or (tensor.dim() > 2 and tensor.max() > 1))


def _are_empty_bags(shapes: list[torch.Size]) -> bool:
    """Tell whether these are an `EmbeddingBag`'s ids, of which there are none, and offsets."""
    return len(shapes) > 1 and len(shapes[0]) == len(shapes[1]) == 1 and shapes[1][0] > 0


def _is_pattern(tensor: Tensor) -> bool:
    """Tell whether `tensor` looks like positions, offsets or a causal mask, and not like data."""
    if tensor.dim() == 1 and tensor.dtype in (torch.int32, torch.int64):
        return bool(tensor[0] == 0 and (tensor.diff() >= 0).all())
    square = tensor.dim() == 2 and len(tensor) == tensor.shape[1]
    return square and torch.equal(tensor[1:, 1:], tensor[:-1, :-1])
