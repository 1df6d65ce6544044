"""The options of TRL's configs that the private trainers cannot follow."""

from typing import Any

from fsdp_dp.integrations import dpo_losses


def check_common(args: Any) -> None:
    if getattr(args, "activation_offloading", False):
        raise ValueError(
            "activation_offloading does not reach what is kept for clipping; drop it, and lower "
            "per_device_train_batch_size or set max_physical_tokens"
        )


def check_sft(args: Any, collator: Any) -> None:
    if getattr(args, "loss_type", None) == "dft" and args.label_smoothing_factor:
        raise ValueError("loss_type='dft' has no label smoothing; drop label_smoothing_factor")
    if getattr(args, "eval_packing", None):
        raise ValueError("eval_loss needs each record's own row; drop eval_packing")
    if option := packing_option(args):
        if collator is not None:
            raise ValueError(f"{option} brings its own collator; drop it, or data_collator")
        if isinstance(args.pad_to_multiple_of, int):
            raise ValueError(f"with {option} a row has no padding; drop pad_to_multiple_of")


def check_dpo(args: Any) -> None:
    if not hasattr(args, "loss_type"):
        raise TypeError(f"DPDPOTrainer needs a DPOConfig as args, got {type(args).__name__}")
    for name in args.loss_type:
        if name not in dpo_losses.LOSSES:
            why = "sorts the batch, which mixes its pairs" if "aot" in name else "is not known"
            raise ValueError(f"loss_type={name!r} {why}; use one of {', '.join(dpo_losses.LOSSES)}")
    if args.f_divergence_type not in dpo_losses.DIVERGENCES:
        known = ", ".join(dpo_losses.DIVERGENCES)
        raise ValueError(
            f"f_divergence_type must be one of {known}, got {args.f_divergence_type!r}"
        )
    if args.padding_free:
        raise ValueError("pairs are not packed, but sorted by length; drop padding_free")
    if args.label_smoothing_factor:
        raise ValueError("DPO's losses take label_smoothing; drop label_smoothing_factor")


def packing_option(args: Any) -> str | None:
    """Return the name of the option that asks for packed rows, if one does."""
    return next((name for name in ("packing", "padding_free") if getattr(args, name, False)), None)
