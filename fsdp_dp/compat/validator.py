"""ModuleValidator: finds and replaces the layers that are refused whatever the data."""

import copy
from typing import Any

from torch import nn

from fsdp_dp import torch_compat
from fsdp_dp.clipping.forward.state_guard import layer_error
from fsdp_dp.compat.norms import replacement
from fsdp_dp.errors import UnsupportedModelError


class ModuleValidator:
    """Looks at the layers alone. `verify` runs the model, and so finds more."""

    @staticmethod
    def validate(module: nn.Module, *, strict: bool = False) -> list[UnsupportedModelError]:
        """Return an error for each refused layer, or if `strict`, raise the first."""
        errors = [error for pair in module.named_modules() if (error := layer_error(*pair))]
        if strict and errors:
            raise errors[0]
        return errors

    @classmethod
    def is_valid(cls, module: nn.Module) -> bool:
        return not cls.validate(module)

    @staticmethod
    def fix(
        module: nn.Module, *, num_groups: int | None = None, replace_bn_with_in: bool = False
    ) -> nn.Module:
        """Return a copy with new group norms for batch norms, and no running statistics.

        They have `num_groups`, or else the most groups that divide both 32 and their channels. On
        an input with one value a channel, as in an MLP, such groups have at least 8 channels. An
        activation inside a batch norm stays. With `replace_bn_with_in` they are instance norms with
        no parameters, as in Opacus.
        """
        if replace_bn_with_in and num_groups is not None:
            raise ValueError("an instance norm has no groups; drop num_groups")
        return _fixed("", copy.deepcopy(module), num_groups, replace_bn_with_in)

    @classmethod
    def fix_and_validate(cls, module: nn.Module, **options: Any) -> nn.Module:
        fixed = cls.fix(module, **options)
        cls.validate(fixed, strict=True)
        return fixed


def _fixed(name: str, module: Any, groups: int | None, by_instance: bool) -> nn.Module:
    if torch_compat.is_batch_norm(module):
        norm, like = replacement(name, module, groups, by_instance), module.weight
        return (norm if like is None else norm.to(like)).train(module.training)
    if getattr(module, "track_running_stats", False):
        module.track_running_stats = False
        module.running_mean = module.running_var = module.num_batches_tracked = None
    for attribute, child in list(module.named_children()):
        path = f"{name}.{attribute}" if name else attribute
        setattr(module, attribute, _fixed(path, child, groups, by_instance))
    return module
