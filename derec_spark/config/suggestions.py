"""Suggests a correction for a mistyped name."""

from collections.abc import Collection
from difflib import get_close_matches


def suggest_name(requested_name: str, valid_names: Collection[str]) -> str:
    """Return a sentence that names the entry of `valid_names` most similar to `requested_name`."""
    matches = get_close_matches(requested_name, list(valid_names), n=1, cutoff=0)
    return f"The nearest valid name is {matches[0]!r}." if matches else "There are none to choose from."
