"""Calls a model so that it returns its tokens' losses for its logits. See Note [The head]."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from fsdp_dp import dynamo_compat, torch_compat
from fsdp_dp.clipping.head.chunks import Settings, head_losses
from fsdp_dp.clipping.head.deferred import DeferredLogits
from fsdp_dp.clipping.hooks import _Hook
from fsdp_dp.closing_hooks import register_closing_hook
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.parallel.blocks import find_blocks

_TARGETS, _REQUEST, _RESULT = "fsdp_dp_targets", "fsdp_dp_request", "fsdp_dp_losses"


class Request:
    """What one call is to do. It travels among the arguments, so that a replay does the same."""

    def __init__(
        self,
        heads: Sequence[nn.Linear],
        ignore_index: int,
        smoothing: float,
        chunk_size: int | None,
        predicts: bool,
    ) -> None:
        self.heads, self.ignore_index, self.smoothing = heads, ignore_index, smoothing
        self.chunk_size, self.predicts = chunk_size, predicts
        self.obstacle: str | None = None  # why the call has returned whole logits
        self._has_run = False

    def settle(self, obstacle: str | None) -> None:
        """Take note of a run's `obstacle`. The checks need all runs to return the same kind."""
        if not self._has_run:
            self._has_run, self.obstacle = True, obstacle
        elif obstacle and not self.obstacle:
            raise UnsupportedModelError(
                f"the model needs its whole logits only in some runs, as {obstacle}; use "
                "language_model_loss on the whole logits in place of ChunkedLoss"
            )


class Result(NamedTuple):
    """What a call returns for each position, unless it has met an obstacle."""

    losses: Tensor  # 0 where the target is ignored
    hidden: Tensor  # the head's input
    predictions: Tensor | None


def find_heads(model: nn.Module) -> list[nn.Linear]:
    """Return the widest linear layers outside the blocks, which may be the model's head."""
    roots = model, dynamo_compat.uncompiled(model)
    apart = [block for block in find_blocks(model) if next(block.children(), None) is not None]
    apart += [m for m in model.modules() if isinstance(m, FSDPModule) and m not in roots]
    inside = {part for module in apart for part in module.modules()}
    layers = [m for m in model.modules() if isinstance(m, nn.Linear) and m not in inside]
    widest = max((layer.out_features for layer in layers), default=0)
    return [layer for layer in layers if layer.out_features == widest]


def call_for_losses(
    model: nn.Module, request: Request, targets: Tensor, args: Any, kwargs: Any
) -> Result | Tensor:
    """Call the model. If `request` meets an obstacle, return the logits."""
    inner = dynamo_compat.uncompiled(model)
    _InnermostHooks.put_on(model if isinstance(model, FSDPModule) else inner)
    # Dynamo cannot follow a stand-in. Where the model trains, only its blocks are compiled.
    compiled = inner is not model or dynamo_compat.compiled_in_place(model)
    eager = compiled and not (torch.is_grad_enabled() or model.training)
    with torch.compiler.set_stance("force_eager") if eager else contextlib.nullcontext():
        output = model(*args, **kwargs, **{_TARGETS: targets, _REQUEST: request})
    if request.obstacle:
        return _logits_in(output)
    joined, predictions = output[_RESULT]
    return Result(joined[..., 0], joined[..., 1:], predictions)


