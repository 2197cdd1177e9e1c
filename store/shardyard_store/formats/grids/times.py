"""A grid's time axis in any CF calendar, and the selection of times from it."""

import datetime
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import cftime
import numpy as np
from numpy.typing import NDArray

from shardyard_store.errors import SourceError, UsageError
from shardyard_store.errors.messages import one_line

UNITS = "seconds since 1970-01-01 00:00:00"
NO_CALENDAR = "none"
"""The calendar of a time axis that only numbers its times."""
DAY = 86_400
Date = str | int | datetime.date | np.datetime64 | cftime.datetime
Frequency = str | int | datetime.timedelta
Gaps = Literal["error", "skip"]
Warn = Callable[[str], object]

_DATE = re.compile(r"(-?\d{1,6})-(\d\d?)-(\d\d?)(?:[T ](\d\d?):(\d\d)(?::(\d\d)(?:\.0*)?)?Z?)?")
_DURATION_UNITS = {"d": DAY, "h": 3600, "min": 60, "s": 1}
# A step this many times the usual one is a gap. Months and leap days vary steps by less.
_MAX_STEP_RATIO = 1.5


def _warn(message: str) -> None:
    warnings.warn(one_line(message), stacklevel=2)


def parse_date(date: object) -> tuple[int, ...]:
    """Return (year, month, day, hour, minute, second). With no time of day, it is noon."""
    match = _DATE.fullmatch(str(date).strip())
    if not match:
        raise UsageError("a date is written as 2013-10-05, or as 2013-10-05T06:00")
    parts = match.groups() if match[4] else (*match.groups()[:3], "12", "0", "0")
    return tuple(int(part or 0) for part in parts)


def parse_frequency(given: object) -> str | int:
    """Validate a frequency, and return it as a count of times or as text such as `6h`."""
    if isinstance(given, datetime.timedelta):
        given = f"{round(given.total_seconds())}s"
    text = str(given).strip().lower().replace(" ", "")
    match = re.fullmatch(rf"([1-9]\d*)({'|'.join(_DURATION_UNITS)})?", text)
    if not match:
        raise UsageError(
            "a frequency is a duration such as 6h, 1d or 30min, or a number n for every n-th time"
        )
    return text if match[2] else int(text)


