"""The library's own exceptions, and sentences that several raise."""


def how_to_install(extra: str) -> str:
    return f"in the project's folder, run pip install '.[{extra}]'"


def failed_import(error: BaseException, what: str, extra: str) -> str:
    """Return why `what` cannot be used. A lazy import hides the cause behind errors of its own."""
    while error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"{what} needs {error.name}; {how_to_install(extra)}"
    return f"{what} needs a library whose import raised {error!r}; {how_to_install(extra)}"


class UnsupportedModelError(ValueError):
    """The model or its loss does something for which no exact private gradient can be given."""


class BudgetExhaustedError(RuntimeError):
    """The step would have passed the engine's `max_epsilon`, so it was not taken."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or loaded. The last good one and the model are unchanged."""
