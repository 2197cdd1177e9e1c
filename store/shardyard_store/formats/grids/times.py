"""A grid's time axis in any CF calendar, and the selection of a date range from it."""

import datetime
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import cftime
import numpy as np
from numpy.typing import NDArray

from shardyard_store.errors import SourceError, UsageError

UNITS = "seconds since 1970-01-01 00:00:00"
Date = str | datetime.date | np.datetime64 | cftime.datetime

_DATE = re.compile(r"(-?\d{1,6})-(\d\d?)-(\d\d?)(?:[T ](\d\d?):(\d\d)(?::(\d\d)(?:\.0*)?)?Z?)?")
_DAY = 86_400
# A step this many times the shortest is a gap. Months and leap days vary steps by less.
_MAX_STEP_RATIO = 1.5


def parse_date(date: object) -> tuple[int, ...]:
    """Return (year, month, day, hour, minute, second). With no time of day, it is noon."""
    match = _DATE.fullmatch(str(date).strip())
    if not match:
        raise UsageError("a date is written as 2013-10-05, or as 2013-10-05T06:00")
    parts = match.groups() if match[4] else (*match.groups()[:3], "12", "0", "0")
    return tuple(int(part or 0) for part in parts)


@dataclass(frozen=True, eq=False)
class Times:
    calendar: str
    seconds: NDArray[np.int64]
    """Each time, as seconds since 1970 in that calendar."""

    @classmethod
    def of_dates(cls, dates: Iterable[object], calendar: str) -> "Times":
        """Convert dates to times. Raises ValueError for a date that the calendar lacks."""
        epoch = cftime.datetime(1970, 1, 1, calendar=calendar)
        converted = (
            date if isinstance(date, cftime.datetime) else _in_calendar(date, calendar)
            for date in dates
        )
        seconds = [round((date - epoch).total_seconds()) for date in converted]
        return cls(epoch.calendar, np.array(seconds, np.int64))

    def __len__(self) -> int:
        return len(self.seconds)

    def __getitem__(self, part: slice) -> "Times":
        return Times(self.calendar, self.seconds[part])

    def dates(self) -> list[Any]:
        return list(cftime.num2date(self.seconds, UNITS, self.calendar))

    def keys(self) -> list[str]:
        """The times in ISO format, which are the samples' keys."""
        return [date.isoformat() for date in self.dates()]

    def key(self, index: int) -> str:
        return self[index : index + 1 or None].keys()[0]

    def days_of_year(self) -> list[int]:
        return [date.dayofyr for date in self.dates()]

    def require_increasing(self, where: str) -> None:
        for i in np.flatnonzero(np.diff(self.seconds) <= 0)[:1].tolist():
            before, after = self.key(i), self.key(i + 1)
            if np.count_nonzero(self.seconds == self.seconds[i + 1]) > 1:
                raise SourceError(f"{where}: the time {after} is repeated. Keep one of the two.")
            raise SourceError(
                f"{where}: the times are unsorted, as {after} follows {before}. Sort them."
            )

    def require_no_gaps(self, where: str) -> None:
        steps = np.diff(self.seconds)
        if len(steps) and steps.max() > _MAX_STEP_RATIO * steps.min():
            i = int(np.argmax(steps > _MAX_STEP_RATIO * steps.min()))
            raise SourceError(
                f"{where}: times are missing between {self.key(i)} and {self.key(i + 1)}, a gap "
                f"of {steps[i] / _DAY:g} days where the shortest step is {steps.min() / _DAY:g}. "
                "Restore them, or set `start` and `end` to one side of the gap."
            )

    def between(
        self,
        start: Date | None,
        end: Date | None,
        where: str,
        warn: Callable[[str], object] = warnings.warn,
    ) -> slice:
        """The slice of the times from `start` up to, but excluding, `end`.

        Raises if the range is empty or has a gap, and warns if the data covers only part of it.
        """
        first, last = int(self.seconds[0]), int(self.seconds[-1])
        low = first if start is None else self._seconds_at("start", start, where)
        high = last + 1 if end is None else self._seconds_at("end", end, where)
        if start is not None and end is not None and low >= high:
            raise UsageError(f"{where}: `start`, {start}, must come before `end`, {end}.")
        asked = f"the range from {start or 'the start'} to {end or 'the end'}"
        record = f"the record, which runs from {self.key(0)} to {self.key(-1)}"
        part = slice(*np.searchsorted(self.seconds, [low, high]).tolist())
        if part.start >= part.stop:
            problem = "lies outside" if low > last or high <= first else "holds no time of"
            raise SourceError(f"{where}: {asked} {problem} {record}. Correct `start` and `end`.")
        step = int(np.diff(self.seconds).max(initial=0))
        if low <= first - _DAY or high >= last + step + _DAY:
            warn(f"{where}: {asked} is only partly covered by {record}.")
        self[part].require_no_gaps(where)
        return part

    def _seconds_at(self, name: str, date: Date, where: str) -> int:
        try:
            return int(Times.of_dates([str(date)], self.calendar).seconds[0])
        except ValueError as error:
            cause = error if isinstance(error, UsageError) else "there is no such day or time"
            raise UsageError(
                f"{where}: `{name}` is {date}, which is no date in its {self.calendar} "
                f"calendar: {cause}."
            ) from None


def _in_calendar(date: object, calendar: str) -> Any:
    year, month, day, hour, minute, second = parse_date(date)
    return cftime.datetime(year, month, day, hour, minute, second, calendar=calendar)
