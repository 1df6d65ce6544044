"""The attributes of Opacus' wrapper, on a model that was made private in place."""

from collections.abc import Callable

from torch import nn

_NAMES = ("_module", "to_standard_module")


class Hooks:
    """What `make_private(wrap_model=False)` returns in the model's place."""

    def __init__(self, module: nn.Module, release: Callable[[nn.Module], None]) -> None:
        self._module, self._release = module, release

    def cleanup(self) -> None:
        """Take the engine's hooks off the model, whose gradients are then not private."""
        self._release(self._module)
        for name in _NAMES:
            vars(self._module).pop(name, None)

    def to_standard_module(self) -> nn.Module:
        self.cleanup()
        return self._module


def dressed(module: nn.Module, release: Callable[[nn.Module], None]) -> nn.Module:
    """Give `module` the wrapper's attributes, unless it has its own by these names."""
    values = module, Hooks(module, release).to_standard_module
    if not any(hasattr(module, name) for name in _NAMES):
        vars(module).update(zip(_NAMES, values, strict=True))
    return module
