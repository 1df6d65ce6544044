"""The library's own exceptions."""


class UnsupportedModelError(ValueError):
    """The model or its loss does something for which no exact private gradient can be given."""


class BudgetExhaustedError(RuntimeError):
    """The step would have passed the engine's `max_epsilon`, so it was not taken."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or loaded. The last good one and the model are unchanged."""
