"""The part of DPTrainer that writes and reads files: models, cards and checkpoints."""

import contextlib
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import Trainer, TrainerState

from fsdp_dp.adapters import frozen_base, has_adapters
from fsdp_dp.engine import PrivacyEngine
from fsdp_dp.errors import CheckpointError
from fsdp_dp.files import write_whole
from fsdp_dp.integrations import common
from fsdp_dp.integrations.trainer_arguments import PrivacyArguments
from fsdp_dp.parallel.fsdp import fsdp_modules
from fsdp_dp.parallel.whole_model import state_to_save
from fsdp_dp.privacy.accounting.statement import as_markdown

_BEGIN, _END = "<!-- privacy -->", "<!-- /privacy -->"  # around the guarantee in a model card


class SavingTrainer(Trainer):
    """Writes no trained weights without the ε that they have cost."""

    privacy: PrivacyArguments
    privacy_engine: PrivacyEngine
    _accumulation_steps: int  # the user's `gradient_accumulation_steps`

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model whole, with `privacy.json` once it has trained. All ranks call this."""
        folder, args = Path(output_dir or self.args.output_dir), self.args
        state = state_to_save(self.model, args.should_save)
        if args.should_save:
            with self._accumulation_steps_set_to(self._accumulation_steps):
                self._save(str(folder), state_dict=state)
            self._write_record(folder)
        if list(fsdp_modules(self.model)):  # or a rank that fails as it exits would end the writer
            self.accelerator.wait_for_everyone()
        if args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=args.hub_revision)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write the card with the guarantee, and without the losses, which have no noise."""
        logs, self.state.log_history = self.state.log_history, []
        try:
            super().create_model_card(*args, **kwargs)
        finally:
            self.state.log_history = logs
        if self.is_world_process_zero() and (found := self._record()):
            with Path(self.args.output_dir, "README.md").open("a", encoding="utf-8") as card:
                card.write(f"\n{_statement(found)}\n")

    def _record(self) -> dict[str, Any] | None:
        engine = self.privacy_engine
        return engine.privacy_record(self.privacy.target_delta) if len(engine.accountant) else None

    def _write_record(self, folder: str | Path) -> None:
        """Write it, and bring a card up to date that was made for earlier weights."""
        if not (found := self._record()):
            return
        write_whole(Path(folder, "privacy.json"), json.dumps(found, indent=2) + "\n")
        if (card := Path(folder, "README.md")).is_file():
            text = card.read_text("utf-8", "replace")
            if stale := re.search(f"{_BEGIN}.*?{_END}", text, re.DOTALL):
                write_whole(card, text.replace(stale[0], _statement(found)))

    def _push_from_checkpoint(self, folder: str) -> None:
        if self.is_world_process_zero():  # the weights are about to be copied there
            self._write_record(self.args.output_dir)
        super()._push_from_checkpoint(folder)

    @contextlib.contextmanager
    def _accumulation_steps_set_to(self, steps: int) -> Iterator[None]:
        before, self.args.gradient_accumulation_steps = self.args.gradient_accumulation_steps, steps
        try:
            yield
        finally:
            self.args.gradient_accumulation_steps = before

    def _resume(self, checkpoint: str, max_steps: int) -> None:
        engine, target = self.privacy_engine, self.privacy.target_epsilon
        self._load_embeddings(checkpoint)
        with warnings.catch_warnings():
            if target is not None:  # for which the noise is chosen anew
                warnings.filterwarnings("ignore", "The checkpoint's run had noise multiplier")
            engine.load_checkpoint(_state_in(checkpoint), **self._state())
        if target is not None:
            done = TrainerState.load_from_json(Path(checkpoint, "trainer_state.json")).global_step
            delta = self.privacy.target_delta
            common.keep_to_target(engine, self.optimizer, target, delta, max_steps - done)

    @torch.no_grad()
    def _load_embeddings(self, checkpoint: str) -> None:
        """Load the frozen ones that peft has saved. It does if they were resized, at random."""
        if not (file := Path(checkpoint, "adapter_model.safetensors")).is_file():
            return
        state = self.model.state_dict(keep_vars=True)
        with safe_open(file, "pt") as saved:
            for name in sorted(frozen_base(self.model, state).intersection(saved.keys())):
                if (value := saved.get_tensor(name)).shape == state[name].shape:
                    state[name].copy_(common.sharded_like(value, state[name]))

    def _state(self) -> dict[str, Any]:
        return {"module": self.model, "optimizer": self.optimizer, "schedulers": self.lr_scheduler}

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder, omit = Path(output_dir) / common.FOLDER, has_adapters(self.model)
        self.privacy_engine.save_checkpoint(folder, **self._state(), omit_frozen=omit)

    def _save_rng_state(self, *_: Any) -> None:
        pass  # it would show the draws' sizes; a seeded engine saves it encrypted

    _load_rng_state = _save_rng_state

    def _load_from_checkpoint(self, checkpoint: str, model: nn.Module | None = None) -> None:
        _state_in(checkpoint)  # which is loaded once the optimizer exists

    def _load_best_model(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This engine counts")  # the later steps stay in ε
            folder = _state_in(self.state.best_model_checkpoint)
            self.privacy_engine.load_checkpoint(folder, module=self.model)

    def get_resumed_dataloader(self, loader: Any, *_: Any) -> Any:
        return loader  # it goes on where the checkpoint was


def _statement(found: dict[str, Any]) -> str:
    return f"{_BEGIN}\n{as_markdown(found)}\n{_END}"


def _state_in(checkpoint: str) -> Path:
    if not (folder := Path(checkpoint) / common.FOLDER).is_dir():
        raise CheckpointError(
            f"{checkpoint} holds no privacy account, so a resumed ε would be too low; resume from "
            "a checkpoint that DPTrainer saved without save_only_model"
        )
    return folder
