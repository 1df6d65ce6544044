"""Hugging Face's FSDP options: whether they ask for sharding, and which of them are ignored.

`FSDP2Wrapper` takes the place of Accelerate's FSDP plugin. Options come from `accelerate launch`,
through the environment, from a plugin that the script has built, and from `fsdp_config`.
"""

import copy
import enum
import os
import warnings
from collections.abc import Mapping
from typing import Any

from torch.distributed.fsdp import CPUOffloadPolicy

_UNSET = ("", "none", "false")  # for an option that is not in the table

# Values that ask for what happens anyway, or that a library fills in for the user.
_SILENT = {
    "version": ("1", "2"),
    "sharding_strategy": ("none", "full_shard", "1"),
    "reshard_after_forward": ("none", "true", "full_shard", "1"),
    "auto_wrap_policy": ("none", "transformer_based_wrap", "transformer_auto_wrap_policy"),
    "min_num_params": ("none", "0", "100000000"),
    "backward_prefetch": ("none", "backward_pre", "1"),
    "limit_all_gathers": ("true",),
    "use_orig_params": ("none", "false", "true"),
    "sync_module_states": ("none", "false", "true"),
    "cpu_ram_efficient_loading": ("false", "true", "0", "1"),
}

# The plugin's fields whose defaults depend on other settings.
_DERIVED = (
    "state_dict_type",
    "state_dict_config",
    "optim_state_dict_config",
    "mixed_precision_policy",
)

# The plugin's fields that have other names in the environment.
_IN_ENVIRONMENT = {
    "cpu_offload": "offload_params",
    "transformer_cls_names_to_wrap": "transformer_cls_to_wrap",
}


def launched_with_fsdp() -> bool:
    """Tell whether Accelerate was given an FSDP plugin. On CPUs, its state does not show that."""
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def warn_of_ignored(accelerator: Any, fsdp_config: Mapping[str, Any] | str | None = None) -> None:
    """Name each option that is set and has no effect, as the user has spelt it."""
    if isinstance(fsdp_config, str):  # a path, which the Trainer reads only with `fsdp=True`
        fsdp_config = {"fsdp_config": fsdp_config}
    launch = _launch_options() if launched_with_fsdp() else {}
    names = _ignored(launch) + _ignored(fsdp_config or {})
    # Accelerate keeps the plugin only on several GPUs. It has read the launch's options too.
    if (plugin := getattr(accelerator.state, "fsdp_plugin", None)) is not None:
        for name in _ignored(_plugin_options(plugin, accelerator.mixed_precision)):
            if f"fsdp_{_IN_ENVIRONMENT.get(name, name)}" not in names:
                names.append(name)
    if accelerator.parallelism_config is not None:
        names.append("parallelism_config")
    if names:
        warnings.warn(
            f"fsdp_dp ignores these FSDP options: {', '.join(sorted(names))}. To choose blocks, "
            "offloading, dtypes or a mesh, pass a model that FSDP2Wrapper has wrapped. For "
            "activation checkpointing, use the model's own.",
            stacklevel=3,
        )


def _ignored(options: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name, value in options.items()
        if _as_text(value) not in _SILENT.get(name.removeprefix("fsdp_"), _UNSET)
    ]


def _as_text(value: Any) -> str:
    if isinstance(value, enum.Enum):
        value = value.name
    return str(getattr(value, "__name__", value)).lower()  # a wrap policy is a function


def _launch_options() -> dict[str, str]:
    return {
        name.lower(): value
        for name, value in os.environ.items()
        if name.startswith("FSDP_") and not name.startswith("FSDP_DP_")
    }


def _plugin_options(plugin: Any, mixed_precision: str) -> dict[str, Any]:
    """Return the plugin's fields, without the values that Accelerate has derived from others."""
    options, offload = dict(vars(plugin)), plugin.cpu_offload
    options["cpu_offload"] = getattr(
        offload, "offload_params", isinstance(offload, CPUOffloadPolicy)
    )
    if plugin.sync_module_states:
        del options["param_init_fn"]
    derived = copy.copy(plugin)
    derived.state_dict_config = derived.optim_state_dict_config = None
    derived.set_state_dict_type(plugin.state_dict_type)  # which fills in those two
    derived.state_dict_type = None
    derived.set_state_dict_type()
    derived.mixed_precision_policy = None
    if mixed_precision != "no":
        derived.set_mixed_precision(mixed_precision)
    for name in _DERIVED:
        if options[name] == getattr(derived, name):
            del options[name]
    return options
