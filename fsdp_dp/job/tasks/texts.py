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
from fsdp_dp.job.tasks.chats import DROPPED, Chats
from fsdp_dp.job.tasks.task import IGNORED, UNANSWERED, Batch
from fsdp_dp.job.tasks.tokens import load_tokenizer


class _TextTask(abc.ABC):
    def __init__(self, config: Config, settings: Any) -> None:
        self._length, self._settings = config.data.max_length, settings
        self._width, self._half = 1, config.precision.checked().dtype != "float32"
        self._foreign = settings is None and config.model.name != BYTE_TRANSFORMER
        limit = getattr(settings, "max_position_embeddings", None)
        if limit is not None and self._length > limit:
            raise JobError(f"data.max_length is {self._length}, but the model takes {limit}")
        self.tokens, self._cut = load_tokenizer(config), f"cut to {self._length} tokens"

    def examine(self, run: padding.Run) -> str | None:
        words = "one short text"[: max(2, self._length // 2)]
        record: Record = {"text": words}
        if not isinstance(self, CausalModelling):
            record |= {"label": 0, "tokens": words.split(), "tags": [0] * len(words.split())}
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
        self.tokens.save(folder)

    def _encoder_inputs(self, texts: list[str]) -> dict[str, Tensor]:
        rows = [self.tokens.framed(text, self._length) or [self.tokens.padding] for text in texts]
        mask = self._padded([[1] * len(row) for row in rows], 0)
        return {"input_ids": self._padded(rows, self.tokens.padding), "attention_mask": mask}

    def _too_long(self, text: str) -> bool:
        return len(self.tokens.framed(text)) > self._length


class CausalModelling(_TextTask):
    """Predicts a text, also after its label, the completion after a prompt, or a chat's answers."""

    def __init__(self, config: Config, settings: Any) -> None:
        super().__init__(config, settings)
        if self.tokens.end is None:
            raise JobError("the tokenizer has no end-of-text token; use a causal model")
        self._labels = config.data.label_names
        self._chats = Chats(self.tokens, 2 * self._length + 2)

    def prompt_ids(self, record: Record) -> list[int]:
        """Return what the model reads before it answers. A text is the answer's beginning."""
        if "messages" in record:
            return self.tokens.plain(self.tokens.chat(record["messages"], prompting=True))
        return self._encode(record | {"completion": ""})[0][:-1]

    def collate(self, records: list[Record]) -> Batch:
        rows = [self._encode(record) for record in records]
        inputs = self._padded([ids[:-1][: self._length] for ids, _ in rows], 0)
        targets = self._padded([wanted[1:][: self._length] for _, wanted in rows], IGNORED)
        return {"input_ids": inputs}, targets

    def remarks(self, records: list[Record]) -> Counter[str]:
        found: Counter[str] = Counter()
        for _, wanted in map(self._encode, records):
            found[self._cut] += len(wanted) > self._length + 1
            found[UNANSWERED] += set(wanted[: self._length + 1]) == {IGNORED}
        found[DROPPED] = sum(self._chats.drops_text(own) for own in records if "messages" in own)
        return found

    def _encode(self, record: Record) -> tuple[list[int], list[int]]:
        """Return the ids, and the same with those that are not to be predicted ignored."""
        tokens: Any = self.tokens
        if "blank" in record:  # the place of a canary that is left out
            parts = [([tokens.start, tokens.end], False)]
        elif "messages" in record:
            parts = tokens.joined(self._chats.turns(record))
        else:
            label = f"{self._labels[record['label']]}:\n" if "label" in record else ""
            prompt = tokens.plain(record.get("prompt", label))
            answer = tokens.plain(record["completion" if "prompt" in record else "text"])
            parts = [([tokens.start, *prompt], False), ([*answer, tokens.end], True)]
        ids = [token for part, _ in parts for token in part]
        return ids, [token if learnt else IGNORED for part, learnt in parts for token in part]


class SequenceToSequence(_TextTask):
    @property
    def first_token(self) -> int | None:
        """The decoder's."""
        start = getattr(self._settings, "decoder_start_token_id", None)
        return self.tokens.start if start is None else start

    def prompt_ids(self, record: Record) -> list[int]:
        return self.tokens.framed(record["prompt"], self._length)

    def collate(self, records: list[Record]) -> Batch:
        rows = [self.tokens.framed(r["completion"], self._length, target=True) for r in records]
        shifted = self._padded([[self.first_token, *row[:-1]] for row in rows], self.tokens.padding)
        inputs = self._encoder_inputs([record["prompt"] for record in records])
        return inputs | {"decoder_input_ids": shifted}, self._padded(rows, IGNORED)

    def remarks(self, records: list[Record]) -> Counter[str]:
        cut = sum(self._too_long(r["prompt"]) or self._too_long(r["completion"]) for r in records)
        return Counter({self._cut: cut})


class TextClassification(_TextTask):
    def __init__(self, config: Config, settings: Any) -> None:
        super().__init__(config, settings)
        if settings is not None:  # a causal model finds a text's last token by it
            settings.pad_token_id = self.tokens.padding

    def collate(self, records: list[Record]) -> Batch:
        labels = torch.tensor([record["label"] for record in records])
        return self._encoder_inputs([record["text"] for record in records]), labels

    def remarks(self, records: list[Record]) -> Counter[str]:
        return Counter({self._cut: sum(self._too_long(record["text"]) for record in records)})


class TokenClassification(_TextTask):
    """A word's tag is the target of its first token."""

    def collate(self, records: list[Record]) -> Batch:
        rows, targets = [], []
        for record in records:
            ids, places = self.tokens.starts(record["tokens"], self._length)
            tags = dict(zip(places, record["tags"], strict=False))
            rows.append(ids or [self.tokens.padding])
            targets.append([tags.get(place, IGNORED) for place in range(len(rows[-1]))])
        mask = self._padded([[1] * len(row) for row in rows], 0)
        inputs = {"input_ids": self._padded(rows, self.tokens.padding), "attention_mask": mask}
        return inputs, self._padded(targets, IGNORED)

    def remarks(self, records: list[Record]) -> Counter[str]:
        found: Counter[str] = Counter()
        for record in records:
            ids, places = self.tokens.starts(record["tokens"], None)
            found[self._cut] += len(ids) > self._length
            lost = -1 in places or len(places) < len(record["tokens"])
            found["with a word that the tokenizer drops"] += lost
        return found
