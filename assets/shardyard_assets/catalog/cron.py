"""Checking a cron line and a time zone, without the second that importing Dagster takes.

Whatever passes here is valid for Dagster too, and does come round. A test holds it to that.
"""

import calendar
import re
from typing import NamedTuple
from zoneinfo import available_timezones

from shardyard_store.errors import nearest_hint

_WORDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_TERM = re.compile(r"(?:\*|(\w+)-(\w+))(?:/([0-9]+))?|(\w+)", re.ASCII)


class _Field(NamedTuple):
    title: str
    low: int
    high: int
    names: tuple[str, ...] = ()


_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_FIELDS = (
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _Field("day of the month", 1, 31),
    _Field("month", 1, 12, _MONTHS),
    _Field("day of the week", 0, 7, ("sun", "mon", "tue", "wed", "thu", "fri", "sat")),
)


def checked_cron(line: str) -> str:
    """The line with five fields and single spaces."""
    texts = _WORDS.get(line.strip().lower(), line.lower()).split()
    if len(texts) != len(_FIELDS):
        raise ValueError(
            "a cron line has five fields (minute, hour, day of the month, month, day of the week), "
            'such as "0 3 * * *" for 03:00 each day, or is a word such as "@daily"'
        )
    values = [_values(text, field) for text, field in zip(texts, _FIELDS, strict=True)]
    if min(values[2]) > max(calendar.monthrange(2024, month)[1] for month in values[3]):
        raise ValueError("that day never comes in that month")
    return " ".join(texts)


def checked_timezone(name: str) -> str:
    if name.upper() == "UTC":
        return "UTC"
    if name in (known := available_timezones()):
        return name
    # Not the nearest name to "GMT+2": Etc/GMT+2 lies two hours west of Greenwich.
    places = sorted(each for each in known if "/" in each and not each.startswith("Etc/"))
    cities = [each for each in places if each.lower().endswith(f"/{name.lower()}")]
    hint = nearest_hint(cities[0] if cities else name, places)
    guess = f"; perhaps {hint.split()[-1].rstrip('?')}" if hint.endswith("?") else ""
    raise ValueError(f"it should be UTC, or a time zone's name such as Europe/Berlin{guess}")


def _values(text: str, field: _Field) -> set[int]:
    values: set[int] = set()
    for term in text.split(","):
        if not (match := _TERM.fullmatch(term)) or (term[0] == "*" and term != text):
            raise ValueError(f"the {field.title} '{text}' should be like *, */2, 1, 1,3 or 1-5")
        first, last, step, only = match.groups()
        low = _number(first or only or str(field.low), field)
        high = _number(last or only or str(field.high), field)
        if first and low >= high:
            raise ValueError(f"the range '{term}' should run upward; or list its values")
        if not 1 <= int(step or 1) <= field.high:
            raise ValueError(f"the step in '{term}' should be from 1 to {field.high}")
        values.update(range(low, high + 1, int(step or 1)))
    return values


def _number(text: str, field: _Field) -> int:
    if text in field.names:
        return field.low + field.names.index(text)
    if not text.isdigit() or not field.low <= int(text) <= field.high:
        raise ValueError(f"the {field.title} '{text}' should be from {field.low} to {field.high}")
    return int(text)
