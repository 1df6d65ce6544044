"""Rules that users write for operations of their own."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from fsdp_dp import torch_compat
from fsdp_dp.clipping.forward.param_use import Formula
from fsdp_dp.clipping.forward.rule_context import RuleContext
from fsdp_dp.clipping.gradients.forms import Materialized, PerExampleGrads
from fsdp_dp.clipping.rules.registry import RULES, Rule
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.precision.dtypes import wide

R = TypeVar("R", bound=Callable[..., Sequence[Tensor | None]])


def register_rule(operation: Any) -> Callable[[R], R]:
    """Return a decorator that gives `operation` a rule, which spares it the general path.

    The rule is called as `rule(gradient, *args, **kwargs)`, with the gradient of the output and
    the operation's own arguments. The gradient, and each argument that holds examples, has a new
    first axis: entry b is that tensor as it would be for example b alone. The rule returns one
    entry for each positional argument: (examples, *shape) gradients for a parameter, else None.

    Args:
        operation: A subclass of `torch.autograd.Function`, a `torch.library` operation or a torch
            function. It returns one tensor, in which the examples lie as they do in its arguments.
    """
    if isinstance(operation, type) and issubclass(operation, torch.autograd.Function):
        label, keys = operation.__name__, [_make_visible(operation)]
    else:
        keys = torch_compat.dispatched_as(operation)
        label = getattr(keys[-1], "__name__", str(operation))
        if len(keys) == 1 and not torch.overrides.resolve_name(operation):
            raise TypeError(
                "register_rule takes a torch.autograd.Function, a torch.library operation or a "
                f"torch function, got {operation!r}; the steps of other code have their own rules"
            )

    def register(rule: R) -> R:
        RULES.update(dict.fromkeys(keys, _adapted(rule, label)))
        return rule

    return register


@functools.cache
def _make_visible(kind: Any) -> Callable[..., Any]:
    """Let modes see `kind.apply`, as they do torch's own functions."""
    original = inspect.getattr_static(kind, "apply")  # a class method, in Python or in C

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if cls is kind and has_torch_function(tensors):
            return handle_torch_function(run, tensors, *args, **kwargs)
        return original.__get__(None, cls)(*args, **kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        return original.__get__(None, kind)(*args, **kwargs)

    kind.apply = classmethod(apply)
    return run


def _adapted(rule: Callable[..., Sequence[Tensor | None]], label: str) -> Rule:
    def run(context: RuleContext, op: Any, *args: Any, **kwargs: Any) -> Any:
        traces = {i: t for i, arg in enumerate(args) if (t := context.provenance.trace(arg))}
        data = {
            i: arg
            for i, arg in enumerate(args)
            if isinstance(arg, Tensor) and arg.dim() and context.provenance.of(arg) is None
        }
        if not traces or not data or any(isinstance(v, Tensor) for v in kwargs.values()):
            return NotImplemented
        args = tuple(arg.detach() if i in traces else arg for i, arg in enumerate(args))
        output = op(*args, **kwargs)
        if not isinstance(output, Tensor):
            raise UnsupportedModelError(
                f"{label} has a rule but returns a {type(output).__name__}; return one tensor, or "
                "drop the rule"
            )
        others = [None if i in data else arg for i, arg in enumerate(args)]
        positions = list(data)

        def emit(gradient: Tensor, *saved: Tensor) -> PerExampleGrads:
            given = dict(enumerate(others)) | dict(zip(positions, saved, strict=True))
            found = dict(enumerate(rule(gradient, *given.values(), **kwargs)))
            for i, trace in traces.items():
                values, wanted = found.get(i), (len(gradient), *trace.shape)
                if not isinstance(values, Tensor) or values.shape != wanted:
                    got = tuple(values.shape) if isinstance(values, Tensor) else values
                    raise UnsupportedModelError(
                        f"the rule for {label} must return the shape {wanted} for argument {i}, "
                        f"{trace.names[0]}, got {got}"
                    )
                yield from trace.parts(Materialized(values.to(wide(values.dtype), copy=True)))

        sizes = zip(output.shape, *(tensor.shape for tensor in data.values()), strict=False)
        common = [own[0] for own in itertools.takewhile(lambda own: len(set(own)) == 1, sizes)]
        if not common:
            raise UnsupportedModelError(
                f"{label} has a rule, but its arguments and its output do not start with the same "
                "axis; register constants as buffers, or drop the rule"
            )
        names = tuple(dict.fromkeys(name for trace in traces.values() for name in trace.names))
        row_shape = tuple(common[: max(output.dim() - 1, 1)])
        return context.tap(output, Formula(label, names, emit), row_shape, *data.values())

    return run
