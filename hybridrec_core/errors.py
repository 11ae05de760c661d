"""Errors caused by the caller's input."""


class InvalidInputError(ValueError):
    """The input cannot be used for fitting or evaluation. The message names the cause."""
