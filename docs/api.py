"""Writes api.md from the docstrings: python -m docs.api"""

import importlib
import inspect
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")

_INTEGRATIONS = ("transformers", "trl", "accelerate", "lightning")
_MODULES = ("fsdp_dp", *(f"fsdp_dp.integrations.{name}" for name in _INTEGRATIONS))
_TOP = "# API reference\n\nGenerated from the docstrings by `python -m docs.api`."


def reference() -> str:
    parts, seen = [_TOP], set()
    for module in map(importlib.import_module, _MODULES):
        names = getattr(module, "_HOMES", module.__all__)
        things = {name: getattr(module, name) for name in sorted(names)}
        own = {n: thing for n, thing in things.items() if thing.__module__.startswith("fsdp_dp")}
        parts.append(f"## {module.__name__}")
        if others := [f"`{name}`" for name in things if name not in own]:
            parts.append(f"From Opacus: {', '.join(others)}.")
        for name, thing in own.items():
            parts += [] if thing in seen else _entries(name, thing)
            seen.add(thing)
    return "\n\n".join(parts) + "\n"


def _entries(name: str, thing: Any) -> Iterator[str]:
    yield from _entry("###", name, thing)
    if is_dataclass(thing):
        yield "\n".join(f"- `{own.name}`: {own.metadata['help']}" for own in fields(thing))
    for attribute, member in vars(thing).items() if inspect.isclass(thing) else ():
        member = getattr(member, "__func__", member)
        is_method = inspect.isfunction(member) or isinstance(member, property)
        if is_method and member.__doc__ and not attribute.startswith("_"):
            yield from _entry("####", f"{name}.{attribute}", member)


def _entry(level: str, name: str, thing: Any) -> Iterator[str]:
    yield f"{level} {name}"
    if inspect.isfunction(call := vars(thing).get("__init__") if inspect.isclass(thing) else thing):
        given = inspect.signature(call).parameters.values()
        shown = [p for p in given if p.name not in ("self", "cls", "unknown", "_")]
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in shown])
        yield f"`{name}{bare}`"
    text, _, arguments = inspect.cleandoc(thing.__doc__ or "").partition("\n\nArgs:\n")
    yield text
    if arguments:
        yield re.sub(r"(?m)^    (\w+):", r"- `\1`:", arguments).replace("\n        ", "\n  ")


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
