"""Forward hooks that run however a module's call ends, Ctrl-C included.

A pre-hook that enters a context, such as autocast, needs a hook that leaves it. torch runs
`always_call` hooks after an `Exception`, but not after `KeyboardInterrupt` or `SystemExit`.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from fsdp_dp import dynamo_compat, torch_compat


def register_closing_hook(
    module: nn.Module, hook: Callable[[nn.Module, Any, Any], Any], *, prepend: bool = False
) -> "ClosingHandle":
    """Register a forward hook that also runs, with no output, after any `BaseException`.

    It must do nothing where there is nothing to close, as the call may have ended before the
    pre-hook or after the hook itself. The module keeps its class, and its copies and pickles keep
    the hook.
    """
    call = vars(module).get(torch_compat.CALL_WITH_HOOKS)
    if not isinstance(call, _ClosingCall):
        call = vars(module)[torch_compat.CALL_WITH_HOOKS] = _ClosingCall(module)
    handle = module.register_forward_hook(hook, always_call=True, prepend=prepend)
    call.hook_ids.add(handle.id)
    return ClosingHandle(call, handle)


class ClosingHandle:
    def __init__(self, call: "_ClosingCall", handle: RemovableHandle) -> None:
        self._call, self._handle = call, handle
        self._divert: Callable[[], Any] | None = None

    def divert_compiled_calls(self, divert: Callable[[], Any]) -> None:
        """Where `torch.compile` is around a call of the module, ask `divert()` first.

        If that returns a function, it is called in the module's stead.
        """
        self._call.divert = self._divert = divert

    def remove(self) -> None:
        """Remove the hook. With its last one gone, the module is as it was."""
        self._handle.remove()
        call, attributes = self._call, vars(self._call.module)
        if call.divert is self._divert:  # else a later handle has taken over
            call.divert = None
        call.hook_ids.discard(self._handle.id)
        if not call.hook_ids and attributes.get(torch_compat.CALL_WITH_HOOKS) is call:
            del attributes[torch_compat.CALL_WITH_HOOKS]


class _ClosingCall:
    """Stands around one module's hooks and forward. Models that are pickled whole name it."""

    divert: Callable[[], Any] | None = None

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.hook_ids: set[int] = set()

    @property
    def __self__(self) -> nn.Module:
        return self.module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.divert and dynamo_compat.under_compile() and (other := self.divert()):
            return other(*args, **kwargs)
        module = torch_compat.module_being_called(self.module)  # a shallow copy shares this object
        try:
            return getattr(type(module), torch_compat.CALL_WITH_HOOKS)(module, *args, **kwargs)
        except BaseException as error:
            if not isinstance(error, Exception):
                for hook_id, hook in list(torch_compat.forward_hooks(module).items()):
                    if hook_id in self.hook_ids:
                        hook(module, args, None)
            raise
