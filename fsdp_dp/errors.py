"""The library's own exceptions, and a sentence that several raise."""


def how_to_install(extra: str) -> str:
    return f"in the project's folder, run pip install '.[{extra}]'"


class UnsupportedModelError(ValueError):
    """The model or its loss does something for which no exact private gradient can be given."""


class BudgetExhaustedError(RuntimeError):
    """The step would have passed the engine's `max_epsilon`, so it was not taken."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or loaded. The last good one and the model are unchanged."""
