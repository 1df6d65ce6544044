"""Runs recorded operations again, and changes nothing that the loop can see."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_dp.following import operations as ops
from fsdp_dp.following.tensor import paused
from fsdp_dp.following.trace import Kind, Node, Ref, Result, upstream
from fsdp_dp.precision.dtypes import HALF
from fsdp_dp.random_state import RandomState
from fsdp_dp.trees import leaves_of, map_leaves, tensors_in

Values = dict[Node, list[Any]]

_STATISTICS = 2**16  # elements. A constant vector is copied, as batch norm writes to its own.


class Replay:
    """Computes `refs`, and `also` these writes, from the sources or else the `stops`.

    Subclasses give other data.

    Every run draws the same random numbers. An operation that cannot be repeated, as on the freed
    weights of a sharded teacher, is `lost`, and arbitrary values take the place of its results.
    """

    def __init__(self, refs: Sequence[Ref], also: Sequence[Node], stops: Sequence[Node]) -> None:
        ends = {*also, *(ref.node for ref in refs)}
        self.nodes, self.stops = upstream(ends, stops), set(stops)
        self.inner = [node for node in self.nodes if node not in self.stops]
        self.arguments = [node.arguments for node in self.inner]
        self.read = {(ref.node, ref.slot) for ref in (*refs, *refs_in(self.arguments))}
        self.lost: set[Node] = set()  # in the latest run
        self._last_use = {
            operand: node for node in self.inner for operand in node.operands if operand not in ends
        }
        self.half = any(result.dtype in HALF for node in self.nodes for result in node.results)
        devices = [result.device for node in self.nodes for result in node.results]
        self.device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        self.random = RandomState(self.device)
        self.drew = False  # whether the latest run used random numbers

    def run(self, differentiable: bool) -> Values:
        """Return the results that were asked for."""
        values: Values = {}
        self.lost = set()
        with self._undone():
            for node in self.nodes:
                with torch.set_grad_enabled(differentiable and node.differentiable):
                    values[node] = self._results(node, values)
                self.observe(node, values[node])
                for operand in node.operands:
                    if self._last_use.get(operand) is node:
                        values.pop(operand, None)
        return values

    def source(self, node: Node) -> Tensor:
        """Return a new tensor for a source."""
        return node.values[0].clone()

    def row_wise(self, node: Node, arguments: Any) -> list[Any]:
        """Return new results for a call of the model, given its `arguments` unless it is a stop."""
        pairs = enumerate(zip(node.values, node.results, strict=True))
        return [_filled(*pair) if (node, slot) in self.read else None for slot, pair in pairs]

    def forgotten(self, node: Node) -> list[Tensor]:
        return list(map(_arbitrary, node.results))

    def operation(self, node: Node, args: Any, kwargs: Any) -> Any:
        func = node.func
        if func in ops.REJECTION_SAMPLERS:
            return args[0].clone()
        if func is F.binary_cross_entropy:  # which stops a GPU for good on other values
            args = [args[0].clamp(0, 1), args[1].clamp(0, 1), *args[2:]]
        kwargs.pop("generator", None)
        device = node.results[0].device.type if node.results else "cpu"
        with torch.autocast(device, node.autocast, node.autocast is not None, False):
            return func(*args, **kwargs)

    def observe(self, node: Node, results: list[Any]) -> None:
        """See each node's results as they are made."""

    def _results(self, node: Node, values: Values) -> list[Any]:
        if node.kind is Kind.SOURCE:
            return [self.source(node)]
        if node.kind is Kind.FORGOTTEN:
            return self.forgotten(node)
        if node in self.stops:
            return self.row_wise(node, None)
        try:
            args, kwargs = resolved(node.arguments, values)
            if node.kind is Kind.ROW_WISE:
                return self.row_wise(node, args[0])
            return self._operate(node, args, kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            self.lost.add(node)
            return list(map(_arbitrary, node.results)) or [1.0]

    def _operate(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        target = ops.written_by(node.func, args, kwargs)
        if target is not None and self._is_the_loops(target):
            copy = target.clone()
            args = [copy if value is target else value for value in args]
            kwargs = {key: copy if value is target else value for key, value in kwargs.items()}
            target = copy
        result = self.operation(node, args, kwargs)
        if target is not None:
            return [target]
        return [result] if node.func in ops.TO_NUMBER else tensors_in(result)

    def _is_the_loops(self, tensor: Tensor) -> bool:
        constants = (t for node in self.nodes for t in tensors_in(node.arguments) if _is_dense(t))
        storage = tensor.untyped_storage()
        return any(constant.untyped_storage() is storage for constant in constants)

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        now = RandomState(self.device)
        try:
            self.random.restore()
            with paused(), torch.inference_mode(False), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the loop has given them
                yield
            self.drew = not RandomState(self.device).equals(self.random)
        finally:
            now.restore()


def resolved(arguments: Any, values: Values) -> Any:
    """Return a node's arguments with the `values` of their references, and harmless constants."""

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            return values[leaf.node][leaf.slot]
        return _constant(leaf) if isinstance(leaf, Tensor) else leaf

    args, kwargs = map_leaves(resolve, arguments)
    return list(args), dict(kwargs)


def refs_in(tree: Any) -> list[Ref]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Ref)]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and type(tensor) in (Tensor, torch.nn.Parameter)


def _constant(tensor: Tensor) -> Tensor:
    if not _is_dense(tensor):
        return tensor
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise LookupError("the tensor's memory has been freed")
    small = tensor.dim() < 2 and tensor.numel() <= _STATISTICS
    return tensor.detach().clone() if small or tensor.is_inference() else tensor.detach()


def _filled(sample: Tensor, result: Result) -> Tensor:
    if sample.shape == result.shape:
        return sample.to(result.dtype, copy=True)
    features = torch.arange(result.shape[-1], device=sample.device) % sample.shape[-1]
    return sample.to(result.dtype).index_select(-1, features)


def _arbitrary(result: Result) -> Tensor:
    """Return values that are valid as indices, as probabilities and as divisors."""
    values = torch.zeros(result.shape, dtype=result.dtype, device=result.device)
    if values.is_floating_point():
        values.uniform_(0.25, 0.75, generator=torch.Generator(result.device).manual_seed(0))
    return values
