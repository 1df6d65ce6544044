"""Finds the line of the user's code that an operation was called from."""

import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable
from types import CodeType, FrameType

import torch

Line = tuple[CodeType, int]

_OURS = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)
_INSTALLED = (
    os.path.dirname(os.path.dirname(torch.__file__)),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
)
_MOST_FRAMES = 16  # of other libraries that are looked past


def users_line() -> Line | None:
    """Return the nearest caller that is not installed, or else that is not torch or the engine."""
    frame: FrameType | None = sys._getframe(1)
    nearest, left = None, _MOST_FRAMES
    while frame is not None and left:
        file = frame.f_code.co_filename
        if not file.startswith(_OURS):
            if not file.startswith(_INSTALLED):
                return frame.f_code, frame.f_lineno
            nearest, left = nearest or (frame.f_code, frame.f_lineno), left - 1
        frame = frame.f_back
    return nearest


def quoted(lines: Iterable[Line | None], most: int = 3) -> str:
    """Return the first distinct lines as a traceback shows them, each after a line break."""
    text = ""
    for code, number in list(dict.fromkeys(filter(None, lines)))[:most]:
        text += f'\n  File "{code.co_filename}", line {number}, in {code.co_name}'
        if source := linecache.getline(code.co_filename, number).strip():
            text += f"\n    {source}"
    return text
