"""`fsdp-dp data`: shows what a job would train on."""

import json
from typing import Any

import numpy as np

from fsdp_dp.job.data.records import Records
from fsdp_dp.job.errors import printable
from fsdp_dp.job.schema import Config
from fsdp_dp.job.terminal import say

_WIDTH = 100  # characters of a value


def show(config: Config, count: int) -> None:
    records, labels = Records(config), config.data.label_names
    say(*records.summary())
    columns = (f"{name} as {key}" for key, name in records.config.columns.items())
    say(f"columns: {', '.join(columns)}")
    say(f"fingerprint of the training records: {records.digest[:16]}")
    for index in range(min(count, len(records.train))):
        record = records.train[index]
        if "label" in record:
            record["label"] = labels[record["label"]]
        if "tags" in record:
            record["tags"] = [labels[tag] for tag in record["tags"]]
        values = " ".join(f"{key}={_brief(value)}" for key, value in record.items())
        say(f"record {index + 1}: {values}")
    say("This comes from the data with no noise: it is not private.")


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray | bytes):
        return f"<{len(value)} bytes>" if isinstance(value, bytes) else f"<array {value.shape}>"
    text = printable(json.dumps(value, ensure_ascii=False))
    return text if len(text) <= _WIDTH else f"{text[:_WIDTH]}…"