@dataclass(frozen=True, eq=False)
class Times:
    calendar: str
    seconds: NDArray[np.int64]
    """Each time, as seconds since 1970 in that calendar. With no calendar, its number."""
    step: int = 0
    """The usual step between two times. With 0, it is the shortest one."""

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

    def __getitem__(self, part: slice | NDArray[Any]) -> "Times":
        return replace(self, seconds=self.seconds[part])

    @property
    def usual_step(self) -> int:
        """`step`, or else the shortest step; 0 if there is only one time."""
        return self.step or (int(np.diff(self.seconds).min()) if len(self) > 1 else 0)

    def dates(self) -> list[Any]:
        """The times as cftime dates, or as numbers if there is no calendar."""
        if self.calendar == NO_CALENDAR or not len(self):
            return list(self.seconds.tolist())
        return list(cftime.num2date(self.seconds, UNITS, self.calendar))

    def keys(self) -> list[str]:
        """The times in ISO format, which are the samples' keys."""
        return [str(each) if isinstance(each, int) else each.isoformat() for each in self.dates()]

    def key(self, index: int) -> str:
        return self[index : index + 1 or None].keys()[0]

    def require_calendar(self, purpose: str, where: str) -> None:
        if self.calendar == NO_CALENDAR:
            raise SourceError(
                f"{where}: {purpose} needs dates, and its times are only numbered. Give the time "
                "axis units such as 'days since 2000-01-01'."
            )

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

    def runs(self) -> list[range]:
        """The indices of each run of times that has no gap."""
        gaps = np.flatnonzero(np.diff(self.seconds) > _MAX_STEP_RATIO * self.usual_step) + 1
        return [range(*ends) for ends in pairwise([0, *gaps.tolist(), len(self)])]

    def require_no_gaps(self, where: str) -> None:
        for run in self.runs()[1:2]:
            gap = int(self.seconds[run.start] - self.seconds[run.start - 1])
            raise SourceError(
                f"{where}: times are missing between {self.key(run.start - 1)} and "
                f"{self.key(run.start)}, a gap of {self._duration(gap)} where the usual step is "
                f"{self._duration(self.usual_step)}. Restore them, set `start` and `end` to one "
                "side of the gap, or set `gaps` to 'skip'."
            )

    def between(
        self, start: Date | None, end: Date | None, where: str, warn: Warn = _warn
    ) -> slice:
        """The slice of the times from `start` up to, but excluding, `end`.

        Raises if the range is empty, and warns if the data covers only part of it.
        """
        first, last = int(self.seconds[0]), int(self.seconds[-1])
        low = first if start is None else self._seconds_at("start", start, where, warn)
        high = last + 1 if end is None else self._seconds_at("end", end, where, warn)
        if start is not None and end is not None and low >= high:
            raise UsageError(f"{where}: `start`, {start}, must come before `end`, {end}.")
        asked = f"the range from {start or 'the start'} to {end or 'the end'}"
        record = f"the record, which runs from {self.key(0)} to {self.key(-1)}"
        part = slice(*np.searchsorted(self.seconds, [low, high]).tolist())
        if part.start >= part.stop:
            problem = "lies outside" if low > last or high <= first else "holds no time of"
            raise SourceError(f"{where}: {asked} {problem} {record}. Correct `start` and `end`.")
        step = int(np.diff(self.seconds).max(initial=0))
        margin = 1 if self.calendar == NO_CALENDAR else DAY
        if low <= first - margin or high >= last + step + margin:
            warn(f"{where}: {asked} is only partly covered by {record}.")
        return part

    def every(self, frequency: Frequency, where: str) -> tuple[NDArray[np.intp], int]:
        """The indices of the times at `frequency`, and the step between them; 0 if it varies.

        A duration of less than a day counts from midnight if that meets any time, so `6h` gives
        the synoptic hours. Everything else counts from the first time.
        """
        try:
            given = parse_frequency(frequency)
        except UsageError as error:
            raise UsageError(f"`frequency` is {frequency!r}, but {error}.") from None
        shortest, offsets = max(1, self.usual_step), self.seconds - self.seconds[0]
        if isinstance(given, int):
            if (offsets % shortest).any():  # as with months
                return np.flatnonzero(self._steps_from_first() % given == 0), 0
            return np.flatnonzero(offsets % (given * shortest) == 0), given * shortest
        self.require_calendar(f"the frequency {given}", where)
        unit = given.lstrip("0123456789")
        step = int(given.removesuffix(unit)) * _DURATION_UNITS[unit]
        if step % shortest:
            raise UsageError(
                f"{where}: `frequency` is {given}, which is no multiple of the data's step of "
                f"{self._duration(shortest)}. Nothing is interpolated, so choose a multiple."
            )
        from_midnight = np.flatnonzero(self.seconds % step == 0)
        if step < DAY and DAY % step == 0 and len(from_midnight):
            return from_midnight, step
        return np.flatnonzero(offsets % step == 0), step

    def _steps_from_first(self) -> NDArray[np.int64]:
        """How many steps each time is from the first, counting missing ones. Steps may vary."""
        steps = np.diff(self.seconds)
        single = steps[steps <= _MAX_STEP_RATIO * self.usual_step]
        counts = np.rint(steps / (single.mean() if single.size else self.usual_step))
        return np.cumsum([0, *np.maximum(counts, 1)], dtype=np.int64)

    def _seconds_at(self, name: str, date: Date, where: str, warn: Warn) -> int:
        if self.calendar == NO_CALENDAR:
            if not re.fullmatch(r"-?\d+", str(date)):
                self.require_calendar(f"`{name}`, {date},", where)
            return int(str(date))
        try:
            seconds = int(Times.of_dates([str(date)], self.calendar).seconds[0])
        except ValueError as error:
            cause = error if isinstance(error, UsageError) else "there is no such day or time"
            raise UsageError(
                f"{where}: `{name}` is {date}, which is no date in its {self.calendar} "
                f"calendar: {cause}."
            ) from None
        morning = np.searchsorted(self.seconds, [seconds - DAY // 2, seconds])
        if ":" not in str(date) and morning[0] < morning[1]:
            warn(
                f"{where}: `{name}` is {date}, which means noon, so that day's morning lies "
                f"{'inside' if name == 'end' else 'outside'} the range. For midnight, write "
                f"{date}T00:00; to keep noon, {date}T12:00."
            )
        return seconds

    def _duration(self, seconds: int) -> str:
        if self.calendar == NO_CALENDAR:
            return str(seconds)
        return f"{seconds / DAY:g} days" if seconds >= DAY else f"{seconds / 3600:g} hours"


@dataclass(frozen=True)
class Period:
    """Which of a record's times a dataset or a split takes."""

    start: Date | None = None
    end: Date | None = None
    frequency: Frequency | None = None
    gaps: Gaps = "error"

    def pick(
        self,
        record: Times,
        where: str,
        warn: Warn = _warn,
        complete: NDArray[np.bool_] | None = None,
    ) -> tuple[NDArray[np.intp], Times]:
        """Return the indices of the chosen times in `record`, and those times.

        `complete` is false for the times that some channel lacks. `skip` makes them gaps.
        """
        if self.gaps not in ("error", "skip"):
            raise UsageError(f"gaps must be 'error' or 'skip', not {self.gaps!r}.")
        indices, times = np.arange(len(record)), record
        if self.frequency is not None:
            indices, step = record.every(self.frequency, where)
            times = Times(record.calendar, record.seconds[indices], step)
        if self.gaps == "skip":  # the whole record gives the step, as a short range may lack it
            times = replace(times, step=times.usual_step)
        part = times.between(self.start, self.end, where, warn)
        indices, times = indices[part], times[part]
        if self.gaps == "error":
            times.require_no_gaps(where)
        elif complete is not None and complete[indices].any():
            indices, times = indices[complete[indices]], times[complete[indices]]
        return indices, times


def _in_calendar(date: object, calendar: str) -> Any:
    year, month, day, hour, minute, second = parse_date(date)
    return cftime.datetime(year, month, day, hour, minute, second, calendar=calendar)
