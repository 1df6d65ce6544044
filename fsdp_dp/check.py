"""Checks of users' arguments. None of them lets NaN through."""

import math
import numbers
import re
from typing import Any

_UNITS = {"": 1, "b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def positive(name: str, value: Any) -> float:
    """Return `value` as a float, or raise unless it is positive and finite."""
    if not 0 < _real(name, value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def non_negative(name: str, value: Any) -> float:
    """Return `value` as a float, or raise unless it is zero or more, and finite."""
    if not 0 <= _real(name, value) < math.inf:
        raise ValueError(f"{name} must be zero or more, and finite, got {value}")
    return float(value)


def probability(name: str, value: Any) -> float:
    """Return `value` as a float, or raise unless it lies strictly between 0 and 1."""
    if not 0 < _real(name, value) < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, got {value}")
    return float(value)


def rate(name: str, value: Any) -> float:
    """Return `value` as a float, or raise unless it is above 0 and at most 1."""
    if not 0 < _real(name, value) <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, got {value}")
    return float(value)


def count(name: str, value: Any) -> int:
    """Return `value` as an int, or raise unless it is a whole number from 1 up."""
    if not 1 <= _real(name, value) < math.inf or value != int(value):
        raise ValueError(f"{name} must be a whole number from 1 up, got {value}")
    return int(value)


def in_bytes(name: str, value: Any) -> float:
    """Return a number of bytes, which may be infinite, or a text such as "20GiB" as one."""
    if not isinstance(value, str):
        return math.inf if _real(name, value) == math.inf else non_negative(name, value)
    found = re.fullmatch(r"(\.?inf|\d+\.?\d*(?:e\+?\d+)?) *([a-z]*)", value.strip().lower())
    if not found or found[2] not in _UNITS:
        raise ValueError(f"{name} must be bytes, or a size such as 20GiB or 500MB, got {value!r}")
    return float(found[1].lstrip(".")) * _UNITS[found[2]]


def flag(name: str, value: Any) -> bool:
    """Return `value`, or raise unless it is True or False."""
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return value


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    """Return `value`, or raise unless it is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def _real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError(f"{name} must be a number, got {value!r}")
    return float(value)
