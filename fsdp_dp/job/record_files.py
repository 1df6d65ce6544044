"""Reads and writes the files that hold a privacy record."""

import json
import math
from pathlib import Path
from typing import Any

from fsdp_dp import check
from fsdp_dp.files import write_whole
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.text import read_small
from fsdp_dp.privacy.accounting import accountants, record


def read_record(path: Path) -> dict[str, Any]:
    """Return the record, or raise unless ε can be computed from it and from each of its runs."""
    try:
        stated = json.loads(read_small(path, 2**28))
        if not isinstance(stated, dict):
            raise ValueError("it must hold one JSON object")
        history = record.history_of(stated)
        check.probability("delta", stated.get("delta"))
        check.choice("accountant", stated.get("accountant"), accountants.ACCOUNTANTS)
        if stated.get("epsilon") != math.inf:
            check.non_negative("epsilon", stated.get("epsilon"))
        runs = stated.get("runs", {"": stated})
        if not isinstance(runs, dict) or not all(isinstance(run, dict) for run in runs.values()):
            raise ValueError("runs must hold a record for each run")
        if record.history_of_all(runs) != history:
            raise ValueError("its steps are not those of its runs")
    except (ValueError, RecursionError, OverflowError) as error:
        raise JobError(f"{path} is not a privacy record: {error}") from None
    return stated


def write_record(path: Path, stated: dict[str, Any]) -> None:
    write_whole(path, json.dumps(stated, indent=2, ensure_ascii=False) + "\n")
