"""Follows a model's parameters by name, and refuses the gradients that reach them unasked."""

import functools
import itertools
import operator
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from fsdp_dp import torch_compat
from fsdp_dp.clipping.forward.provenance import Provenance
from fsdp_dp.clipping.forward.state_guard import StateGuard
from fsdp_dp.errors import UnsupportedModelError

_STATE = operator.attrgetter("requires_grad", "dtype")
_TRAINABLE = operator.attrgetter("requires_grad")
_WRAPPER = """\
If the loop calls the model's methods or parts, move those calls into one module:

    class Step(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x):
            z = self.model.encode(x)  # your own calls
            return self.model.decode(z), z  # every tensor that the loss needs

Give Step(model) to make_private, and to DPDDP or FSDP2Wrapper before it, and call that."""


class _Seen(NamedTuple):
    """The parameters in a module, as of its last call."""

    objects: list[Any]  # None where one was removed
    present: list[Tensor]
    names: list[str]  # of those
    states: list[tuple[bool, torch.dtype]]


class Parameters:
    """Gives each object that FSDP2 puts in a parameter's place that parameter's canonical name."""

    def __init__(
        self, model: nn.Module, provenance: Provenance, guard: StateGuard, sharded: bool
    ) -> None:
        self._provenance, self._guard, self._sharded = provenance, guard, sharded
        self.refusing = True  # False while the model is ordinary
        self._stored = dict(model.named_parameters())
        names = {parameter: name for name, parameter in self._stored.items()}
        self.shapes = {name: parameter.shape for name, parameter in self._stored.items()}
        self.computed_in = {name: parameter.dtype for name, parameter in self._stored.items()}
        self._slots = {
            module: [
                (table, attribute, names[parameter])
                for inner in module.modules()
                for table in [torch_compat.own_parameters(inner)]
                for attribute, parameter in table.items()
                if parameter is not None
            ]
            for module in model.modules()
        }
        self._lookups = {
            module: ([table.get for table, _, _ in slots], [attribute for _, attribute, _ in slots])
            for module, slots in self._slots.items()
        }
        self._storages: set[UntypedStorage] = set()  # that FSDP2 gathers into
        self._seen: dict[nn.Module, _Seen] = {}
        self._hooks: list[RemovableHandle] = []
        self._hooked: dict[int, tuple[str, Tensor]] = {}
        self.follow(model)
        for module in model.modules():  # constants that are not registered as buffers
            for value in vars(module).values():
                if isinstance(value, Tensor) and not value.requires_grad:
                    provenance.add(value)

    @property
    def device(self) -> torch.device | None:
        """Where an unsharded model now lies. It may have moved since `make_private`."""
        return None if self._sharded else next(iter(self._stored.values())).device

    @property
    def expects_gradients(self) -> bool:
        return self._provenance.gradients_expected or not self.refusing

    def leaves(self) -> list[Tensor]:
        """Return all objects that stand, or have stood, for a trainable parameter."""
        return list(filter(_TRAINABLE, map(operator.itemgetter(1), self._hooked.values())))

    def trainable(self) -> list[str]:
        return list(itertools.compress(self._stored, map(_TRAINABLE, self._stored.values())))

    def names_in(self, module: nn.Module) -> list[str]:
        return [name for _, _, name in self._slots[module]]

    def name_of(self, leaf: Tensor) -> str | None:
        """Return the name of the parameter that `leaf` is, if it is one of the model's."""
        entry = self._hooked.get(id(leaf))
        return entry[0] if entry else None

    def follow(self, module: nn.Module) -> None:
        """Take note of the objects that are now the parameters in `module`, and guard them."""
        objects = list(map(operator.call, *self._lookups[module]))
        seen = self._seen.get(module)
        if (
            seen is None
            or not all(map(operator.is_, objects, seen.objects))
            or list(map(_STATE, seen.present)) != seen.states
        ):
            seen = self._seen[module] = self._register(objects, self.names_in(module))
        self._guard.watch(seen.names, seen.present)

    def follow_modules(self) -> None:
        self._guard.follow_modules()

    def follow_part(self, module: nn.Module) -> None:
        """Guard a sharded model's layer that the loop calls itself, or raise if it cannot run."""
        for parameter in module.parameters(recurse=False):
            if isinstance(parameter, DTensor):
                raise UnsupportedModelError(
                    f"{self.names_in(module)[0]} is used outside a call of the model, where it is "
                    f"still sharded. {_WRAPPER}"
                )
        self.follow(module)

    def keepable(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Return `tensors`, with copies of views of a parameter whose memory FSDP2 will free."""
        if not self._sharded or self._storages.isdisjoint(map(Tensor.untyped_storage, tensors)):
            return tensors
        return tuple(t.clone() if t.untyped_storage() in self._storages else t for t in tensors)

    def _register(self, objects: list[Any], names: list[str]) -> _Seen:
        seen = _Seen(objects, [], [], [])
        for name, parameter in zip(names, objects, strict=True):
            if parameter is None:
                continue
            seen.present.append(parameter)
            seen.names.append(name)
            seen.states.append(_STATE(parameter))
            if type(parameter) is nn.Parameter:
                self.computed_in[name] = parameter.dtype
            if id(parameter) not in self._hooked and (
                parameter.requires_grad or self._provenance.table.get(parameter) is None
            ):
                self._add(name, parameter)
        return seen

    def _add(self, name: str, parameter: Tensor) -> None:
        if self._sharded and type(parameter) is nn.Parameter and parameter.layout == torch.strided:
            self._storages.add(parameter.untyped_storage())
        if not parameter.requires_grad:
            self._provenance.add(parameter, lasting=True)
            return
        self._provenance.add_parameter(name, parameter)
        hook = functools.partial(_refuse_stray_gradient, weakref.ref(self), name)
        self._hooks.append(parameter.register_hook(unserializable_hook(hook)))
        self._hooked[id(parameter)] = (name, parameter)

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()


def still_sharded(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{name} is used outside a call of its block, where it is still sharded; give "
        "FSDP2Wrapper blocks= that name only modules which are called as a whole"
    )


def _refuse_stray_gradient(owner: "weakref.ref[Parameters]", name: str, gradient: Any) -> None:
    parameters = owner()
    if gradient is None or parameters is None or parameters.expects_gradients:
        return
    raise UnsupportedModelError(
        f"{name} gets a gradient other than through the output of a call of the model, so it "
        "cannot be split by example. Use it only inside model(...), or freeze it with "
        "requires_grad_(False). For a penalty on the weights, use the optimizer's weight_decay, or "
        "as for FedProx, add its gradient to p.grad in optimizer.register_step_pre_hook. For a "
        "checkpoint of your own, use torch.utils.checkpoint. For public data, put both forward and "
        f"backward under engine.non_private(). {_WRAPPER}"
    )
