"""Validate a schedule's cron line and time zone, without the second it takes to import Dagster.

cronsim checks values, names and dates. Dagster runs the schedule with another parser, croniter,
so only the syntax that both read the same way is accepted.
"""

import re
from datetime import datetime
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError

from shardyard_store.errors import nearest_hint

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = {
    "minute": (0, 59),
    "hour": (0, 23),
    "day of the month": (1, 31),
    "month": (1, 12),
    "day of the week": (0, 7),
}
# cronsim also takes `LW` and `5L`, which Dagster refuses, and `1/2`, which it reads differently.
_VALUE = r"([0-9]+|[a-z]{3,})"
_TERM = re.compile(rf"(?:\*|{_VALUE}-{_VALUE})(?:/([0-9]+))?|{_VALUE}")


def checked_cron(line: str) -> str:
    """Validate a cron line, and return it as five lower-case fields with single spaces."""
    texts = _ALIASES.get(line.strip().lower(), line.lower()).split()
    if len(texts) != len(_FIELDS):
        raise ValueError(
            "a cron line has five fields (minute, hour, day of the month, month, day of the week), "
            'such as "0 3 * * *" for 03:00 each day, or is a word such as "@daily"'
        )
    fields = dict(zip(_FIELDS, texts, strict=True))
    for field, text in fields.items():
        _check_field(field, text)
    # Dagster refuses 30 February even if a day of the week would match.
    if not _cronsim_accepts(fields | {"day of the week": "*"}):
        raise ValueError("that day never comes in that month")
    return " ".join(texts)


def checked_timezone(name: str) -> str:
    if name.upper() == "UTC":
        return "UTC"
    if name in (known := available_timezones()):
        return name
    # Never suggest Etc/GMT+2 for "GMT+2": that zone is two hours behind Greenwich, not ahead.
    zones = sorted(each for each in known if "/" in each and not each.startswith("Etc/"))
    cities = [each for each in zones if each.lower().endswith(f"/{name.lower()}")]
    hint = nearest_hint(cities[0] if cities else name, zones)
    guess = f"; perhaps {hint.split()[-1].rstrip('?')}" if hint.endswith("?") else ""
    raise ValueError(f"it should be UTC, or a time zone's name such as Europe/Berlin{guess}")


def _check_field(field: str, text: str) -> None:
    """Check a field piece by piece, since cronsim's own error says only "Bad hour"."""
    low, high = _FIELDS[field]
    for term in text.split(","):
        if not (match := _TERM.fullmatch(term)) or (term[0] == "*" and term != text):
            raise ValueError(f"the {field} '{text}' should be like *, */2, 1, 1,3 or 1-5")
        first, last, step, single = match.groups()
        for value in filter(None, (first, last, single)):
            if not _cronsim_accepts({field: value}):
                raise ValueError(f"the {field} '{value}' should be from {low} to {high}")
        # A range that is valid in reverse runs downward, or is like 5-5, which Dagster reads as *.
        if first and _cronsim_accepts({field: f"{last}-{first}"}):
            raise ValueError(f"the range '{term}' should run upward; or list its values")
        # Both parsers would silently run "*/90" minutes once an hour.
        if step and not 1 <= int(step) <= high:
            raise ValueError(f"the step in '{term}' should be from 1 to {high}")


def _cronsim_accepts(fields: dict[str, str]) -> bool:
    """Whether cronsim accepts the line that has these fields, and `*` for the others."""
    try:
        CronSim(" ".join(fields.get(field, "*") for field in _FIELDS), datetime.min)
    except CronSimError:
        return False
    return True
