"""Errors that the command line shows as one message."""

from collections.abc import Iterable
lazy import difflib


class GapfitError(Exception):
    """Something outside the user's input went wrong."""


class InputError(GapfitError):
    """Bad input or settings. Nothing was changed."""


class FieldError(InputError):
    """A bad value, raised where the field is known and the file and line are not."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def suggest(word: str, known: Iterable[str]) -> str:
    """The cure for a misspelt word."""
    choices = list(known)
    close = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.7)
    return f"did you mean `{close[0]}`?" if close else f"choose from {', '.join(choices)}"
