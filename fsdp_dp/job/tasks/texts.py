"""The tasks on text. A record is one row, cut to `data.max_length` and padded on the right."""

import abc
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdp_dp.clipping.checks import padding
from fsdp_dp.job.data.fields import Record
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.schema import BYTE_TRANSFORMER, Config
from fsdp_dp.job.tasks.task import IGNORED, Batch
from fsdp_dp.job.tasks.tokens import load_tokenizer


class _TextTask(abc.ABC):
    def __init__(self, config: Config, settings: Any) -> None:
        self._length, self._settings = config.data.max_length, settings
        self._width, self._half = 1, config.precision.checked().dtype != "float32"
        self._foreign = settings is None and config.model.name != BYTE_TRANSFORMER
        limit = getattr(settings, "max_position_embeddings", None)
        if limit is not None and self._length > limit:
            raise JobError(f"data.max_length is {self._length}, but the model takes {limit}")
        self._tokens, self._cut = load_tokenizer(config), f"cut to {self._length} tokens"

    def examine(self, run: padding.Run) -> str | None:
        words = "one short text"[: max(2, self._length // 2)]
        record = {"text": words, "label": 0}
        if isinstance(self, SequenceToSequence):
            record |= {"prompt": words, "completion": words}
        bare = self.collate([record])[0]
        self._width = self._length
        try:
            found = padding.examine(run, bare, self.collate([record])[0], self._half)
        except (IndexError, RuntimeError) as error:
            if "index" not in str(error):
                raise
            raise JobError(
                f"the model cannot take {self._length} of this tokenizer's tokens; lower "
                "data.max_length, or set model.tokenizer"
            ) from None
        if found.reads_later_tokens and isinstance(self, CausalModelling):
            raise JobError(
                "the model reads later tokens, so it would see what it is to predict; use a causal "
                "model, or set another task"
            )
        if found.may_see_padding or self._foreign:
            return f"every record is padded to {self._length} tokens, as the model may see padding"
        self._width = 1
        return None

    @abc.abstractmethod
    def collate(self, records: list[Record]) -> Batch: ...

    def _padded(self, rows: list[list[Any]], filler: int) -> Tensor:
        width = max(self._width, *map(len, rows))
        return torch.tensor([row + [filler] * (width - len(row)) for row in rows])

    def save(self, folder: Path) -> None:
        self._tokens.save(folder)

    def _encoder_inputs(self, texts: list[str]) -> dict[str, Tensor]:
        rows = [self._tokens.framed(text, self._length) or [self._tokens.padding] for text in texts]
        mask = self._padded([[1] * len(row) for row in rows], 0)
        return {"input_ids": self._padded(rows, self._tokens.padding), "attention_mask": mask}

    def _too_long(self, text: str) -> bool:
        return len(self._tokens.framed(text)) > self._length


class CausalModelling(_TextTask):
    """Predicts all of a text, the completion after a prompt, or a chat's answers."""

    def __init__(self, config: Config, settings: Any) -> None:
        super().__init__(config, settings)
        if self._tokens.end is None:
            raise JobError("the tokenizer has no end-of-text token; use a causal model")

    def collate(self, records: list[Record]) -> Batch:
        rows = [self._encode(record) for record in records]
        inputs = self._padded([ids[:-1][: self._length] for ids, _ in rows], 0)
        targets = self._padded([wanted[1:][: self._length] for _, wanted in rows], IGNORED)
        return {"input_ids": inputs}, targets

    def remarks(self, records: list[Record]) -> Counter[str]:
        found: Counter[str] = Counter()
        for _, wanted in map(self._encode, records):
            found[self._cut] += len(wanted) > self._length + 1
            found["cut before their answer"] += set(wanted[: self._length + 1]) == {IGNORED}
        return found

    def _encode(self, record: Record) -> tuple[list[int], list[int]]:
        """Return the ids, and the same with those that are not to be predicted ignored."""
        tokens: Any = self._tokens
        if "messages" in record:
            parts = tokens.joined(self._turns(record["messages"]))
        else:
            prompt = tokens.plain(record["prompt"]) if "prompt" in record else []
            answer = tokens.plain(record["completion" if "prompt" in record else "text"])
            parts = [([tokens.start, *prompt], False), ([*answer, tokens.end], True)]
        ids = [token for part, _ in parts for token in part]
        return ids, [token if learnt else IGNORED for part, learnt in parts for token in part]

    def _turns(self, messages: list[dict[str, str]]) -> list[tuple[str, bool]]:
        """Cut the rendered chat where the model would begin and end each answer."""
        turns, done = [], ""
        for index, message in enumerate(messages):
            for learnt in (False, True) if index and message["role"] == "assistant" else ():
                text = self._tokens.chat(messages[: index + learnt], prompting=not learnt)
                if not text.startswith(done):
                    raise JobError(
                        "the chat template rewrites earlier turns, so the answers cannot be told "
                        "apart; give prompts and completions instead"
                    )
                turns.append((text[len(done) :], learnt))
                done = text
            if len(turns) > 2 * self._length + 2:  # the rest is cut off in any case
                break
        return turns


class SequenceToSequence(_TextTask):
    def collate(self, records: list[Record]) -> Batch:
        rows = [self._tokens.framed(r["completion"], self._length, target=True) for r in records]
        start = getattr(self._settings, "decoder_start_token_id", None)
        start = self._tokens.start if start is None else start
        shifted = self._padded([[start, *row[:-1]] for row in rows], self._tokens.padding)
        inputs = self._encoder_inputs([record["prompt"] for record in records])
        return inputs | {"decoder_input_ids": shifted}, self._padded(rows, IGNORED)

    def remarks(self, records: list[Record]) -> Counter[str]:
        cut = sum(self._too_long(r["prompt"]) or self._too_long(r["completion"]) for r in records)
        return Counter({self._cut: cut})


class TextClassification(_TextTask):
    def __init__(self, config: Config, settings: Any) -> None:
        super().__init__(config, settings)
        if settings is not None:  # a causal model finds a text's last token by it
            settings.pad_token_id = self._tokens.padding

    def collate(self, records: list[Record]) -> Batch:
        labels = torch.tensor([record["label"] for record in records])
        return self._encoder_inputs([record["text"] for record in records]), labels

    def remarks(self, records: list[Record]) -> Counter[str]:
        return Counter({self._cut: sum(self._too_long(record["text"]) for record in records)})
