"""Lets a sharded model's `generate` and `save_pretrained` work as they do on a whole one."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fsdp_dp import torch_compat
from fsdp_dp.adapters import frozen_base, has_adapters
from fsdp_dp.parallel import gather
from fsdp_dp.parallel.arrival import await_all_ranks
from fsdp_dp.parallel.blocks import block_prefixes
from fsdp_dp.parallel.ranks import Ranks
from fsdp_dp.trees import tensors_in

_SECONDS_TO_SAVE = 60  # that the first rank waits for the others


class WholeModelMethods:
    """Stands in for those methods, on `model` and on the modules inside it that have them.

    `outer` are the groups of parameters that only a call of `model` itself would gather, and
    `groups` returns all. Such a call would also cast its inputs to `input_dtype`.
    """

    def __init__(
        self,
        model: nn.Module,
        ranks: Ranks,
        outer: list[FSDPModule],
        groups: Callable[[], Iterable[FSDPModule]],
        input_dtype: torch.dtype | None,
    ) -> None:
        self._model, self._ranks, self._outer, self._groups = model, ranks, outer, groups
        self._input_dtype = input_dtype
        self._running = False  # one such method may call another

    def attach(self) -> None:
        self._model.register_forward_hook(self._reshard_after_evaluation)
        for module in self._model.modules():
            for name, stand_in in (("generate", self._generate), ("save_pretrained", self._save)):
                if callable(getattr(type(module), name, None)):
                    own = getattr(module, name)
                    call = functools.partial(self._call, stand_in, module, own)
                    vars(module)[name] = functools.update_wrapper(call, own)

    def _call(
        self, stand_in: Any, module: nn.Module, own: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._running or torch_compat.in_fsdp_forward(self._model):
            return own(*args, **kwargs)
        self._running = True
        try:
            return stand_in(module, own, *args, **kwargs)
        finally:
            self._running = False

    def _generate(self, module: nn.Module, own: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It calls parts of the model, such as an encoder or the base under adapters."""
        await_all_ranks(self._ranks.shards.group, "generate")
        torch_compat.make_fsdp_root(self._model)
        for group in self._outer:
            group.unshard()
        try:
            return own(*map(self._cast, args), **{k: self._cast(v) for k, v in kwargs.items()})
        finally:
            self._reshard()

    def _cast(self, value: Any) -> Any:
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        return value.to(self._input_dtype) if is_float and self._input_dtype else value

    def _save(self, module: nn.Module, own: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Gather the state for the first rank, which writes it while the others wait."""
        state, ranks = kwargs.pop("state_dict", None), self._ranks
        if state is not None and not any(isinstance(t, DTensor) for t in tensors_in(state)):
            return _write(module, state, own, args, kwargs)
        for group in ranks.groups:
            await_all_ranks(group, "save_pretrained", RuntimeError, _SECONDS_TO_SAVE)
        self._reshard()
        first = ranks.index == 0
        state = state_to_save(module, first) if state is None else gather.wholes(state, first)
        failure, result = None, None
        try:
            result = _write(module, state, own, args, kwargs) if first else None
        except Exception as error:
            failure = error
        if ranks.count_on_hosts(failure is not None)[0]:
            raise failure or RuntimeError("save_pretrained failed on rank 0; see its error")
        return result

    def _reshard_after_evaluation(self, *_: Any) -> None:
        # FSDP2 keeps the root gathered for a backward, and `parameters()` would show those copies.
        # `generate` still needs them: it may call an encoder after it has called the model.
        if not torch.is_grad_enabled() and not self._running:
            self._reshard()

    def _reshard(self) -> None:
        for group in self._groups():
            group.reshard()


def _write(module: nn.Module, state: Any, save: Any, args: Any, kwargs: Any) -> Any:
    # For a quantized model, transformers drops the state that it is given, and asks the model.
    vars(module)["state_dict"] = lambda *_, **__: dict(state)
    try:
        return save(*args, state_dict=state, **kwargs)
    finally:
        del vars(module)["state_dict"]


def state_to_save(model: nn.Module, keep: bool) -> dict[str, Tensor]:
    """Return the state for `save_pretrained`, whole on the ranks that `keep` it. All call this.

    It leaves out the blocks' frozen weights under adapters. peft may want the embeddings.
    """
    state, blocks = model.state_dict(keep_vars=True), block_prefixes(model)
    if hasattr(type(model), "get_base_model") and has_adapters(model):
        unused = {name for name in frozen_base(model, state) if name.startswith(blocks)}
        state = {name: value for name, value in state.items() if name not in unused}
    return gather.wholes(state, keep)
