"""What a checkpoint holds, and in which order it is checked and applied."""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fsdp_dp.checkpoint import folder, progress, tensors
from fsdp_dp.checkpoint.group import CheckpointGroup
from fsdp_dp.checkpoint.progress import Progress
from fsdp_dp.checkpoint.tensors import ModelState, OptimizerState
from fsdp_dp.errors import CheckpointError
from fsdp_dp.files import sync
from fsdp_dp.mechanism import Mechanism, mechanism_of
from fsdp_dp.optimizer import PrivateOptimizer, check_optimizer, mechanism_behind
from fsdp_dp.parallel.layout import Layout
from fsdp_dp.precision import quantized
from fsdp_dp.privacy.accounting.account import Account
from fsdp_dp.privacy.keys import Key

_OBJECTS = "objects.pt"


@dataclass(frozen=True, kw_only=True)
class Run:
    """The objects whose state is saved or loaded."""

    account: Account
    key: Key | None  # for the generators' state, in a seeded run
    module: nn.Module
    optimizer: Optimizer | None
    schedulers: Sequence[Any]
    scaler: Any

    @property
    def mechanism(self) -> Mechanism | None:
        """That of the module, if it is private."""
        return mechanism_of(self.module) or mechanism_behind(self.optimizer)


def save(
    path: str | os.PathLike[str], run: Run, extra: Mapping[str, Any], omit_frozen: bool
) -> None:
    """Write the checkpoint. It adds no noise, spends nothing, and changes nothing in the run."""
    group, model, optimizer = _examine(path, run)
    group.assemble()
    model.prepare_to_save(group, omit_frozen)
    account = run.account.state()
    objects = {
        "model": model.outline,
        "optimizer": optimizer and optimizer.outline,
        "schedulers": [(type(s).__name__, _without_functions(s)) for s in run.schedulers],
        "scaler": None if run.scaler is None else run.scaler.state_dict(),
        "extra": dict(extra),
        "private": None,
    }
    if run.mechanism is not None:
        account["draws"], objects["private"] = progress.note(run.mechanism, run.key, group)

    def fill(state: Path) -> None:
        group.first(lambda: _write_objects(objects, state / _OBJECTS))
        tensors.write(model.tensors | (optimizer.tensors if optimizer else {}), state, group)

    with folder.locked(Path(path), group, writing=True):
        folder.write(Path(path), group, account, fill, whole=not omit_frozen)


def load(path: str | os.PathLike[str], run: Run) -> tuple[dict[str, Any], Progress | None]:
    """Load the checkpoint whole, or raise and change nothing.

    Return the user's entries, and the run's progress if the optimizer was loaded.
    """
    group, model, optimizer = _examine(path, run)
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
        _try_schedulers(run.schedulers, saved["schedulers"], path)
        if run.scaler is not None:
            _try_loading(run.scaler, saved["scaler"], path)

    with folder.locked(Path(path), group, writing=False):
        state, account = folder.verify(Path(path), group)
        group.each(prepare)
        tensors.read_into(read, state, group)
        model.require_same_base(saved["model"], read, group)

    if run.account.is_ahead_of(account):
        warnings.warn(
            f"This engine counts {run.account.steps} steps, which is more than the checkpoint "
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
    step = sum(account["steps_by_engine"].values())
    found = {"step": step, "epoch": account["epochs"], **saved["extra"]}
    if optimizer is None or not saved["private"]:
        return found, None
    return found, Progress(saved["private"], step, group)


def _try_schedulers(schedulers: Sequence[Any], saved: list[Any], path: object) -> None:
    """Raise unless each scheduler takes its saved state. Leave them as they are."""
    given, kinds = [type(s).__name__ for s in schedulers], [kind for kind, _ in saved]
    if given and given != kinds:
        raise CheckpointError(
            f"{path} holds the schedulers {kinds}, got {given}; pass those that were saved, in "
            "that order"
        )
    for scheduler, (_, entries) in zip(schedulers, saved, strict=False):
        _try_loading(scheduler, entries, path)


def _try_loading(thing: Any, entries: Any, path: object) -> None:
    before = copy.deepcopy(_without_functions(thing))
    try:
        with warnings.catch_warnings(action="ignore"):  # the real load gives them
            thing.load_state_dict(copy.deepcopy(entries))
    except Exception as error:
        raise CheckpointError(
            f"this {type(thing).__name__} does not take the state in {path} ({error!r}); build it "
            "as before"
        ) from error
    finally:
        thing.load_state_dict(before)


def _examine(path: object, run: Run) -> tuple[CheckpointGroup, ModelState, OptimizerState | None]:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"a checkpoint is a folder; give its path, got {type(path).__name__}")
    if run.mechanism is not None and run.mechanism.ledger.account is not run.account:
        raise ValueError("another engine made this module private; use that one")
    for thing in (*run.schedulers, *filter(None, [run.scaler])):
        if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
            raise TypeError(
                f"a scheduler or scaler needs state_dict and load_state_dict, got {thing!r}"
            )
    quantized.adopt(run.module)
    layout, optimizer = Layout(run.module), run.optimizer
    if isinstance(optimizer, PrivateOptimizer):
        optimizer = optimizer.original_optimizer
    if optimizer is not None:
        check_optimizer(optimizer, layout)
    state = None if optimizer is None else OptimizerState(optimizer, run.module)
    return CheckpointGroup(layout.ranks), ModelState(run.module, layout), state


def _without_functions(scheduler: Any) -> dict[str, Any]:
    """Return its state. A function, which its constructor gets again, may not be picklable."""
    return {key: value for key, value in scheduler.state_dict().items() if not callable(value)}


def _write_objects(objects: dict[str, Any], path: Path) -> None:
    try:
        with path.open("wb") as file:
            torch.save(objects, file)
        sync(path)
    except Exception as error:
        full = error if isinstance(error, OSError) else error.__context__
        raise CheckpointError(getattr(full, "strerror", None) or repr(error)) from error
