"""DPTrainer's privacy settings, and the Trainer's own that it cannot follow."""

from dataclasses import dataclass, field
from typing import Any

from fsdp_dp import check
from fsdp_dp.integrations import common

# Why each argument must keep its default.
_REFUSED = {
    "deepspeed_plugin": "it combines gradients before they are clipped; use fsdp=True",
    "parallelism_config": "only data parallelism is supported; use fsdp=True",
    "auto_find_batch_size": "the batch size is part of the guarantee",
    "neftune_noise_alpha": "its scale depends on the other examples' lengths",
    "ignore_data_skip": "a resumed run always goes on with the next draw",
}


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(kw_only=True)
class PrivacyArguments:
    """The privacy settings of a `DPTrainer`. `HfArgumentParser` reads them too."""

    target_epsilon: float | None = _option(None, "The whole run's ε, and a hard limit.")
    noise_multiplier: float | None = _option(None, "The noise, in place of target_epsilon.")
    target_delta: float = _option(1e-5, "The δ at which ε is stated.")
    per_example_max_grad_norm: float = _option(1.0, "The bound on each example's gradient.")
    user_column: str | None = _option(None, "Names each record's person, who is then the unit.")
    max_records_per_user: int | None = _option(None, "The most records of a person in a draw.")
    clipping: str = _option("flat", "flat, per_block, per_layer, automatic or adaptive.")
    clipping_memory: str | None = _option(None, "Such as 20GiB, to spare checkpoints a pass.")
    bands: int = _option(1, "Above 1, correlate the noise of so many steps in a row.")
    accountant: str = _option("prv", "prv, rdp or gdp.")
    noise_seed: int | None = _option(None, "For experiments: derive the key from this number.")
    check_loop: bool = _option(True, "With False, trust the collator and the loss, and say so.")
    sort_by_length: bool = _option(True, "Cut each draw into batches of like lengths.")
    max_physical_tokens: int | None = _option(
        None, "The most tokens on a device at once, in place of per_device_train_batch_size."
    )
    chunked_loss: bool = _option(True, "At a large vocabulary, never hold the whole logits.")

    def __post_init__(self) -> None:
        if (self.target_epsilon is None) == (self.noise_multiplier is None):
            raise ValueError("give either target_epsilon or noise_multiplier")
        check.probability("target_delta", self.target_delta)
        if (self.user_column is None) != (self.max_records_per_user is None):
            raise ValueError("to protect people, give both user_column and max_records_per_user")
        if self.max_records_per_user is not None:
            check.count("max_records_per_user", self.max_records_per_user)
        check.flag("sort_by_length", self.sort_by_length)
        check.flag("chunked_loss", self.chunked_loss)
        if self.max_physical_tokens is not None:
            check.count("max_physical_tokens", self.max_physical_tokens)
            if not self.sort_by_length:
                raise ValueError("max_physical_tokens sorts the draws; drop sort_by_length=False")


def refuse_trl_options(trainer: type, args: Any) -> None:
    """Raise for the options that a mix of DPTrainer and one of TRL's trainers would get wrong."""
    if not any(base.__module__.startswith("trl.") for base in trainer.__mro__):
        return
    for name, sound in (("packing", (False,)), ("loss_type", ("nll", "chunked_nll", None))):
        if (value := getattr(args, name, sound[0])) not in sound:
            raise ValueError(
                f"DPTrainer cannot follow TRL's {name}={value!r}; use DPSFTTrainer or DPDPOTrainer "
                "from fsdp_dp.integrations.trl"
            )


def check_training_arguments(args: Any) -> None:
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise ValueError(f"DPTrainer cannot use {name}, as {reason}")
    if (strategy := getattr(args, "train_sampling_strategy", "random")) != "random":
        raise ValueError(
            "ε needs Poisson draws, which DPTrainer sorts by length itself; drop "
            f"train_sampling_strategy={strategy!r}"
        )
    if args.n_gpu > 1:
        raise ValueError("one process would use several GPUs; start the script with torchrun")
    common.require_all_ranks(args.world_size, "TrainingArguments", "use_cpu=True")
    if args.save_only_model and args.load_best_model_at_end:
        raise ValueError("load_best_model_at_end needs whole checkpoints; drop save_only_model")
    if args.max_grad_norm not in (0, 1, None):
        common.warn_of_batch_clipping("TrainingArguments.max_grad_norm")
