"""Watches the operations of a forward, and sends those on trainable parameters to their rules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from fsdp_dp.clipping.batch_indices import BatchIndices
from fsdp_dp.clipping.origins import Origins
from fsdp_dp.clipping.rules import RULES
from fsdp_dp.clipping.state_guard import StateGuard
from fsdp_dp.clipping.tap import Tap
from fsdp_dp.clipping.use import Use
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.trees import tensors_in


def _operations(names: str) -> frozenset[Any]:
    owners = (torch, Tensor)
    return frozenset(getattr(o, name) for o in owners for name in names.split() if hasattr(o, name))


# Their result has the first operand's values, and they read at most the others' dtype or device.
_COPIES = _operations("to type_as type float double half bfloat16 contiguous clone")

# With these, the data may decide where a row ends up.
_INDEXING = _operations(
    "__getitem__ __setitem__ gather take take_along_dim masked_select index_select index_add "
    "index_add_ index_copy index_copy_ index_put index_put_ scatter scatter_ scatter_add "
    "scatter_add_ masked_scatter masked_scatter_ repeat_interleave"
)

_SET_ITEM = Tensor.__setitem__
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


def _holds_indices(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_indices, value))
    if isinstance(value, Tensor):
        return value.dim() > 0 and not value.is_floating_point()
    return isinstance(value, list | np.ndarray)


class Capture(TorchFunctionMode):
    """Active during the model's forward, and during its backward for checkpoints' recomputation."""

    def __init__(
        self,
        origins: Origins,
        guard: StateGuard,
        on_gradient: Callable[[Use, Tensor, tuple[Tensor, ...]], bool],
    ) -> None:
        super().__init__()
        self.origins = origins
        self.batch_indices = BatchIndices()
        self.token = torch.empty(0, device="cpu", requires_grad=True)
        self._guard = guard
        self._on_gradient = on_gradient
        self._watched = _INDEXING | guard.checks.keys() | {_GET_DATA}
        self._uses: list[Use] = []
        self._indexed = False

    def restart(self) -> list[Use]:
        """Return the uses since the last call, in the order in which they ran."""
        uses, self._uses, self._indexed = self._uses, [], False
        return uses

    def tap(self, output: Tensor, use: Use, *saved: Tensor) -> Tensor:
        """Record `use`, and return `output` with a tap on it. `saved` share its leading axes."""
        use.after_indexing = self._indexed
        self._uses.append(use)
        listener = functools.partial(self._on_gradient, use)
        return Tap.apply(output, self.token, listener, *[tensor.detach() for tensor in saved])

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in self._watched:
            if func == _GET_DATA:
                alias = func(*args)
                self._guard.watch_alias(args[0], alias)
                return alias
            self._watch(func, args, kwargs)
        known = self.origins.by_id
        for operand in (*args, *kwargs.values()) if kwargs else args:
            if id(operand) in known and torch.is_grad_enabled():
                try:
                    result = self._run_on_known(func, args, kwargs)
                except RuntimeError:
                    self._explain_if_sharded(args, kwargs)
                    raise
                break
        else:
            result = func(*args, **kwargs)
        self.batch_indices.follow(func, args[0] if func is _SET_ITEM else result, args, kwargs)
        return result

    def _watch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if check := self._guard.checks.get(func):
            check(*args, **kwargs)
        elif not self._indexed and args and self.origins.parameter_name(args[0]) is None:
            differentiable = any(t.requires_grad for t in tensors_in((args, kwargs)))
            self._indexed = differentiable and _holds_indices((*args[1:], *kwargs.values()))

    def _explain_if_sharded(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        for operand in tensors_in((args, kwargs)):
            if isinstance(operand, DTensor) and (name := self.origins.parameter_name(operand)):
                raise UnsupportedModelError(
                    f"{name} is used outside a call of its block, where it is still sharded; give "
                    "FSDP2Wrapper blocks= that name only modules which are called as a whole"
                )

    def _run_on_known(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if rule := RULES.get(func):
            result = rule(self, func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.grad_fn is not None:
            self._inherit(result, func, args, kwargs)
        return result

    def _inherit(self, result: Tensor, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Give `result` its operands' origin, if it was computed from one source alone."""
        operands = list(tensors_in((args, kwargs)))
        if any(result is operand for operand in operands):
            return
        operands = operands[:1] if func in _COPIES else operands
        if any(operand in self.batch_indices for operand in operands):
            return
        # Other indices, and scalars, may take part. Any other tensor could hold the batch.
        operands = [t for t in operands if t.requires_grad or (t.is_floating_point() and t.dim())]
        origins = [self.origins.of(t) for t in operands]
        first = origins[0] if origins else None
        if first is None or any(o is None or o.source is not first.source for o in origins):
            return
        # Ids that went through Python may be the examples' own, which a reduction would mix.
        if not first.source.is_lookup or result.numel() >= first.source.numel:
            self.origins.add(result, first.source, first.same_values and func in _COPIES)