class _InnermostHooks(_Hook):
    """A model's last pre-hook and its first hook. Calls that bring no request pass through."""

    def __init__(self, model: nn.Module) -> None:
        self._call: _Call | None = None
        self._after = _Hook(self._finish)
        self._handles: list[Any] = [
            model.register_forward_pre_hook(self, with_kwargs=True),
            register_closing_hook(model, self._after, prepend=True),
        ]

    @classmethod
    def put_on(cls, model: nn.Module) -> None:
        """See to it that `model` has them, inside all hooks that it has got since its last call."""
        before = list(torch_compat.forward_pre_hooks(model).values())
        first = next(iter(torch_compat.forward_hooks(model).values()), None)
        for own in (hook for hook in before if isinstance(hook, cls)):
            if own is before[-1] and own._after is first:
                return
            for handle in own._handles:
                handle.remove()
        cls(model)

    def __call__(self, *given: Any) -> Any:
        model, args, kwargs = given
        if _REQUEST not in kwargs:
            return None
        kwargs = dict(kwargs)
        self._call = _Call(model, kwargs.pop(_REQUEST), kwargs.pop(_TARGETS))
        return args, kwargs

    def _finish(self, model: nn.Module, args: Any, output: Any) -> Any:
        if (call := self._call) is None:
            return None
        self._call = None
        call.close()
        return None if output is None else call.result(output)


class _Call:
    """One forward, in which the heads' products are deferred."""

    def __init__(self, model: nn.Module, request: Request, targets: Tensor) -> None:
        self._request, self._targets = request, targets
        self._gathered = isinstance(model, FSDPModule)
        self._saving = torch_compat.saved_tensors_hooks()
        self._modes = torch_compat.function_modes()
        self._logits: DeferredLogits | None = None
        self._open = contextlib.ExitStack()
        self._obstacle = "its logits do not come from an nn.Linear outside its blocks"
        for head in request.heads:
            if type(head).forward is nn.Linear.forward and "forward" not in vars(head):
                vars(head)["forward"] = functools.partial(self._defer, head)
                self._open.callback(vars(head).pop, "forward")

    def close(self) -> None:
        self._open.close()

    def result(self, output: Any) -> Any:
        """Return what the call gives in place of the model's `output`."""
        request, logits = self._request, self._logits
        own = logits.behind(_logits_in(output)) if logits and not logits.needed_by else None
        if logits and logits.needed_by:
            self._obstacle = f"it calls {logits.needed_by} on its head's output"
        request.settle(None if own else self._obstacle)
        if own is None or request.obstacle:
            return logits.computed(output) if logits else output
        own.require_intact()
        settings = Settings(
            own.dtype,
            own.steps,
            request.smoothing,
            request.chunk_size,
            request.predicts,
            self._gathered,
        )
        targets = self._targets.to(own.hidden.device)
        ignored = targets == request.ignore_index
        words = targets.masked_fill(ignored, 0)
        losses, predictions = head_losses(own.hidden, own.weight, own.bias, words, settings)
        # The checks see only outputs that the loss uses. With the head's input in the same tensor,
        # they see every token, and as sharply as in the logits.
        parts = losses.masked_fill(ignored, 0)[..., None], own.hidden.to(losses.dtype)
        return {_RESULT: (torch.cat(parts, -1), predictions)}

    @torch.compiler.disable
    def _defer(self, head: nn.Linear, input: Tensor) -> Tensor:
        if input.shape[:-1] != self._targets.shape:
            self._obstacle = "its head's input does not have the labels' shape"
        elif torch_compat.saved_tensors_hooks() != self._saving:
            self._obstacle = "its head runs in a checkpoint"
        elif torch_compat.function_modes() != self._modes + bool(self._logits):
            # Ours would outlast that mode. It may be the engine's, on a part of this model.
            self._obstacle = "its head runs in a part that is private, or in a torch function mode"
        elif type(head.weight) not in (nn.Parameter, Tensor):
            self._obstacle = f"its head's weight is a {type(head.weight).__name__}"
        else:
            self._logits = self._logits or self._open.enter_context(DeferredLogits())
            return self._logits.defer(head, input)
        return F.linear(input, head.weight, head.bias)


def _logits_in(output: Any) -> Tensor:
    logits = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    )
    if logits is None:
        logits = output[0] if isinstance(output, tuple | list) and output else output
    if not isinstance(logits, Tensor):
        raise TypeError(
            "the model must return its logits: alone, first in a tuple, or under that name; got a "
            f"{type(output).__name__}"
        )
    return logits
