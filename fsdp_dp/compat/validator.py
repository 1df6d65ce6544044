"""ModuleValidator: finds and replaces the layers that are refused whatever the data."""

import copy
import math
from typing import Any

from torch import nn

from fsdp_dp import torch_compat
from fsdp_dp.clipping.state_guard import layer_error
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
    def fix(module: nn.Module, *, num_groups: int | None = None) -> nn.Module:
        """Return a copy with new group norms for batch norms, and no running statistics.

        They have `num_groups`, or else the most groups that divide both 32 and their channels.
        """
        return _fixed(copy.deepcopy(module), num_groups)

    @classmethod
    def fix_and_validate(cls, module: nn.Module, *, num_groups: int | None = None) -> nn.Module:
        fixed = cls.fix(module, num_groups=num_groups)
        cls.validate(fixed, strict=True)
        return fixed


def _fixed(module: Any, groups: int | None) -> nn.Module:
    if torch_compat.is_batch_norm(module):
        channels, like = module.num_features, module.weight
        norm = nn.GroupNorm(groups or math.gcd(32, channels), channels, affine=module.affine)
        return (norm if like is None else norm.to(like)).train(module.training)
    if getattr(module, "track_running_stats", False):
        module.track_running_stats = False
        module.running_mean = module.running_var = module.num_batches_tracked = None
    for name, child in list(module.named_children()):
        setattr(module, name, _fixed(child, groups))
    return module
