"""Means, deviations and climatologies, accumulated in parts and merged in float64.

Each part keeps the squared deviations from its own mean. Plain sums of squares would lose precision
by cancellation.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardyard_store.errors import SourceError
from shardyard_store.formats.grids.grid import Floats, States


@dataclass(frozen=True)
class RunningMoments:
    """The count, mean and sum of squared deviations of some values. `+` merges two."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    @classmethod
    def of(cls, values: Floats) -> "RunningMoments":
        if not values.size:
            return cls()
        doubles = values.astype(np.float64)
        mean = float(doubles.mean())
        doubles -= mean
        return cls(values.size, mean, float(np.square(doubles, out=doubles).sum()))

    def __add__(self, other: "RunningMoments") -> "RunningMoments":
        if not (self.count and other.count):
            return self if self.count else other
        count, delta = self.count + other.count, other.mean - self.mean
        squares = self.squares + other.squares + delta**2 * self.count * other.count / count
        return RunningMoments(count, self.mean + delta * other.count / count, squares)

    @property
    def std(self) -> float:
        return math.sqrt(self.squares / self.count) if self.count else math.nan


class DailyMeans:
    """Accumulates one channel's mean for each cell and each day of the year."""

    def __init__(self) -> None:
        self._days: dict[int, tuple[NDArray[np.int32], NDArray[np.float64]]] = {}
        self._squares = 0.0

    def add(self, day: int, field: Floats) -> None:
        finite = np.isfinite(field)
        self._merge_day(day, finite.astype(np.int32), np.where(finite, field, 0).astype(np.float64))

    def to_part(self, name: str) -> dict[str, Any]:
        """The accumulated values, for `add_part`. Every key starts with `name`."""
        counts, means = zip(*self._days.values(), strict=True)
        return {
            f"{name} days": list(self._days),
            f"{name} squares": self._squares,
            f"{name} counts": np.stack(counts),
            f"{name} means": np.stack(means),
        }

    def add_part(self, part: Mapping[str, Any], name: str) -> None:
        self._squares += part[f"{name} squares"]
        for each in zip(*(part[f"{name} {x}"] for x in ("days", "counts", "means")), strict=True):
            self._merge_day(*each)

    @property
    def anomalies(self) -> RunningMoments:
        """The moments of the anomalies: the values minus their daily means."""
        return RunningMoments(sum(int(n.sum()) for n, _ in self._days.values()), 0.0, self._squares)

    def climatology(self, name: str, where: str) -> "Climatology":
        if self.anomalies.count and not self._squares:
            raise SourceError(
                f"{where}: '{name}' has a standard deviation of zero, as no day of the year comes "
                "twice with different values. Take its climatology from more than one year."
            )
        days = sorted(self._days)
        means = [np.where(*self._days[day], np.nan).astype(np.float32) for day in days]
        return Climatology(name, days, np.stack(means))

    def _merge_day(self, day: int, count: NDArray[np.int32], mean: NDArray[np.float64]) -> None:
        if day in self._days:
            old_count, old_mean = self._days[day]
            delta, weight = mean - old_mean, count / np.maximum(old_count + count, 1)
            self._squares += float((delta**2 * old_count * weight).sum())
            count, mean = old_count + count, old_mean + delta * weight
        self._days[day] = count, mean


@dataclass(frozen=True, eq=False)
class Climatology:
    """One channel's mean field for each day of the year that has data."""

    name: str
    """The name of the anomaly channel that is derived with it."""
    days: list[int]
    means: Floats
    """(day, lat, lon)"""

    @classmethod
    def from_tables(cls, tables: Mapping[str, Any]) -> list["Climatology"]:
        return [
            cls(name, days, tables[f"climatology of {name}"])
            for name, days in tables["climatology days"].items()
        ]

    @staticmethod
    def to_tables(climatologies: "list[Climatology]") -> dict[str, Any]:
        days = {"climatology days": {each.name: each.days for each in climatologies}}
        return days | {f"climatology of {each.name}": each.means for each in climatologies}

    def for_day(self, day: int, where: str) -> Floats:
        if day not in self.days:
            raise SourceError(
                f"{where}: '{self.name}' cannot be derived for day {day} of the year, on which no "
                "time of its climatology falls. Train on more years, or store the channel."
            )
        means: Floats = self.means[self.days.index(day)]
        return means


def measure_tendency_std(states: States, channels: Sequence[int]) -> Floats:
    """Read all times for these channels' deviation of the change from one time to the next."""
    moments = [RunningMoments()] * len(channels)
    before, after = np.empty((2, len(channels), *states.grid.shape), np.float32)
    for run in states.times.runs():
        for time in run:
            states.read(channels, {time: after}, keep_nan=True)
            for row, change in enumerate(after - before if time > run.start else ()):
                moments[row] += RunningMoments.of(change[np.isfinite(change)])
            before, after = after, before
    return np.array([each.std for each in moments], np.float32) * states.grid.std[list(channels)]
