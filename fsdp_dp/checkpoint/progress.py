"""Where a private run stands: its position in the epoch, its schedules and its generators."""

import hashlib
import warnings
from typing import Any, NamedTuple

import torch

from fsdp_dp.checkpoint import generators
from fsdp_dp.checkpoint.group import CheckpointGroup
from fsdp_dp.mechanism import Mechanism
from fsdp_dp.privacy.keys import Key
from fsdp_dp.privacy.sampling.batches import Epoch


def note(
    mechanism: Mechanism, key: Key | None, group: CheckpointGroup
) -> tuple[int, dict[str, Any]]:
    """Return the number of the next draw, and what else a resume needs."""
    draws, epoch = mechanism.ledger.resume_point()
    own, device = mechanism.ledger.epochs.generators, _device_of(mechanism)
    return draws, {
        "schedule": mechanism.schedule_state(),
        "loss_scale": mechanism.loss_scale and mechanism.loss_scale.state(),
        "loader": _loader_hash(mechanism),
        "epoch": epoch and {"start": epoch.start, "paid_at": epoch.paid_at},
        "orders": group.each(lambda: epoch and epoch.order),
        "generators": group.each(lambda: key and generators.seal(key, device, own)),
    }


class Progress(NamedTuple):
    saved: dict[str, Any]  # by `note`
    steps: int
    group: CheckpointGroup

    def warn_of_other_noise(self, mechanism: Mechanism) -> None:
        states = self.saved["schedule"], mechanism.schedule_state()
        theirs, ours = (state["noise_multiplier"][0] for state in states)
        if abs(theirs - ours) > 1e-6 * ours:
            warnings.warn(
                f"The checkpoint's run had noise multiplier {theirs:.4g}, and this one goes on "
                f"with {ours:.4g}. ε counts both. For a target ε to count what the checkpoint has "
                "spent, load it before make_private_with_epsilon.",
                stacklevel=3,
            )

    def resume(self, mechanism: Mechanism, key: Key | None) -> None:
        """Have `mechanism` go on from here."""
        saved, group, ledger = self.saved, self.group, mechanism.ledger
        epoch, orders = None, saved["orders"]
        if saved["epoch"] and saved["loader"] == _loader_hash(mechanism):
            epoch = Epoch(orders[group.index % len(orders)], saved["epoch"]["start"])
            ledger.account.credit_resumed_epoch(epoch, saved["epoch"]["paid_at"], self.steps)
        elif saved["epoch"]:
            warnings.warn(
                "The checkpoint was saved in the middle of an epoch, whose batches this loader "
                "cannot give. The next loop starts a new epoch, and is charged for it.",
                stacklevel=3,
            )
        mechanism.resume(saved["schedule"], epoch)
        if mechanism.loss_scale is not None:
            mechanism.loss_scale.load(saved["loss_scale"])
        sealed, device = saved["generators"], _device_of(mechanism)
        repeats = ledger.account.steps == self.steps and len(sealed) == group.size
        if key and repeats and sealed[group.index]:
            generators.restore(sealed[group.index], key, device, ledger.epochs.generators)


def _device_of(mechanism: Mechanism) -> torch.device:
    """Return the device that computes, to which the model may have moved after `make_private`."""
    devices = (piece.parameter.device for piece in mechanism.layout.slices)
    return next(
        (device for device in devices if device.type != "cpu"), mechanism.layout.ranks.device
    )


def _loader_hash(mechanism: Mechanism) -> str:
    return hashlib.sha256(mechanism.ledger.epochs.signature.encode()).hexdigest()
