"""The operations on a parameter that a compiled graph may hold. See Note [Compiled blocks]."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fsdp_dp import torch_compat
from fsdp_dp.clipping.forward.operations import COPIES, VIEWS
from fsdp_dp.clipping.rules import RULES, broadcast
from fsdp_dp.operations import named


class Layer(NamedTuple):
    """An operation whose rule taps its output, and saves its input if the weight is trained."""

    arguments: tuple[str, ...]  # the first ones, in order
    weight_axes: int | None = None  # of a product, whose input autocast lowers


_AFFINE = ("input", "weight", "bias")
LAYERS: dict[Any, Layer] = {
    F.linear: Layer(_AFFINE, 2),
    torch.addmm: Layer(("bias", "input", "weight"), 2),
    **dict.fromkeys(named("matmul mm"), Layer(("input", "weight"), 2)),
    **dict.fromkeys([F.conv1d, F.conv_transpose1d], Layer(_AFFINE, 3)),
    **dict.fromkeys([F.conv2d, F.conv_transpose2d], Layer(_AFFINE, 4)),
    **dict.fromkeys([F.conv3d, F.conv_transpose3d], Layer(_AFFINE, 5)),
    F.layer_norm: Layer(("input", "normalized_shape", "weight", "bias")),
    F.rms_norm: Layer(("input", "normalized_shape", "weight")),
    F.group_norm: Layer(("input", "num_groups", "weight", "bias")),
}

# Their rule taps a parameter after expanding it to the result's shape.
ELEMENTWISE = frozenset(op for op, rule in RULES.items() if rule is broadcast.elementwise)
IN_PLACE = frozenset(op for op, rule in RULES.items() if rule is broadcast.arithmetic_in_place)

# These may prepare a parameter for its site, as in `1 + weight.float()`. They run twice, so none
# may be random.
PREPARING = COPIES | VIEWS | ELEMENTWISE | named("neg exp tanh sigmoid") | {F.softplus}

_OPERATORS: dict[Any, Any] = {
    operator.add: Tensor.add,
    operator.sub: Tensor.sub,
    operator.mul: Tensor.mul,
    operator.truediv: Tensor.div,
    operator.iadd: Tensor.add_,
    operator.isub: Tensor.sub_,
    operator.imul: Tensor.mul_,
    operator.itruediv: Tensor.div_,
    operator.pow: Tensor.pow,
    operator.neg: Tensor.neg,
    operator.matmul: Tensor.matmul,
    operator.getitem: Tensor.__getitem__,
}


def operation_of(node: fx.Node) -> Any:
    """Return the function under which the interceptor would see `node`, or None."""
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    if node.op != "call_function":
        return None
    if node.target is getattr:
        return getattr(getattr(Tensor, str(node.args[1]), None), "__get__", None)
    return _OPERATORS.get(node.target, node.target)


class Weight(NamedTuple):
    place: int  # among the results of `Rewritten.prepare`


INPUT = object()


class Site(NamedTuple):
    """One use of parameters in a graph."""

    operation: Any  # None where a parameter is broadcast
    parameters: frozenset[int]  # among the graph's arguments
    # Only if they are prepared: the operation's (args, kwargs), with `INPUT` and `Weight`s.
    prepared: Any
    gradient: int  # the blank for the output's gradient
    saved: int | None  # and that for the input
    checkpointed: bool  # inside the graph

    def size(self, blanks: Sequence[Tensor]) -> int:
        """Return `ParamUse.size`."""
        size = blanks[self.gradient].numel()
        return size if self.saved is None else size + blanks[self.saved].numel()

    def run_without_rows(self, weights: Sequence[Tensor], blanks: Sequence[Tensor]) -> None:
        """Show the interceptor the operation on its prepared `weights`, at no cost."""
        args, kwargs = self.prepared
        weight = next(weights[v.place] for v in (*args, *kwargs.values()) if type(v) is Weight)
        if self.saved is None:
            weight.expand(blanks[self.gradient].shape)
            return
        with torch_compat.unwatched():
            empty = weight.new_empty(0, *blanks[self.saved].shape[1:])

        def fill(value: Any) -> Any:
            if type(value) is Weight:
                return weights[value.place]
            return empty if value is INPUT else value

        self.operation(*map(fill, args), **{name: fill(value) for name, value in kwargs.items()})
