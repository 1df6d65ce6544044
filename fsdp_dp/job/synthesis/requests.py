"""What each synthetic record is conditioned on, and the row that it is written as."""

import heapq
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fsdp_dp.job import templates
from fsdp_dp.job.data import sources
from fsdp_dp.job.data.fields import Record
from fsdp_dp.job.data.reading import MissingColumn, Reading, plain
from fsdp_dp.job.data.values import as_text, is_empty
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.schema import Config, DataConfig


class Request(NamedTuple):
    record: Record  # with no answer yet
    given: dict[str, str]  # the row's public columns


class Requests:
    """Takes the labels and the prompts in turn."""

    def __init__(self, config: Config, labels: str | None, prompts: Path | None) -> None:
        self._config, data = config, config.data
        self._is_chat = data.messages_column is not None and "completion" not in config.columns
        self._is_text = "text" in config.columns
        if config.classifies:
            raise JobError(f"the run's task is {config.task}; generate needs a language model")
        if labels is not None and not data.label_names:
            raise JobError("--labels needs a run that was trained with data.labels")
        if prompts is None and not self._is_text:
            raise JobError("the run has learnt to answer prompts; give public ones with --prompts")
        self._shares = _shares(labels, data.label_names)
        self._prompts = [{}] if prompts is None else self._read(prompts)
        self.natural_count = (
            None if prompts is None else len(self._prompts) * max(len(self._shares), 1)
        )

    def __iter__(self) -> Iterator[Request]:
        data = self._config.data
        turns = {name: itertools.cycle(self._prompts) for name in self._shares or [""]}
        for label in _in_proportion(self._shares) if self._shares else itertools.repeat(""):
            given = next(turns[label])
            prompt = next(iter(given.values()), "")
            if data.prompt_template:
                blank = dict.fromkeys(templates.columns_in(data.prompt_template), "")
                prompt = templates.filled(data.prompt_template, blank | given)
            record: Record = {"text" if self._is_text else "prompt": prompt}
            if self._is_chat:
                system = given.get("system", "")
                turns_before = [{"role": "system", "content": system}] if system.strip() else []
                record = {"messages": [*turns_before, {"role": "user", "content": prompt}]}
            if label:
                record["label"], given = data.label_names.index(label), {data.label_column: label}
            yield Request(record, given)

    def row(self, request: Request, answer: str) -> dict[str, Any]:
        """Return a record in the columns of the training data."""
        data, record = self._config.data, request.record
        if self._is_chat:
            reply = {"role": "assistant", "content": answer.strip()}
            return {str(data.messages_column): [*record["messages"], reply]}
        if self._is_text:
            label = request.given if "label" in record else {}
            return {data.text_column: (record["text"] + answer).strip()} | label
        return request.given | {data.completion_column or "completion": answer}

    def _read(self, path: Path) -> list[dict[str, str]]:
        data = self._config.data
        for private in filter(None, (data.path, data.eval_path)):
            if _lies_in(path, Path(private).expanduser()):
                raise JobError(
                    f"{path} is the run's own data, and prompts are copied into the output with "
                    "no noise; give public ones"
                )
        first, *others = templates.columns_in(data.prompt_template or "") or [
            data.prompt_column or "prompt"
        ]
        if self._is_chat:
            others.append("system")
        try:
            return _columns_of(path, first, [] if sources.is_text(path) else others)
        except MissingColumn as error:
            present = set(map(plain, error.names))
            return _columns_of(path, first, [name for name in others if plain(name) in present])


def _columns_of(path: Path, first: str, others: list[str]) -> list[dict[str, str]]:
    columns = {"text": first} | {f"{{{name}}}": name for name in others}
    found = []
    try:
        for row in sources.read(str(path), Reading(DataConfig(path=str(path)), columns)):
            values = {name: row.values.get(key) for key, name in columns.items()}
            if is_empty(values[first]):
                raise JobError(f"{row.location}: {first} is empty; fill it in, or remove the row")
            texts = {
                n: as_text("" if v is None else v, f"{row.location}: {n}")
                for n, v in values.items()
            }
            found.append({name: text.removesuffix("\n") for name, text in texts.items()})
    except MissingColumn as error:
        message = f"{path} has no column {first}; add it, or give a text file with a prompt a line"
        raise MissingColumn(message, error.names) from None
    if not found:
        raise JobError(f"{path} holds no prompt")
    return found


def _lies_in(path: Path, private: Path) -> bool:
    if not (path.exists() and private.exists()):
        return False
    return any(os.path.samefile(own, private) for own in (path, *path.resolve().parents))


def _shares(given: str | None, declared: list[str]) -> dict[str, float]:
    """Read `a,b` or `a=3,b=1`. By default all labels get the same share."""
    if given is None:
        return dict.fromkeys(declared, 1.0)
    known, shares = {label.casefold(): label for label in declared}, {}
    for entry in map(str.strip, given.split(",")):
        name, _, number = (entry, "", "1") if entry.casefold() in known else entry.rpartition("=")
        try:
            label, share = known[name.strip().casefold()], float(number)
        except (KeyError, ValueError):
            label, share = "", 0
        if not 0 < share < math.inf:
            raise JobError(
                f"--labels takes some of {', '.join(declared)}, each alone or with a positive "
                f"share, as in {declared[0]}=3; got {entry!r}"
            )
        shares[label] = share
    return shares


def _in_proportion(shares: dict[str, float]) -> Iterator[str]:
    """Yield the names without end, such that any beginning has about their shares."""
    turns = (
        zip(itertools.count(0.5 / share, 1 / share), itertools.repeat(name))
        for name, share in shares.items()
    )
    return (name for _, name in heapq.merge(*turns))
