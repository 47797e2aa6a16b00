"""The errors that both packages raise. Their messages hold names and counts, never real values."""


class DerecError(Exception):
    """The base class of every error that the packages raise deliberately."""


class InputError(DerecError):
    """Invalid data or configuration. The message states the cause and the fix."""
