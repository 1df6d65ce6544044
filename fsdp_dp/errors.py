"""The library's own exception."""


class UnsupportedModelError(ValueError):
    """The model or its loss does something for which no exact private gradient can be given."""
