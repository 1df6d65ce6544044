"""Runs a call of the model again, on other examples, and leaves no trace of that."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsdp_dp import recompute_compat, torch_compat
from fsdp_dp.clipping.forward.axes import Turn
from fsdp_dp.clipping.forward.batch import one_example, with_examples
from fsdp_dp.documents import Documents
from fsdp_dp.operations import named
from fsdp_dp.precision.dtypes import autocast_dtype
from fsdp_dp.random_state import RandomState
from fsdp_dp.trees import tensors_in

_DROPOUTS = {
    *(getattr(F, name) for name in dir(F) if "dropout" in name and not name.startswith("_")),
    *named("dropout feature_dropout alpha_dropout feature_alpha_dropout"),
}
# The position of their dropout rate. A packed sequence moves that of the recurrent layers.
_RATES = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
_RECURRENT = named("lstm gru rnn_tanh rnn_relu")
_NEED_A_GRADIENT = (Tensor.register_hook, Tensor.retain_grad)


class Recording:
    """The arguments and the surroundings of one call, the modules' `attributes` among them."""

    def __init__(
        self,
        arguments: Any,
        turn: Turn,
        device: torch.device,
        generators: Sequence[torch.Generator],
        attributes: Sequence[dict[str, Any]],
        documents: Documents | None,
    ) -> None:
        self.arguments, self._turn = turn.forth(arguments), turn
        self.documents = documents  # if the arguments are a packed row
        self._device, self._generators = device, generators
        self._versions = [torch_compat.version(tensor) for tensor in tensors_in(arguments)]
        self._random = self.ended_at = RandomState(device, generators)
        self._attributes, self._at_the_call = attributes, list(map(dict.copy, attributes))
        self.autocast = autocast_dtype(device)

    @property
    def intact(self) -> bool:
        """Whether the arguments still hold what they held at the call."""
        return self._versions == [torch_compat.version(t) for t in tensors_in(self.arguments)]

    def kept(self) -> "Recording":
        """Return a copy that outlasts the user's writes to the arguments."""
        kept = copy.copy(self)
        with torch.no_grad():
            kept.arguments = with_examples(self.arguments, None)
        for old, new in zip(tensors_in(self.arguments), tensors_in(kept.arguments), strict=True):
            new.requires_grad_(old.requires_grad)
        kept._versions = [torch_compat.version(tensor) for tensor in tensors_in(kept.arguments)]
        return kept

    def of_example(self, example: int, examples: int) -> "Recording":
        """Return a copy whose batch holds one of the `examples` alone."""
        alone = copy.copy(self)
        if examples > 1:
            alone.arguments = one_example(self.arguments, example, examples, self.documents)
            alone.documents = None
        return alone

    @property
    def drew(self) -> bool:
        """Whether the latest replay drew random numbers."""
        return not self.ended_at.equals(self._random)

    def release(self) -> None:
        self.arguments, self._at_the_call = None, []

    def replay(self, model: nn.Module, donors: Tensor | None, exaggerate: bool) -> None:
        """Call `model` with the same random numbers, and example `donors[i]` in place of i."""
        with self._undone(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the real call has given them
            arguments = with_examples(self.arguments, donors, exaggerate, self.documents)
            args, kwargs = self._turn.back(arguments)
            self._random.restore()
            autocast = torch.autocast(self._device.type, self.autocast, self.autocast is not None)
            with autocast, recompute_compat.repeatable_checkpoints():
                model(*args, **kwargs)
            self.ended_at = RandomState(self._device, self._generators)

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        state = RandomState(self._device, self._generators)
        now = list(map(dict.copy, self._attributes))
        try:
            _refill(self._attributes, self._at_the_call)
            yield
        finally:
            state.restore()
            _refill(self._attributes, now)


def _refill(tables: Sequence[dict[str, Any]], contents: Sequence[dict[str, Any]]) -> None:
    for table, own in zip(tables, contents, strict=True):
        table.clear()
        table.update(own)


class WithoutDropout(TorchFunctionMode):
    """Switches dropout off, and leaves the model in training mode otherwise."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0]
        if func in _NEED_A_GRADIENT and not args[0].requires_grad:  # the user's hooks call them
            return func(torch.empty(0, requires_grad=True), *args[1:], **kwargs)
        if func is F.rrelu:  # how much it draws depends on the data
            kwargs = kwargs | {"training": False}
        position = _RATES.get(func)
        if func in _RECURRENT and len(args) == 9:
            position = 5 if isinstance(args[3], bool) else 6
        if position is not None and position < len(args):
            args = (*args[:position], 0.0, *args[position + 1 :])
        elif position is not None:
            kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)
