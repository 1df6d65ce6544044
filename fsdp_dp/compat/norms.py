"""The layers that take a batch norm's place."""

import copy
import math
from typing import Any

import torch
import torch.fx
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_dp.errors import UnsupportedModelError

_FEWEST = 8  # values in a group. Normalising takes two degrees of freedom from each.
_INSTANCE_NORMS = {
    nn.BatchNorm1d: nn.InstanceNorm1d,
    nn.BatchNorm2d: nn.InstanceNorm2d,
    nn.BatchNorm3d: nn.InstanceNorm3d,
}


class GroupNorm(nn.GroupNorm):
    """A group norm that applies its children afterwards. Models that are pickled whole name it.

    If it `adapts`, an input with one value a channel, as in an MLP, is never normalised in groups
    too small to keep its information: it is taken as one group, or only scaled and shifted.
    """

    adapts = True

    def forward(self, input: Tensor) -> Tensor:
        if self.adapts:
            output = _adapted_norm(input, self.num_groups, self.weight, self.bias, self.eps)
        else:
            output = F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
        for child in self.children():
            output = child(output)
        return output


@torch.fx.wrap  # which cannot trace a branch on a shape
def _adapted_norm(
    input: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    fewest: int = _FEWEST,  # TorchScript reads no global numbers
) -> Tensor:
    channels = input.shape[1]
    if channels // groups >= fewest or (input.dim() > 2 and max(input.shape[2:]) > 1):
        return F.group_norm(input, groups, weight, bias, eps)
    if channels >= fewest:
        return F.group_norm(input, 1, weight, bias, eps)
    if weight is None or bias is None:
        return input
    return (input.movedim(1, -1) * weight + bias).movedim(-1, 1)


def replacement(name: str, old: Any, groups: int | None, by_instance: bool) -> nn.Module:
    """Return a norm of each example alone, with what else `old` does, such as an activation."""
    channels, after = old.num_features, _what_follows(name, old)
    if not by_instance:
        new = GroupNorm(groups or math.gcd(32, channels), channels, affine=old.affine)
        new.adapts = groups is None
        for child_name, child in after.items():
            new.add_module(child_name, child)
        return new
    for kind, other in _INSTANCE_NORMS.items():
        if isinstance(old, kind):
            return nn.Sequential(other(channels), *after.values()) if after else other(channels)
    raise UnsupportedModelError(
        f"{type(old).__name__} does not say how many dimensions it takes; drop replace_bn_with_in"
    )


def _what_follows(name: str, old: Any) -> dict[str, nn.Module]:
    """Return a subclass's children, or raise unless it is a batch norm and then those in turn."""
    if type(old).forward.__module__.startswith("torch."):
        return {}
    trial = copy.deepcopy(old).to("cpu", torch.float32).eval()
    parts = trial.running_mean, trial.running_var, trial.weight, trial.bias
    for axes in range(4):
        shape = (2, old.num_features, *[3] * axes)
        x = 3 * torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
        try:
            actual = trial(x.clone())
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):  # other axes
            continue
        normalised = F.batch_norm(x, *parts, training=parts[0] is None, eps=trial.eps)
        expected = nn.Sequential(*trial.children())(normalised)
        if getattr(actual, "shape", 0) == expected.shape and actual.allclose(expected, atol=1e-5):
            return dict(old.named_children())
        break
    raise UnsupportedModelError(
        f"{name or 'the model'} ({type(old).__name__}) does more than a batch norm, which a "
        "replacement would lose; replace it yourself, with GroupNorm or LayerNorm in its forward"
    )
