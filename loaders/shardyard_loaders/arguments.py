"""Validating arguments, with error messages that name the argument."""

import math
import multiprocessing
import operator
from collections.abc import Iterable
from multiprocessing.context import BaseContext
from numbers import Real
from typing import Any

from shardyard_store.errors import UsageError

_IN_PLACE_OF = {
    "num_workers": "Call it `workers`.",
    "pin_memory": "Pass device='cuda' instead, and batches arrive there.",
    "sampler": "Leave it out: the loader shuffles, and finds its rank. For a weighted sampler pass "
    "`weights`, and for some of the samples use a Subset.",
    "batch_sampler": "To batch similar samples together, pass `group_by`.",
    "generator": "Pass `seed` instead.",
    "worker_init_fn": "Leave it out: the global generators are seeded for each item. Open files "
    "on their first use in `__getitem__`.",
    "persistent_workers": "Leave it out: workers last until close().",
    "prefetch_factor": "Leave it out: each worker reads two batches ahead.",
}
"""What to do about each argument of torch's DataLoader that the loader lacks."""


def check_none_unknown(names: Iterable[str]) -> None:
    """Refuse all of the loader's unknown arguments at once."""
    if lines := [f"Loader takes no `{name}`. {_IN_PLACE_OF.get(name, '')}" for name in names]:
        raise TypeError("\n".join(map(str.strip, lines)))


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


def parse_timeout(value: Any) -> float | None:
    """Return the seconds to wait, or None for no limit. As in torch, 0 means no limit."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
        raise UsageError(f"timeout must be a number of seconds, or 0 for none; not {value!r}.")
    return float(value) if 0 < float(value) < math.inf else None


def parse_start_method(context: Any) -> str | None:
    """Return the start method of a `multiprocessing_context`, which may be given by its name."""
    method: str | None = context.get_start_method() if isinstance(context, BaseContext) else context
    check_choice("multiprocessing_context", method, *multiprocessing.get_all_start_methods(), None)
    return method
