"""The attributes of Opacus' wrapper, on a model that was made private in place."""

from torch import nn

from fsdp_dp.compat import stock_ddp
from fsdp_dp.mechanism import mechanism_of

_NAMES = ("_module", "to_standard_module")


class Hooks:
    """What `make_private(wrap_model=False)` returns in the model's place."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def cleanup(self) -> None:
        """Take the engine's hooks off the model, whose gradients are then not private."""
        if (mechanism := mechanism_of(stock_ddp.model_in(self._module))) is not None:
            mechanism.retire()
        stock_ddp.set_reducing(self._module, True)
        for name in _NAMES:
            vars(self._module).pop(name, None)

    def to_standard_module(self) -> nn.Module:
        self.cleanup()
        return self._module


def dressed(module: nn.Module) -> nn.Module:
    """Give `module` the wrapper's attributes, unless it has its own by these names."""
    values = module, Hooks(module).to_standard_module
    if not any(hasattr(module, name) for name in _NAMES):
        vars(module).update(zip(_NAMES, values, strict=True))
    return module
