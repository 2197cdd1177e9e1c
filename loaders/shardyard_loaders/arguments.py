"""Validating arguments, with error messages that name the argument."""

import operator
from typing import Any

from shardyard_store.errors import UsageError


def whole_number(name: str, value: Any, *, minimum: int | None = None) -> int:
    """Return `value` as an int. NumPy and torch integers are accepted; floats and bools are not."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or (minimum is not None and number < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise UsageError(f"{name} must be a whole number{bound}, not {value!r}.")
    return number


def check_choice(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}; not {value!r}.")


def check_callable(name: str, value: Any) -> None:
    if value is not None and not callable(value):
        raise UsageError(f"{name} must be a function or None, not {value!r}.")
