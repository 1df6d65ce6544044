"""Finds what was put into a model after `make_private`, and refuses to train it."""

import functools
import operator
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from fsdp_dp import torch_compat
from fsdp_dp.clipping.forward.call import Call
from fsdp_dp.clipping.forward.parameters import Parameters
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.graphs import walk
from fsdp_dp.parallel.fsdp import fsdp_modules
from fsdp_dp.parallel.layout import Layout
from fsdp_dp.trees import tensors_in

_SHAPE = operator.attrgetter("shape")

HOW_TO_ADOPT = (
    "Change the model before it is wrapped and made private. Or build a new optimizer from "
    "model.parameters() and call make_private again on the same engine, which keeps counting ε"
)


class Additions:
    """No backward reaches a trainable parameter that the layout does not have as it is now.

    Frozen ones may come and go, and the model may be evaluated, or differentiated by its
    inputs, whatever it holds.
    """

    def __init__(self, model: nn.Module, layout: Layout, parameters: Parameters) -> None:
        self._model, self._layout, self._parameters = model, layout, parameters
        self._own = [piece.parameter for piece in layout.slices]
        self._shapes = list(map(_SHAPE, self._own))
        self._names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        self._modules = list(model.modules())
        self._known = {id(None), *map(id, self._modules), *layout.parameter_ids}
        self._new: dict[str, Tensor] = {}  # the trainable ones, as of the latest `look`
        self._resized: list[str] = []
        self._hooks: dict[Node, RemovableHandle] = {}  # a leaf does not keep its node alive
        self._refusals: weakref.WeakKeyDictionary[Call, str] = weakref.WeakKeyDictionary()

    def look(self) -> bool:
        """Take note of what is new, before a call. Tell whether the model has other modules."""
        self.release()
        if (shapes := list(map(_SHAPE, self._own))) != self._shapes:
            changes = zip(self._layout.slices, shapes, self._shapes, strict=True)
            self._resized = [s.name for s, a, b in changes if a != b and s.parameter.requires_grad]
        if self._known.issuperset(map(id, torch_compat.members(self._modules))):
            return False
        before, self._modules = self._modules, list(self._model.modules())
        gathered = torch_compat.gathered_parameters(fsdp_modules(self._model))
        self._known = {id(None), *map(id, [*self._modules, *self._own, *gathered])}
        for name, parameter in self._model.named_parameters():
            # `functional_call` puts in plain tensors, which stand for the parameters.
            is_new = id(parameter) not in self._known and isinstance(parameter, nn.Parameter)
            if is_new and parameter.requires_grad:
                self._new[name] = parameter
                node = get_gradient_edge(parameter).node  # which alone writes `grad`
                hook = functools.partial(_refuse_gradient, weakref.ref(self._parameters), name)
                self._hooks[node] = node.register_prehook(hook)
        return self._modules != before

    def note(self, call: Call, output: Any) -> None:
        """Find out whether the `call` since `look`, which gave `output`, can train the model."""
        if refusal := self._refusal_of(output):
            self._refusals[call] = refusal

    def refuse_training(self, calls: Iterable[Call]) -> None:
        for call in calls:
            if call in self._refusals:
                raise UnsupportedModelError(self._refusals[call])

    def release(self) -> None:
        self._new, self._resized = {}, []
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _refusal_of(self, output: Any) -> str | None:
        if self._resized:
            return _message(self._resized[0], "resized")
        if not self._new:
            return None
        for name, parameter in self._new.items():
            if name in self._names or self._parameters.name_of(parameter):
                return _message(name, "replaced")
        nodes = walk(tensor.grad_fn for tensor in tensors_in(output))
        reached = {id(leaf) for leaf in map(torch_compat.leaf_of, nodes) if leaf is not None}
        return next((_message(n, "added") for n, p in self._new.items() if id(p) in reached), None)


def _refuse_gradient(owner: "weakref.ref[Parameters]", name: str, gradients: Any) -> None:
    if gradients[0] is not None and (parameters := owner()) is not None and parameters.refusing:
        raise UnsupportedModelError(_message(name, "added"))


def _message(name: str, change: str) -> str:
    loading = ". To load weights, drop assign=True" if change == "replaced" else ""
    return (
        f"{name} was {change} after make_private, so the private optimizer would not train it. "
        f"{HOW_TO_ADOPT}{loading}"
    )
