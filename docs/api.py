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
        parts.append(f"## {module.__name__}")
        if others := [f"`{name}`" for name in dir(module) if _is_of_opacus(getattr(module, name))]:
            parts.append(f"From Opacus: {', '.join(others)}.")
        for name in sorted(module.__all__):
            if (thing := getattr(module, name)) not in seen:
                parts += _entries(name, thing, seen)
                seen.add(thing)
    return "\n\n".join(parts) + "\n"


def _is_of_opacus(thing: Any) -> bool:
    return inspect.isclass(thing) and thing.__module__.startswith("opacus.")


def _members(kind: type, seen: set[Any]) -> dict[str, Any]:
    """Return a class's attributes, with those of our bases that no earlier entry covers."""
    covered = {base for thing in seen if inspect.isclass(thing) for base in thing.__mro__}
    bases = [b for b in kind.__mro__ if b.__module__.startswith("fsdp_dp") and b not in covered]
    return {name: member for base in reversed(bases) for name, member in vars(base).items()}


def _entries(name: str, thing: Any, seen: set[Any]) -> Iterator[str]:
    yield from _entry("###", name, thing)
    if is_dataclass(thing):
        yield "\n".join(f"- `{own.name}`: {own.metadata['help']}" for own in fields(thing))
    if not inspect.isclass(thing):
        return
    for attribute, member in _members(thing, seen).items():
        member = getattr(member, "__func__", member)
        is_method = inspect.isfunction(member) or isinstance(member, property)
        if is_method and member.__doc__ and not attribute.startswith("_"):
            yield from _entry("####", f"{name}.{attribute}", member)


def _entry(level: str, name: str, thing: Any) -> Iterator[str]:
    yield f"{level} {name}"
    call = vars(thing).get("__init__") if inspect.isclass(thing) else thing
    if inspect.isfunction(call):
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
