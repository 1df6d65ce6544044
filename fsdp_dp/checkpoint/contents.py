"""What a checkpoint holds, and in which order it is checked and applied."""

import hashlib
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fsdp_dp.checkpoint import folder, generators, tensors
from fsdp_dp.checkpoint.team import Team
from fsdp_dp.checkpoint.tensors import ModelState, OptimizerState
from fsdp_dp.errors import CheckpointError
from fsdp_dp.mechanism import Mechanism
from fsdp_dp.optimizer import PrivateOptimizer, check_optimizer
from fsdp_dp.parallel.layout import Layout
from fsdp_dp.privacy.account import Account
from fsdp_dp.privacy.keys import Key
from fsdp_dp.privacy.ledger import Epoch

_OBJECTS = "objects.pt"


@dataclass(frozen=True, kw_only=True)
class Run:
    """The objects whose state is saved or loaded."""

    account: Account
    mechanism: Mechanism | None  # of the module, if it is private
    key: Key | None  # for the generators' state, in a seeded run
    module: nn.Module
    optimizer: Optimizer | None
    schedulers: Sequence[Any]
    scaler: Any


def save(path: str | os.PathLike[str], run: Run, extra: Mapping[str, Any]) -> None:
    """Write the checkpoint. It adds no noise, spends nothing, and changes nothing in the run."""
    layout, team, model, optimizer = _examine(run)
    mechanism, account = run.mechanism, run.account.state()
    objects = {
        "model": model.outline,
        "optimizer": optimizer and optimizer.outline,
        "schedulers": [(type(s).__name__, _without_functions(s)) for s in run.schedulers],
        "scaler": None if run.scaler is None else run.scaler.state_dict(),
        "extra": dict(extra),
        "private": None,
    }
    if mechanism is not None:
        if any(team.each(lambda: mechanism.ledger.mid_step)):
            raise CheckpointError(
                "a step is under way, and its sum has no noise yet; save after an optimizer.step() "
                "that leaves optimizer.accumulating False"
            )
        account["draws"], epoch = mechanism.ledger.bookmark()
        own, device = mechanism.ledger.epochs.generators, layout.ranks.device
        objects["private"] = {
            "schedule": mechanism.schedule_state(),
            "loss_scale": mechanism.loss_scale and mechanism.loss_scale.state(),
            "loader": _loader_hash(mechanism),
            "epoch": epoch and {"start": epoch.start, "paid_at": epoch.paid_at},
            "orders": team.each(lambda: epoch and epoch.order),
            "generators": team.each(lambda: run.key and generators.seal(run.key, device, own)),
        }

    def fill(state: Path) -> None:
        team.first(lambda: _write_objects(objects, state / _OBJECTS))
        tensors.write(model.tensors | (optimizer.tensors if optimizer else {}), state, team)

    folder.write(Path(path), team, account, fill)


def load(path: str | os.PathLike[str], run: Run) -> dict[str, Any]:
    """Load the checkpoint whole, or raise and change nothing."""
    layout, team, model, optimizer = _examine(run)
    state, account = folder.verify(Path(path), team)
    saved: dict[str, Any] = {}
    read: tensors.Tensors = {}

    def prepare() -> None:
        saved.update(torch.load(state / _OBJECTS, map_location="cpu", weights_only=False))
        run.account.is_ahead_of(account)
        read.update(model.blanks(saved["model"]))
        if optimizer is not None:
            if saved["optimizer"] is None:
                raise CheckpointError(f"{path} was saved without an optimizer; leave that out")
            read.update(optimizer.blanks(saved["optimizer"]))
        given, kinds = [type(s).__name__ for s in run.schedulers], saved["schedulers"]
        if given and given != [kind for kind, _ in kinds]:
            raise CheckpointError(
                f"{path} holds the schedulers {[kind for kind, _ in kinds]}, got {given}; pass "
                "those that were saved, in that order"
            )

    team.each(prepare)
    tensors.read_into(read, state, team)

    if ahead := run.account.is_ahead_of(account):
        warnings.warn(
            f"This engine has taken {run.account.steps} steps, which is more than the checkpoint "
            "has. They stay in ε, and their noise is not used again.",
            stacklevel=3,
        )
    run.account.load(account)
    model.load(saved["model"], read)
    if optimizer is not None:
        optimizer.load(saved["optimizer"], read)
        if saved["schedulers"] and not run.schedulers:
            warnings.warn(f"{path} holds schedulers, and none was passed.", stacklevel=3)
    for scheduler, (_, entries) in zip(run.schedulers, saved["schedulers"], strict=False):
        scheduler.load_state_dict(entries)
    if run.scaler is not None:
        run.scaler.load_state_dict(saved["scaler"])
    if run.mechanism is not None and optimizer is not None and saved["private"]:
        _resume(run, run.mechanism, saved["private"], team, layout.ranks.device, ahead)
    step = sum(account["steps_by_engine"].values())
    return {"step": step, "epoch": account["epochs"], **saved["extra"]}


def _resume(
    run: Run,
    mechanism: Mechanism,
    saved: dict[str, Any],
    team: Team,
    device: torch.device,
    ahead: bool,
) -> None:
    epoch, orders = None, saved["orders"]
    if saved["epoch"] and saved["loader"] == _loader_hash(mechanism):
        # What an engine that is ahead ran of the epoch's rest is paid for, and its rerun is not.
        paid = {} if ahead else {"paid_at": saved["epoch"]["paid_at"]}
        epoch = Epoch(orders[team.index % len(orders)], saved["epoch"]["start"], **paid)
    elif saved["epoch"]:
        warnings.warn(
            "The checkpoint was saved in the middle of an epoch, whose batches this loader cannot "
            "give. The next loop starts a new epoch, and is charged for it.",
            stacklevel=4,
        )
    mechanism.resume(saved["schedule"], epoch)
    if mechanism.loss_scale is not None:
        mechanism.loss_scale.load(saved["loss_scale"])
    sealed = saved["generators"]
    if run.key and not ahead and len(sealed) == team.size and sealed[team.index]:
        generators.restore(sealed[team.index], run.key, device, mechanism.ledger.epochs.generators)


def _examine(run: Run) -> tuple[Layout, Team, ModelState, OptimizerState | None]:
    for thing in (*run.schedulers, *filter(None, [run.scaler])):
        if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
            raise TypeError(
                f"a scheduler or scaler needs state_dict and load_state_dict, got {thing!r}"
            )
    layout, optimizer = Layout(run.module), run.optimizer
    if isinstance(optimizer, PrivateOptimizer):
        optimizer = optimizer.original_optimizer
    if optimizer is not None:
        check_optimizer(optimizer, layout)
    state = None if optimizer is None else OptimizerState(optimizer, run.module)
    return layout, Team(layout.ranks), ModelState(run.module), state


def _loader_hash(mechanism: Mechanism) -> str:
    return hashlib.sha256(mechanism.ledger.epochs.signature.encode()).hexdigest()


def _without_functions(scheduler: Any) -> dict[str, Any]:
    """Return its state. A function, which its constructor gets again, may not be picklable."""
    return {key: value for key, value in scheduler.state_dict().items() if not callable(value)}


def _write_objects(objects: dict[str, Any], path: Path) -> None:
    try:
        with path.open("wb") as file:
            torch.save(objects, file)
        folder.sync(path)
    except Exception as error:
        full = error if isinstance(error, OSError) else error.__context__
        raise CheckpointError(getattr(full, "strerror", None) or repr(error)) from error
