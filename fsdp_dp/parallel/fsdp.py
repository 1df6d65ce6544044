"""FSDP2Wrapper: the model's parameters split over the ranks, block by block."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.constants import default_pg_nccl_timeout, default_pg_timeout
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from fsdp_dp import torch_compat
from fsdp_dp.parallel.blocks import find_blocks, has_forward, self_contained
from fsdp_dp.parallel.ddp import require_unwrapped
from fsdp_dp.parallel.ranks import (
    Ranks,
    adopt_first_ranks_state,
    communication_device,
    require_process_group,
)
from fsdp_dp.parallel.whole_model import WholeModelMethods
from fsdp_dp.platforms import require_supported_device
from fsdp_dp.precision import models, quantized
from fsdp_dp.precision.dtypes import HALF
from fsdp_dp.precision.layers import compute_in_fp32
from fsdp_dp.precision.setting import Precision
from fsdp_dp.selection import Selection, select_modules

M = TypeVar("M", bound=nn.Module)

_FP32_GROUP = "_fsdp_dp_fp32_group"


def FSDP2Wrapper(
    model: M,
    *,
    mp_policy: MixedPrecisionPolicy | None = None,
    precision: Any = None,
    high_precision_layers: Any = None,
    blocks: Selection | None = None,
    mesh: DeviceMesh | None = None,
    offload_policy: OffloadPolicy | None = None,
    opacus_high_precision_layers: Any = None,
) -> M:
    """Shard `model` with FSDP2, in place, starting from rank 0's weights.

    Build the optimizer afterwards: sharding replaces the parameter objects. If the model has
    `generate` or `save_pretrained`, all ranks call those together.

    Args:
        model: The model, on the CPU or on this rank's device. One on the meta device stays there,
            for you to call `to_empty` and load each rank's slices.
        mp_policy: The dtypes to compute in. The default is the parameters' own.
        precision: A dtype or its name, in place of `mp_policy`, or a dict of the keys in
            docs/precision.md.
        high_precision_layers: Types, name patterns, modules, predicates or "norms". These layers
            compute in fp32, and hand their output on in the compute dtype.
        blocks: Types, names or modules that are each gathered and freed as one. The default is
            the entries of the model's outermost `ModuleList`s and `Sequential`s.
        mesh: The ranks to shard over, or (replicas, shards) for HSDP. The default is all ranks.
        offload_policy: A `CPUOffloadPolicy` keeps the weights and the optimizer on the CPU.
        opacus_high_precision_layers: Opacus' name for `high_precision_layers`.
    """
    require_process_group("FSDP2Wrapper")
    require_unwrapped(model, "FSDP2Wrapper")
    require_supported_device(model)
    quantized.adopt(model)
    if mesh is None:
        device = communication_device(model, None, prefer_gpu=True)
    else:
        device = torch.device(mesh.device_type)
    policy, setting = _read_precision(mp_policy, precision, device)
    if high_precision_layers is None:
        high_precision_layers = opacus_high_precision_layers or ()
    elif opacus_high_precision_layers is not None:
        raise ValueError("pass high_precision_layers or opacus_high_precision_layers, not both")
    if setting.dtype == "float32":
        models.store_in(torch.float32, model, ())
    half = policy.param_dtype in HALF
    layers = models.high_precision_layers(model, setting, high_precision_layers, half)
    if not half and all(p.dtype not in HALF for p in model.parameters()):
        apart = []  # they are gathered in full precision anyway
    else:
        apart = _with_own_parameters(layers, model)
    chosen = _choose_blocks(model, blocks)
    if mesh is None:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    elif mesh.ndim == 2 and mesh.mesh_dim_names is None:  # FSDP2 insists on names
        names = ("replicas", "shards")
        groups = mesh.get_all_groups()
        mesh = DeviceMesh.from_group(groups, mesh.device_type, mesh.mesh, mesh_dim_names=names)
    _pass_timeout_on(mesh)
    adopt_first_ranks_state(model, ranks := Ranks.of_mesh(mesh))

    if policy.param_dtype is not None and not setting.mixed:
        models.store_in(policy.param_dtype, model, layers)
    models.adopt(model, setting)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            # cuDNN would move the gathered weights to memory of its own, which FSDP2 never fills.
            vars(module)["flatten_parameters"] = _skip_flattening
    for layer in layers:
        compute_in_fp32(layer, output_dtype=policy.param_dtype)
    fp32 = {parameter for layer in apart for parameter in layer.parameters()}
    whole = _kept_whole(model, device)
    ignored = fp32 | whole
    inner_policy = dataclasses.replace(policy, output_dtype=None)
    options: dict[str, Any] = {"mesh": mesh, "offload_policy": offload_policy or OffloadPolicy()}
    for block in reversed(chosen):  # children before their parents
        if not ignored.issuperset(block.parameters()):
            fully_shard(block, mp_policy=inner_policy, ignored_params=ignored, **options)
    fully_shard(model, mp_policy=policy, ignored_params=ignored, **options)
    if apart:
        _Fp32Group(apart).attach(model, options | {"ignored_params": whole})
    allow_mixed_dtypes(model)
    outer = [group for group in fsdp_modules(model) if group not in chosen]
    dtype = policy.param_dtype if policy.cast_forward_inputs else None
    WholeModelMethods(model, ranks, outer, functools.partial(fsdp_modules, model), dtype).attach()
    return model


def _read_precision(
    policy: MixedPrecisionPolicy | None, given: Any, device: torch.device
) -> tuple[MixedPrecisionPolicy, Precision]:
    """Return the policy and the setting, each completed by the other."""
    if policy is None:
        setting = models.for_device(Precision.read(given), device)
        return MixedPrecisionPolicy(models.half_dtype(setting), torch.float32), setting
    if not isinstance(policy, MixedPrecisionPolicy):
        raise TypeError(
            f"mp_policy must be a torch.distributed.fsdp.MixedPrecisionPolicy, got {policy!r}"
        )
    keys = {} if given is None else dict(given) if isinstance(given, Mapping) else {"dtype": given}
    if any(keys.get(key) is not None for key in ("dtype", "fp16_type", "enabled")):
        raise ValueError("give the dtype in mp_policy or in precision, not in both")
    if policy.param_dtype == torch.bfloat16:  # it takes no loss scale; fp16 has one if asked
        keys["dtype"] = policy.param_dtype
    if policy.reduce_dtype in HALF:
        keys.setdefault("reduce_dtype", policy.reduce_dtype)
    return policy, Precision.read(keys)


def _kept_whole(model: nn.Module, device: torch.device) -> set[nn.Parameter]:
    """Return the parameters that FSDP2 cannot shard, such as quantized ones, moved to `device`."""
    if torch_compat.fsdp_shards_integers():
        return set()
    integers = {p for p in model.parameters() if not (p.is_floating_point() or p.is_complex())}
    for parameter in integers:
        if not parameter.is_meta:
            parameter.data = parameter.data.to(device)
    return integers


def _skip_flattening() -> None:
    """Stand in for a recurrent layer's `flatten_parameters`."""


