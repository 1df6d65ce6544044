"""How users point at layers: by type, by name or by the module itself."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

Selector = type[nn.Module] | str | nn.Module
Selection = Selector | Iterable[Selector]


def select_modules(
    model: nn.Module, selection: Selection, argument: str, any_depth: bool = False
) -> list[nn.Module]:
    """Return the modules of `model` that `selection` picks, parents before their children.

    A type may match nothing, so that one list can serve several models. A name or a module that
    matches nothing is a mistake, and the error cites `argument`. In a name, * stands for one
    level, or with `any_depth` for anything.
    """
    single = isinstance(selection, type | str | nn.Module) or not isinstance(selection, Iterable)
    if single and not isinstance(selection, nn.ModuleList):
        selection = [selection]  # type: ignore[list-item]
    named, matches = list(model.named_modules()), fnmatchcase if any_depth else _matches
    star = "any part" if any_depth else "one level"
    picked: set[nn.Module] = set()
    for selector in selection:  # type: ignore[union-attr]
        if isinstance(selector, type) and issubclass(selector, nn.Module):
            picked.update(module for _, module in named if isinstance(module, selector))
            continue
        if isinstance(selector, str):
            found = [module for name, module in named if name and matches(name, selector)]
        elif isinstance(selector, nn.Module):
            found = [module for _, module in named if module is selector]
        else:
            raise TypeError(f"{argument} takes module types, names or modules, got {selector!r}")
        if not found:
            raise ValueError(
                f"{argument} holds {selector!r}, which matches no module of the model; "
                f"use the names in model.named_modules(), with * for {star}"
            )
        picked.update(found)
    return [module for _, module in named if module in picked]


def _matches(name: str, pattern: str) -> bool:
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))
