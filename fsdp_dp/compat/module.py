"""The attributes of Opacus' wrapper, on a model that was made private in place."""

from torch import nn

from fsdp_dp.compat import stock_ddp
from fsdp_dp.mechanism import Mechanism, mechanism_of
from fsdp_dp.non_private import switch_off

_NAMES = ("_module", "to_standard_module")
_SWITCHES = ("disable_hooks", "enable_hooks")


class Hooks:
    """What `make_private(wrap_model=False)` returns in the model's place."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def disable_hooks(self) -> None:
        """Make the model ordinary until `enable_hooks`, as `engine.non_private()` does."""
        if (mechanism := self._mechanism()) is not None:
            switch_off(mechanism)

    def enable_hooks(self) -> None:
        if (mechanism := self._mechanism()) is not None:
            mechanism.hooks.make_private()

    def cleanup(self) -> None:
        """Take the engine's hooks off the model, whose gradients are then not private."""
        if (mechanism := self._mechanism()) is not None:
            mechanism.retire()
        stock_ddp.set_reducing(self._module, True)
        for name in _NAMES:
            vars(self._module).pop(name, None)
        for name in _SWITCHES:
            if isinstance(getattr(vars(self._module).get(name), "__self__", None), Hooks):
                del vars(self._module)[name]

    def to_standard_module(self) -> nn.Module:
        self.cleanup()
        return self._module

    def _mechanism(self) -> Mechanism | None:
        return mechanism_of(stock_ddp.model_in(self._module))


def with_opacus_attributes(module: nn.Module) -> nn.Module:
    """Give `module` the wrapper's attributes, unless it has its own by these names."""
    hooks = Hooks(module)
    if not any(hasattr(module, name) for name in _NAMES):
        vars(module).update(_module=module, to_standard_module=hooks.to_standard_module)
    if not any(hasattr(module, name) for name in _SWITCHES):
        vars(module).update({name: getattr(hooks, name) for name in _SWITCHES})
    return module
