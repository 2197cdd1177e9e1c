"""Checks of arguments, with messages that name them."""

import operator
from typing import Any

from shardyard_store.errors import UsageError


def whole_number(name: str, value: Any, *, least: int | None = None) -> int:
    """`value` as an int. NumPy's and torch's integers pass; floats and booleans do not."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        bound = "" if least is None else f" of at least {least}"
        raise UsageError(f"{name} must be a whole number{bound}, not {value!r}.")
    return number


def check_choice(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}; not {value!r}.")


def check_callable(name: str, value: Any) -> None:
    if value is not None and not callable(value):
        raise UsageError(f"{name} must be a function or None, not {value!r}.")
