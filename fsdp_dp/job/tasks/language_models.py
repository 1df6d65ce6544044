"""The models that the job can train, each with its way to encode text and to be saved."""

from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from fsdp_dp.job.errors import JobError
from fsdp_dp.job.schema import BYTE_TRANSFORMER, Config
from fsdp_dp.job.tasks.byte_transformer import BOUNDARY, ByteTransformer
from fsdp_dp.job.tasks.task import save_builtin


class LanguageModel(Protocol):
    module: nn.Module

    def encode(self, records: list[str]) -> list[list[int]]:
        """Return each record's ids, between those that start and end a text."""

    def logits(self, ids: Tensor) -> Tensor:
        """Run the module on ids padded on the right, which a causal model needs no mask for."""

    def save(self, state: dict[str, Tensor], folder: Path) -> None: ...


def load_language_model(config: Config) -> LanguageModel:
    return _Bytes(config) if config.model.name == BYTE_TRANSFORMER else _HuggingFace(config)


class _Bytes:
    def __init__(self, config: Config) -> None:
        self._shape = config.model.model_dump(exclude={"name"})
        self._shape["max_length"] = config.data.max_length
        self.module: nn.Module = ByteTransformer(**self._shape)

    def encode(self, records: list[str]) -> list[list[int]]:
        return [[BOUNDARY, *record.encode(), BOUNDARY] for record in records]

    def logits(self, ids: Tensor) -> Tensor:
        return self.module(ids)

    def save(self, state: dict[str, Tensor], folder: Path) -> None:
        save_builtin(state, {"name": BYTE_TRANSFORMER, **self._shape}, folder)


class _HuggingFace:
    def __init__(self, config: Config) -> None:
        name = config.model.name
        try:
            import transformers
        except ImportError:
            raise JobError(
                f"model.name = {name} needs transformers; in the project's folder, run "
                "pip install '.[hf]'"
            ) from None
        transformers.utils.logging.disable_progress_bar()
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            self._model = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32
            )
        except (OSError, ValueError) as error:
            raise JobError(
                f"cannot load model.name = {name} as a causal language model: "
                f"{str(error).splitlines()[0]}"
            ) from None
        self.module: nn.Module = self._model
        limit = getattr(self._model.config, "max_position_embeddings", None)
        if limit is not None and config.data.max_length > limit:
            raise JobError(f"data.max_length is {config.data.max_length}, but {name} takes {limit}")
        self._end = self._tokenizer.eos_token_id
        if self._end is None:
            raise JobError(f"the tokenizer of {name} has no end-of-text token; use a causal model")
        start = self._tokenizer.bos_token_id
        self._start = self._end if start is None else start

    def encode(self, records: list[str]) -> list[list[int]]:
        if not records:
            return []
        encoded = self._tokenizer(records, add_special_tokens=False, verbose=False)["input_ids"]
        return [[self._start, *ids, self._end] for ids in encoded]

    def logits(self, ids: Tensor) -> Tensor:
        return self.module(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits

    def save(self, state: dict[str, Tensor], folder: Path) -> None:
        self._model.save_pretrained(folder, state_dict=state)
        self._tokenizer.save_pretrained(folder)
