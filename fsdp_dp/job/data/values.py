"""Checks of single values, which several fields share."""

import json
import numbers
import re
from typing import Any

from fsdp_dp.job.data.reading import kind
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.text import MOST_CHARACTERS, too_long

_SURROGATE = re.compile("[\ud800-\udfff]")


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def as_text(value: Any, location: str) -> str:
    if not isinstance(value, str):
        raise JobError(f"{location} must be text, got {kind(value)}; save it as a string")
    if len(value) > MOST_CHARACTERS:
        raise too_long(location)
    if not value.isascii() and _SURROGATE.search(value):
        raise JobError(f"{location} holds half of a surrogate pair; repair or remove it")
    return value.replace("\r\n", "\n")


def as_name(value: Any, location: str) -> str:
    """Return a label or a person's id as text, so that 7 and "7" are one."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, numbers.Integral):
        return str(value).lower()
    if not isinstance(value, str):
        raise JobError(f"{location} must be text or a whole number, got a {type(value).__name__}")
    return as_text(value, location).strip()


def decoded(value: Any, location: str) -> Any:
    """Return a list or an object, which a table's cell holds as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise JobError(f"{location} is not valid JSON") from None