def fsdp_modules(model: nn.Module) -> Iterator[FSDPModule]:
    """Yield every module that holds a group of `model`'s sharded parameters."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            yield module
        if _FP32_GROUP in vars(module):
            yield vars(module)[_FP32_GROUP]


def allow_mixed_dtypes(model: nn.Module) -> None:
    """Let an FSDP module of `model` train parameters of several dtypes, such as bf16 and fp32.

    FSDP2 gathers them together, and refuses them only because it could not reduce their gradients
    together. In private training it never gets a gradient.
    """
    for module in fsdp_modules(model):
        torch_compat.skip_uniform_dtype_check(module)


def _pass_timeout_on(mesh: DeviceMesh) -> None:
    """Give the default group's timeout to those of the mesh's groups that have none of their own.

    A mesh makes its groups with torch's default, whatever `init_process_group` was given.
    """
    assert dist.group.WORLD is not None
    wanted = torch_compat.timeout_of(dist.group.WORLD)
    for group in mesh.get_all_groups():
        own = torch_compat.timeout_of(group)
        if own != wanted and own in (default_pg_timeout, default_pg_nccl_timeout):
            torch_compat.set_timeout(group, wanted)


def _choose_blocks(model: nn.Module, selection: Selection | None) -> list[nn.Module]:
    if selection is None:
        return self_contained(list(find_blocks(model)), model)
    named = [block for block in select_modules(model, selection, "blocks") if block is not model]
    for name, module in model.named_modules():
        if not has_forward(module) and any(module is block for block in named):
            raise ValueError(f"blocks names {name!r}, which is never called; name '{name}.*'")
    return self_contained(named, model)


def _with_own_parameters(layers: list[nn.Module], model: nn.Module) -> list[nn.Module]:
    """Return the layers that have parameters, and raise if the rest of the model shares one."""
    if any(layer is model for layer in layers):
        raise ValueError("high_precision_layers matches the whole model; drop mp_policy instead")
    inside = {part for layer in layers for part in layer.modules()}
    theirs = {parameter for layer in layers for parameter in layer.parameters()}
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if module not in inside and parameter in theirs:
                raise ValueError(
                    f"{name} is tied to a parameter of a high-precision layer, and one tensor "
                    f"cannot have two dtypes; add {prefix!r} to high_precision_layers"
                )
    return [layer for layer in layers if next(layer.parameters(), None) is not None]


class _Fp32Group(nn.Module):
    """One FSDP2 group for the parameters of all high-precision layers, wherever they sit.

    FSDP2 gathers a group in one dtype, and a group per layer would cost collectives per layer.
    This module stands outside the model's tree, so names and `state_dict` keys stay. Like the
    root's group, it is gathered before the model's forward and freed after the backward.
    """

    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def attach(self, model: nn.Module, options: dict[str, Any]) -> None:
        policy = MixedPrecisionPolicy(param_dtype=torch.float32)
        fully_shard(self, mp_policy=policy, reshard_after_forward=False, **options)
        model.register_forward_pre_hook(self._before_model)
        model.register_forward_hook(self._after_model)
        vars(model)[_FP32_GROUP] = self

    def forward(self, get_output: Callable[[], Any]) -> Any:
        return get_output()

    def _before_model(self, model: nn.Module, args: Any) -> None:
        cast(FSDPModule, self).unshard()

    def _after_model(self, model: nn.Module, args: Any, output: Any) -> Any:
        # Returning the model's output from this module ties the group to the backward. As an
        # argument, it would make FSDP2 free the group as soon as the backward starts.
        return self(lambda: output)
