"""From a source's values to normalised states. A build and a reader in place both go this way."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shardyard_store.errors import SourceError
from shardyard_store.formats.grids.grid import Floats, Grid
from shardyard_store.formats.grids.statistics import Climatology

if TYPE_CHECKING:
    from shardyard_store.formats.grids.source import GridSource


class Normalizer:
    def __init__(
        self, source: "GridSource", grid: Grid, climatologies: Sequence[Climatology]
    ) -> None:
        self._source = source
        self._grid = grid
        self._climatologies = {grid.channels.names.index(c.name): c for c in climatologies}
        self._days = source.times.days_of_year() if climatologies else []

    def __call__(self, field: Floats, time: int, channel: int) -> int:
        """Normalise a field in place. Returns how many of its cells on water had a value."""
        source = self._source
        if climatology := self._climatologies.get(channel):
            field -= climatology.on(self._days[time], source.title)
        if not (known := self._grid.normalize(field, channel)):
            raise SourceError(
                f"{source.title}: '{self._grid.channels.names[channel]}' has no value on water at "
                f"{source.times.key(time)}, so a chunk is missing or was never written. "
                "Restore it, or set `start` and `end` to leave that time out."
            )
        return known
