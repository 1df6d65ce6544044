"""The records to train on and those held out. None is packed with another, or split."""

import array
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from fsdp_dp.job.data import layouts, sources
from fsdp_dp.job.data.fields import Fields, Record
from fsdp_dp.job.data.reading import ID, MissingColumn, Reading, Row
from fsdp_dp.job.data.repeats import Repeats
from fsdp_dp.job.data.store import Store
from fsdp_dp.job.data.values import is_empty
from fsdp_dp.job.errors import JobError, printable
from fsdp_dp.job.schema import Config


class Records:
    """Reads all data, or raises at the first fault.

    `config` is the given one, with the columns of a usual layout if the data have that instead.
    """

    def __init__(self, config: Config) -> None:
        self.config, self._layout = config, layouts.Keys()
        self._of_chats: bool | None = None  # whether the pairs are
        try:
            self._read_all(config)
        except MissingColumn as error:
            is_first_row = not (len(self.train) or len(self.held_out))
            if not (found := is_first_row and layouts.recognise(config, error.names)):
                raise
            self.config, self._layout = found
            self._read_all(self.config)
        if config.task == "dpo":  # so that `generate` prompts the model as it is trained
            column = {"messages_column": "messages" if self._of_chats else None}
            self.config = config.model_copy(update={"data": config.data.model_copy(update=column)})

    def _read_all(self, config: Config) -> None:
        self.train, self.held_out, self._repeats = Store(), Store(), Repeats()
        self.owners = array.array("q")  # of the training records, if people are the unit
        self.readings: list[tuple[str, Reading]] = []
        data, whole = config.data, hashlib.sha256()
        people: dict[str, int] = {}
        share = data.eval_fraction if data.eval_path is None else 0
        for record, row in self._read(config, data.path, held_out=False):
            own = _digest(record)
            # A unit's side depends on that unit alone, so it moves no other.
            digest_of_unit = _hash(record["user"]) if "user" in record else own
            if int.from_bytes(digest_of_unit[:6]) / 2**48 < share:
                self.held_out.append(record)
                continue
            if "user" in record:
                self.owners.append(people.setdefault(record["user"], len(people)))
            self.train.append(record)
            whole.update(own)
            ids = {k: v for k, v in row.values.items() if k.startswith(ID) and not is_empty(v)}
            ids = {key.removeprefix(ID): value for key, value in ids.items()}
            self._repeats.note(_hash(own, record.get("system"), record.get("tools")), ids)
        if data.eval_path:
            for record, _ in self._read(config, data.eval_path, held_out=True):
                self.held_out.append(record)
        self.digest = whole.hexdigest()  # of the training records in order, and as private
        self.units = len(people) or len(self.train)

    def require_a_batch(self) -> None:
        config = self.config
        if self.units < config.train.batch_size:
            raise JobError(
                f"{config.data.path} gives {self.units} training "
                f"{'people' if self.owners else 'records'}, fewer than train.batch_size, "
                f"{config.train.batch_size}; lower that, or add records"
            )

    def summary(self) -> list[str]:
        """Return lines that say what was read, and what was not."""
        return [printable(line).replace("\n", "\\n") for line in self._summary(self.config)]

    def _summary(self, config: Config) -> Iterator[str]:
        for source, reading in self.readings:
            notes = [f"{note}: {count}" for note, count in reading.notes.items() if count]
            if reading.unused:
                notes.append(f"not used: {', '.join(reading.unused)}")
            yield "; ".join([f"{source}: {reading.form}", *notes])
        if self._layout:
            keys = (f"data.{key}={value}" for key, value in self._layout.items())
            yield f"the columns are a usual layout, and are read with {' '.join(keys)}"
        people = f" of {self.units} people" if self.owners else ""
        yield f"{len(self.train)} training records{people}, {len(self.held_out)} held out"
        if cap := config.data.max_records_per_user:
            over = int((np.bincount(self.owners) > cap).sum())
            yield f"{over} people have more than {cap} records; a step takes {cap} at random"
        yield from self._repeats.warnings(per_record=not self.owners)

    def _read(self, config: Config, source: str, held_out: bool) -> Iterator[tuple[Record, Row]]:
        columns = {k: name for k, name in config.columns.items() if k != "user" or not held_out}
        reading = Reading(config.data, columns, held_out)
        self.readings.append((source, reading))
        fields, found = Fields(reading), False
        for row in sources.read(source, reading):
            if record := fields.record(row):
                found = True
                if "chosen" in record:
                    self._require_one_form(record, row.location)
                yield record, row
        if not found:
            raise JobError(f"{source} holds no record")
        for key in columns.keys() - reading.seen:
            if key.startswith("{"):
                raise reading.missing(key, (), source)

    def _require_one_form(self, pair: Record, location: str) -> None:
        """The form shows in synthetic data, so no single record may decide it."""
        is_chat = "messages" in pair["chosen"]
        if self._of_chats not in (None, is_chat):
            raise JobError(
                f"{location}: some pairs are chats, and some plain texts; write all in one form, "
                "and give all or none a system column"
            )
        self._of_chats = is_chat


def require_room_for_bands(config: Config, units: int) -> None:
    if config.privacy.bands > (most := units // config.train.batch_size):
        raise JobError(
            f"each of the groups would hold less than a batch; set privacy.bands to {most} at "
            "most, or lower train.batch_size"
        )


def _digest(record: Record) -> bytes:
    """Hash what a record says. Runs of format 1 resume by this, so it adds no field to theirs."""
    values = {key: value for key, value in record.items() if key not in ("system", "tools")}
    if "messages" in values:
        kept = ("role", "content", "tool_calls")
        values["messages"] = [{k: m[k] for k in kept if k in m} for m in values["messages"]]
    return _hash(*values.values())


def _hash(*values: Any) -> bytes:
    return hashlib.sha256(b"\0".join(map(_bytes, values))).digest()


def _bytes(value: Any) -> bytes:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, bytes):
        return value
    return (json.dumps(value) if isinstance(value, list | dict) else str(value)).encode()
