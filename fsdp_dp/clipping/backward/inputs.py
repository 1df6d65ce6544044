"""Cuts the graph at the model's arguments, so that they get the plain model's gradients.

Note [Gradients of the inputs]
The sweep that trains runs after all of the user's backward, on rescaled gradients, and stops where
no parameter lies beyond. So it ends at the cut. Where an argument's gradient is wanted, the output
boundary runs one more sweep, which clips nothing, and hands the result to the user's backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.clipping.backward.seed import GradientSeed
from fsdp_dp.clipping.forward.call import Call, call_of
from fsdp_dp.clipping.forward.parameters import Parameters
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.graphs import walk
from fsdp_dp.parallel.lockstep import Chain
from fsdp_dp.trees import map_tensors, tensors_in


class ModelInputs:
    """One call's arguments that need a gradient, and the way to them from its outputs."""

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        self.tensors = list(tensors)  # as the user's code has them
        self.seeds: list[GradientSeed] = []
        self.chain = Chain()
        self.arrived: list[Sequence[Tensor | None]] = []  # the sweep replaces any entry

    def keep_graph_of(self, call: Call) -> None:
        """Hold the graph, which `call` lets go of when it trains."""
        assert call.outputs is not None
        self.seeds, self.chain = list(call.outputs.values()), call.chain

    def release(self) -> None:
        self.tensors, self.seeds, self.chain = [], [], Chain()


def cut(arguments: Any, parameters: Parameters) -> tuple[Any, ModelInputs, list[Call]]:
    """Return the `arguments` behind the cut, what was cut off, and the calls that it comes from.

    Arguments that the loop has computed from the model's parameters stay attached, as the general
    path must reach those.
    """
    outer = {id(tensor): tensor for tensor in tensors_in(arguments) if tensor.requires_grad}
    if not outer:
        return arguments, ModelInputs(), []
    nodes = list(walk(tensor.grad_fn for tensor in outer.values()))
    calls = [call for call in map(call_of, nodes) if call]
    leaves = map(torch_compat.leaf_of, nodes)
    if any(parameters.name_of(leaf) for leaf in (*outer.values(), *leaves) if leaf is not None):
        return arguments, ModelInputs(), calls
    inputs = ModelInputs(list(outer.values()))
    token = torch.empty(0, device="cpu", requires_grad=True)
    inner = dict(zip(outer, _Cut.apply(token, inputs.tensors, inputs.arrived), strict=True))
    return map_tensors(lambda tensor: inner.get(id(tensor), tensor), arguments), inputs, calls


def refusing_a_backward(gradient: Tensor | None, *sources: Tensor) -> Tensor | None:
    """Return `gradient` as a function of `sources` whose backward raises."""
    return None if gradient is None else _Gradient.apply([gradient], *sources)


class _Cut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, tensors: list[Tensor], arrived: list[Any]) -> Any:
        ctx.arrived = arrived
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if ctx.arrived:
            ctx.arrived[:] = [gradients]
        return None, None, None


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: list[Tensor], *sources: Tensor) -> Any:
        return gradient[0].detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        raise UnsupportedModelError(
            "the loss depends on the private model's gradient by its input, as a gradient penalty "
            "(WGAN-GP, R1) does, and that cannot be split by example. Drop create_graph=True, and "
            "penalise the finite difference (model(x + h * u) - model(x - h * u)) / (2 * h), with "
            "u the gradient's direction; or clamp the weights after each step"
        )
