"""Moves a model's and an optimizer's state to disk and back, by name and in any layout."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.optim import Optimizer

from fsdp_dp.adapters import frozen_base
from fsdp_dp.checkpoint import fingerprints
from fsdp_dp.checkpoint.group import CheckpointGroup
from fsdp_dp.errors import CheckpointError
from fsdp_dp.parallel.layout import Layout
from fsdp_dp.precision import quantized

Tensors = dict[str, Tensor]


class ModelState:
    """A model's `state_dict`, with each tied tensor once.

    Quantized weights, and those that a checkpoint leaves out, are never loaded. The checkpoint
    holds their fingerprints, and the model must have them already.
    """

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        self._module, state = module, module.state_dict(keep_vars=True)
        self._state, self._quantized = state, quantized.entries_of(module, state)
        self._starts = {id(piece.parameter): piece.start for piece in layout.slices}
        first: dict[int, str] = {}
        self._stored_as = {
            name: first.setdefault(id(value), f"model.{name}")
            for name, value in state.items()
            if isinstance(value, Tensor)
        }
        self.tensors = {key: state[name].detach() for name, key in self._stored_as.items()}
        self.outline: dict[str, Any] = {
            "shapes": {name: tuple(state[name].shape) for name in self._stored_as},
            "stored_as": self._stored_as,
            "extra": {name: value for name, value in state.items() if name not in self._stored_as},
        }

    def prepare_to_save(self, group: CheckpointGroup, omit_frozen: bool) -> None:
        """Add the fingerprints to the outline, and take what is omitted out of the tensors."""
        fixed = self._quantized | (frozen_base(self._module, self._state) if omit_frozen else set())
        if fixed:
            self.outline["fingerprints"] = self._fingerprints(fixed, self._state, group)
        if omit_frozen:
            self.tensors = self._tensors_but(fixed)

    def require_same_base(
        self, saved: dict[str, Any], read: Tensors, group: CheckpointGroup
    ) -> None:
        theirs = saved.get("fingerprints", {})
        # An older checkpoint holds quantized weights without their fingerprints.
        if bare := {name: read[self._stored_as[name]] for name in self._quantized - theirs.keys()}:
            theirs = theirs | self._fingerprints(bare, bare, group)
        if not theirs:
            return
        ours = self._fingerprints(theirs.keys() & self._state.keys(), self._state, group)
        if differing := [name for name in theirs if ours.get(name) != theirs[name]]:
            raise CheckpointError(
                f"the checkpoint is for another base model: {min(differing)}, which is frozen, had "
                "other values; load the same base, in the same dtype and quantization. If a frozen "
                "layer starts at random, seed torch as before"
            )

    def blanks(self, saved: dict[str, Any]) -> Tensors:
        """Return tensors to read into, or raise if the saved model is another."""
        fixed = set(saved.get("fingerprints", ()))
        for what in ("shapes", "stored_as"):
            ours, theirs = self.outline[what], saved[what]
            for name in sorted((ours.keys() | theirs.keys()) - (self._quantized & fixed)):
                if (here := ours.get(name, "missing")) != (there := theirs.get(name, "missing")):
                    raise CheckpointError(
                        f"the checkpoint is of another model: {name} is {there} in it, and {here} "
                        "in this one; build the model as it was saved"
                    )
        if unshared := saved["extra"].keys() ^ self.outline["extra"].keys():
            raise CheckpointError(
                f"the checkpoint is of another model: only one of the two has {min(unshared)}; "
                "build the model as it was saved"
            )
        return {key: torch.empty_like(tensor) for key, tensor in self._tensors_but(fixed).items()}

    def load(self, saved: dict[str, Any], read: Tensors) -> None:
        state = {
            name: read[key]
            for name, key in self._stored_as.items()
            if key in read and name not in self._quantized
        }
        self._module.load_state_dict(state | saved["extra"], len(state) == len(self._stored_as))

    def _tensors_but(self, names: set[str]) -> Tensors:
        keys = (key for name, key in self._stored_as.items() if name not in names)
        return {key: self.tensors[key] for key in keys}

    def _fingerprints(
        self, names: Iterable[str], values: Tensors, group: CheckpointGroup
    ) -> dict[str, int]:
        own = {n: (values[n], self._starts.get(id(self._state[n]), 0)) for n in sorted(names)}
        return fingerprints.joined(group.each(lambda: fingerprints.of_own_parts(own)))


class OptimizerState:
    """An optimizer's `state_dict`, keyed by the parameters' names."""

    def __init__(self, optimizer: Optimizer, module: nn.Module) -> None:
        self._optimizer, self._parameters = optimizer, dict(module.named_parameters())
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        groups = [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]
        state = optimizer.state_dict()
        self._numbers = [group["params"] for group in state["param_groups"]]
        self._name_of = {
            number: name
            for numbers, group in zip(self._numbers, groups, strict=True)
            for number, name in zip(numbers, group, strict=True)
        }
        self.tensors: Tensors = {}
        self.outline: dict[str, Any] = {
            "type": type(optimizer).__name__,
            "names": groups,
            "param_groups": state["param_groups"],
            "tensors": [],  # (parameter, key, shape, dtype)
            "others": {},
        }
        for number, entries in state["state"].items():
            name = self._name_of[number]
            for key, value in entries.items():
                if isinstance(value, Tensor):
                    self.tensors[f"optimizer.{name}.{key}"] = value
                    self.outline["tensors"].append((name, key, tuple(value.shape), value.dtype))
                else:
                    self.outline["others"].setdefault(name, {})[key] = value

    def blanks(self, saved: dict[str, Any]) -> Tensors:
        """Return tensors to read into, or raise if the saved optimizer is another."""
        if any(saved[key] != self.outline[key] for key in ("type", "names")):
            raise CheckpointError(
                f"the checkpoint's {saved['type']} has groups of {list(map(len, saved['names']))} "
                f"parameters, which are not those of this {self.outline['type']}; build the "
                "optimizer as it was saved, or leave it out to load the rest"
            )
        blanks = {}
        for name, key, shape, dtype in saved["tensors"]:
            parameter = self._parameters[name].detach()
            blanks[f"optimizer.{name}.{key}"] = (
                torch.empty_like(parameter, dtype=dtype)
                if shape and shape == parameter.shape
                else torch.empty(shape, dtype=dtype, device="cpu")
            )
        return blanks

    def load(self, saved: dict[str, Any], read: Tensors) -> None:
        entries = {name: dict(others) for name, others in saved["others"].items()}
        for name, key, *_ in saved["tensors"]:
            entries.setdefault(name, {})[key] = read[f"optimizer.{name}.{key}"]
        groups = zip(saved["param_groups"], self._numbers, strict=True)
        self._optimizer.load_state_dict(
            {
                "state": {n: entries[name] for n, name in self._name_of.items() if name in entries},
                "param_groups": [group | {"params": numbers} for group, numbers in groups],
            }
        )


def write(tensors: Tensors, folder: Path, group: CheckpointGroup) -> None:
    _run(dcp.save, tensors, group, storage_writer=dcp.FileSystemWriter(folder))


def read_into(tensors: Tensors, folder: Path, group: CheckpointGroup) -> None:
    _run(dcp.load, tensors, group, storage_reader=dcp.FileSystemReader(folder))


def _run(
    call: Callable[..., Any], tensors: Tensors, group: CheckpointGroup, **storage: Any
) -> None:
    try:
        with group.on_device(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            call(tensors, process_group=group.process_group, no_dist=group.size == 1, **storage)
    except dcp.CheckpointException as failure:  # raised on every rank
        rank, (error, _) = min(failure.failures.items(), key=lambda item: item[0])
        if not isinstance(error, Exception):
            raise error from None
        cause = getattr(error, "strerror", None) or f"{error} (is the disk full?)"
        raise CheckpointError(f"{cause}, on rank {rank}") from error
