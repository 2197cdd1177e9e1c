"""Means, deviations and climatologies that are gathered in parts, and merged in float64.

Parts hold squared distances from their own mean, not sums of squares, which would cancel.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardyard_store.errors import SourceError
from shardyard_store.formats.grids.grid import Floats


@dataclass(frozen=True)
class RunningMoments:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    @classmethod
    def of(cls, values: Floats) -> "RunningMoments":
        if not values.size:
            return cls()
        wide = values.astype(np.float64)
        mean = float(wide.mean())
        wide -= mean
        return cls(values.size, mean, float(np.square(wide, out=wide).sum()))

    def __add__(self, other: "RunningMoments") -> "RunningMoments":
        if not (self.count and other.count):
            return self if self.count else other
        count, step = self.count + other.count, other.mean - self.mean
        squares = self.squares + other.squares + step**2 * self.count * other.count / count
        return RunningMoments(count, self.mean + step * other.count / count, squares)

    @property
    def std(self) -> float:
        return math.sqrt(self.squares / self.count) if self.count else math.nan


class DailyMeans:
    """One channel's mean in each cell on each day of the year, as it is gathered."""

    def __init__(self) -> None:
        self._days: dict[int, tuple[NDArray[np.int32], NDArray[np.float64]]] = {}
        self._squares = 0.0

    def add(self, day: int, field: Floats) -> None:
        known = np.isfinite(field)
        self._join(day, known.astype(np.int32), np.where(known, field, 0).astype(np.float64))

    def to_part(self, name: str) -> dict[str, Any]:
        """What `add_part` takes, with keys that start with `name`."""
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
            self._join(*each)

    @property
    def anomalies(self) -> RunningMoments:
        """Of the values less their daily means."""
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

    def _join(self, day: int, count: NDArray[np.int32], mean: NDArray[np.float64]) -> None:
        if day in self._days:
            old_count, old_mean = self._days[day]
            step, share = mean - old_mean, count / np.maximum(old_count + count, 1)
            self._squares += float((step**2 * old_count * share).sum())
            count, mean = old_count + count, old_mean + step * share
        self._days[day] = count, mean


@dataclass(frozen=True, eq=False)
class Climatology:
    name: str
    """The channel that is derived with it."""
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
    def to_tables(every: "list[Climatology]") -> dict[str, Any]:
        days = {"climatology days": {each.name: each.days for each in every}}
        return days | {f"climatology of {each.name}": each.means for each in every}

    def on(self, day: int, where: str) -> Floats:
        if day not in self.days:
            raise SourceError(
                f"{where}: '{self.name}' cannot be derived for day {day} of the year, on which no "
                "time of its climatology falls. Train on more years, or store the channel."
            )
        means: Floats = self.means[self.days.index(day)]
        return means
