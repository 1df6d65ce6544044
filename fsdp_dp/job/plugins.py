"""Code from outside the package: the user's `module:function`, and optional libraries."""

import importlib
import os
import re
import sys
from types import ModuleType
from typing import Any

from fsdp_dp.errors import failed_import
from fsdp_dp.job.errors import JobError


def names_function(name: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", name)) and not os.path.exists(name)


def call(name: str, key: str) -> Any:
    """Return what the function returns. Its module may lie in the working directory."""
    module, _, function = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = getattr(importlib.import_module(module), function, None)
    except ModuleNotFoundError as error:
        raise JobError(
            f"{key} = {name}: there is no module {error.name}; install it, or start the job in "
            "its folder"
        ) from None
    if not callable(found):
        raise JobError(f"{key} = {name}: {module} has no function {function}")
    return found()


def optional(library: str, purpose: str, extra: str = "hf") -> ModuleType:
    """Import a library that this `extra` installs."""
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise JobError(failed_import(error, purpose, extra)) from None
