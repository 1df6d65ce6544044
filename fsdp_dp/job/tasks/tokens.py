"""A Hugging Face tokenizer, or plain bytes, behind one interface."""

from bisect import bisect_left, bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Any

import jinja2

from fsdp_dp.job.errors import JobError
from fsdp_dp.job.model.build import loading
from fsdp_dp.job.model.builtin import BOUNDARY
from fsdp_dp.job.schema import Config

# For a tokenizer that has no chat template. It is saved with it.
_PLAIN_CHAT = (
    "{% for m in messages %}{{ m['role'] + ':\\n' + m['content'] }}"
    "{{ eos_token if m['role'] == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt else '' }}"
)


class Bytes:
    start: int | None = BOUNDARY
    end: int | None = BOUNDARY
    padding = 0

    def __init__(self) -> None:
        self._chat = jinja2.Template(_PLAIN_CHAT)

    def plain(self, text: str) -> list[int]:
        """Return the ids of the text alone."""
        return list(text.encode())

    def joined(self, parts: list[tuple[str, bool]]) -> list[tuple[list[int], bool]]:
        """Return the ids of the parts' whole text, with the mark of the part that each ends in."""
        return [(self.plain(text), mark) for text, mark in parts]

    def framed(self, text: str, most: int | None = None, target: bool = False) -> list[int]:
        """Return at most so many ids, with the special ones that an encoder expects."""
        return [*self.plain(text)[: most and most - 1], BOUNDARY]

    def starts(self, words: list[str], most: int | None) -> tuple[list[int], list[int]]:
        """Return the words' `framed` ids, and the place of each one's first, while it has one."""
        ids = self.framed(" ".join(words), most)
        places = accumulate((len(word.encode()) + 1 for word in words[:-1]), initial=0)
        return ids, [place for place in places if place < len(ids) - 1]

    def text(self, ids: list[int]) -> str:
        return bytes(token for token in ids if 0 < token < BOUNDARY).decode(errors="replace")

    def chat(self, messages: list[Any], prompting: bool, tools: Any = None) -> str:
        return self._chat.render(messages=messages, add_generation_prompt=prompting, eos_token="")

    def after_an_answer(self) -> list[int]:
        """Return the token with which the chat template ends one, if any. It may not be `end`."""
        turns = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "<1>"}]
        closing = self.chat(turns, prompting=False).rpartition("<1>")[2]
        ids = self.plain(closing.strip() or closing)
        return ids[:1] if len(ids) == 1 or not self.text(ids[:1]) else []  # no mere part of a mark

    def save(self, folder: Path) -> None:
        """Bytes need no file."""


class Tokenizer(Bytes):
    def __init__(self, name: str, key: str) -> None:
        with loading(key, name) as transformers:
            self._own: Any = transformers.AutoTokenizer.from_pretrained(name)
        if self._own.pad_token is None:
            self._own.pad_token = self._own.eos_token
        self.end, self.padding = self._own.eos_token_id, self._own.pad_token_id or 0
        self.start = self.end if self._own.bos_token_id is None else self._own.bos_token_id

    def plain(self, text: str) -> list[int]:
        return self._own(text, add_special_tokens=False, verbose=False)["input_ids"]

    def joined(self, parts: list[tuple[str, bool]]) -> list[tuple[list[int], bool]]:
        if not self._own.is_fast:
            return super().joined(parts)
        texts, marks = zip(*parts, strict=True)
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        found, ends = self._own("".join(texts), **options), list(accumulate(map(len, texts)))
        in_part = (bisect_left(ends, end) for _, end in found["offset_mapping"])
        return [([token], marks[n]) for token, n in zip(found["input_ids"], in_part, strict=True)]

    def framed(self, text: str, most: int | None = None, target: bool = False) -> list[int]:
        given = {"text_target" if target else "text": text}
        found = self._own(**given, truncation=bool(most), max_length=most, verbose=False)
        return found["input_ids"]

    def starts(self, words: list[str], most: int | None) -> tuple[list[int], list[int]]:
        if not self._own.is_fast:
            raise JobError("token_classification needs a fast tokenizer; set model.tokenizer")
        options = {"truncation": bool(most), "max_length": most, "return_offsets_mapping": True}
        found = self._own(" ".join(words), **options, verbose=False)
        ends = list(accumulate(len(word) + 1 for word in words))
        firsts: dict[int, int] = {}
        for place, (start, end) in enumerate(found["offset_mapping"]):
            if end > start:  # a special token has no text
                firsts.setdefault(bisect_right(ends, end), place)
        return found["input_ids"], [firsts.get(n, -1) for n in range(max(firsts, default=-1) + 1)]

    def text(self, ids: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return self._own.decode(ids, **options).replace("\0", "")

    def chat(self, messages: list[Any], prompting: bool, tools: Any = None) -> str:
        self._own.chat_template = self._own.chat_template or _PLAIN_CHAT
        try:
            return self._own.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompting
            )
        except (jinja2.TemplateError, TypeError):  # its message may quote the record
            raise JobError(
                "the chat template refuses its roles, their order or its tools"
            ) from None

    def save(self, folder: Path) -> None:
        self.plain("")  # which clears the last call's truncation, as that would be saved too
        self._own.save_pretrained(folder)


def load_tokenizer(config: Config) -> Bytes:
    model = config.model
    if model.tokenizer is not None:
        return Tokenizer(model.tokenizer, "model.tokenizer")
    return Tokenizer(model.name, "model.name") if model.pretrained else Bytes()
