"""The parts of Opacus' interface that fsdp_dp lacks, and what takes their place."""

from collections.abc import Iterable

_NO_GRADIENTS = "per-example gradients are never formed whole; check a model with fsdp_dp.verify"
_SPLIT = "split a batch with max_physical_batch_size= or fsdp_dp.BatchMemoryManager"
_WHOLE = "a checkpoint is a folder that is saved and loaded whole, onto the model's devices"

INSTEAD = {
    **dict.fromkeys(
        ("GradSampleModule", "DPOptimizer", "DPDataLoader"),
        "PrivacyEngine.make_private returns the model, the optimizer and the loader",
    ),
    "DifferentiallyPrivateDistributedDataParallel": "use fsdp_dp.DPDDP",
    **dict.fromkeys(("grad_samples", "clip_and_accumulate", "add_noise"), _NO_GRADIENTS),
    **dict.fromkeys(("signal_skip_step", "virtual_step", "accumulated_iterations"), _SPLIT),
    "attach_step_hook": "use the optimizer's register_step_pre_hook",
    **dict.fromkeys(("validate", "is_compatible"), "use fsdp_dp.ModuleValidator"),
    **dict.fromkeys(("module_state_dict_kwargs", "module_load_dict_kwargs"), _WHOLE),
    **dict.fromkeys(("torch_save_kwargs", "torch_load_kwargs"), _WHOLE),
    "rand_on_empty": "an empty batch needs no special case, so drop it",
    **dict.fromkeys(("alphas", "epsilon_tolerance"), "the accountant chooses that, so drop it"),
    "normalize_clipping": "use clipping='automatic'",
    "get_privacy_spent": "use get_epsilon(delta)",
}


def lacks(owner: str, name: str) -> str:
    return f"{owner} has no {name}" + (f"; {INSTEAD[name]}" if name in INSTEAD else "")


def refuse_keywords(function: str, unknown: Iterable[str]) -> None:
    for name in unknown:
        raise TypeError(lacks(function, name).replace("has no", "has no argument", 1))
