"""Finds out whether a backward asks for the parameters' gradients by name.

Given `inputs=`, autograd runs only the nodes on a way to those. The output boundary has no such way
to the parameters, so it is given a link to them that carries no gradient.
"""

from typing import Any

import torch
from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.clipping.forward.parameters import Parameters
from fsdp_dp.errors import UnsupportedModelError

# Each linked parameter costs the host a node in every backward. To see a request for all of them,
# a few will do.
_FEW = 4


class Requests:
    """Links to all parameters in the first steps and after any request, and else to a few."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters, self._seen_one = parameters, False
        self._few: list[Tensor] = []
        self._chosen_from: list[int] = []

    def link(self, first_steps: bool) -> Tensor:
        """Return an empty tensor that depends on trainable parameters."""
        leaves = self._parameters.leaves()
        if not (first_steps or self._seen_one):
            leaves = self._few_of(leaves)
        # A hook of the user's would be called with None. The engine has one hook on each.
        return _Link.apply(*(leaf for leaf in leaves if torch_compat.count_hooks(leaf) <= 1))

    def names_all(self, link: Any) -> bool:
        """Tell whether the running backward accumulates into all that the node `link` leads to.

        Raise if it does into some, or is to return a parameter's gradient.
        """
        if link is None or not torch_compat.backward_reaches(link):
            return False
        self._seen_one = True
        asked: dict[str | None, bool] = {}
        for node, _ in link.next_functions:
            name = self._parameters.name_of(torch_compat.leaf_of(node))  # type: ignore[arg-type]
            if torch_compat.returns_gradient_of(node):
                raise UnsupportedModelError(
                    f"torch.autograd.grad asks for the gradient of the private parameter {name}, "
                    "which exists only with noise; call loss.backward() and optimizer.step(), and "
                    "then read its grad"
                )
            asked[name] = asked.get(name) or torch_compat.backward_reaches(node)
        if missing := [name for name in self._parameters.trainable() if asked.get(name) is False]:
            raise UnsupportedModelError(
                f"backward(inputs=...) names some private parameters but not {missing[0]}, and an "
                "example is clipped over all that train; name them all, or freeze the others with "
                "requires_grad_(False) before the forward"
            )
        return True

    def _few_of(self, leaves: list[Tensor]) -> list[Tensor]:
        """Return all objects that stand for a few parameters. FSDP2 has two for each."""
        if (ids := list(map(id, leaves))) != self._chosen_from:
            names = self._parameters.trainable()
            chosen = set(names[:: max(len(names) // _FEW, 1)])
            self._few = [leaf for leaf in leaves if self._parameters.name_of(leaf) in chosen]
            self._chosen_from = ids
        return self._few


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *leaves: Tensor) -> Any:
        ctx.nothing, ctx.passes_no_gradient = (None,) * len(leaves), True  # `walk` ends here
        ctx.set_materialize_grads(False)
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> Any:
        return ctx.nothing
