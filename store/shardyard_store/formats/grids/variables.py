"""Reading the fields of one variable, such that a missing chunk is never taken for values."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import zarr

from shardyard_store.errors import SourceError
from shardyard_store.formats.grids.grid import Floats, Mask
from shardyard_store.formats.grids.grid_file import GridFile
from shardyard_store.io.source_files import unreadable_error

_NEVER_WRITTEN = np.float32(9.969209968386869e36)
"""What NetCDF returns for it, in a variable that declares no fill value."""
_DECODING = ("scale_factor", "add_offset", "_FillValue", "missing_value")
Cells = tuple[slice, slice]


class Wanted(NamedTuple):
    """One field to read."""

    time: int
    level: int
    """Both are positions in the variable."""
    out: Floats
    water: Mask | None
    """A chunk may be absent only where there is none. If it is not known yet, any may be."""


class Variable:
    """A variable as xarray decodes it."""

    def __init__(self, file: GridFile, name: str, level_dimension: str) -> None:
        self.file = file
        self.name = name
        self._values = file.data.variables[name]
        self._level = level_dimension

    def read(self, wanted: Sequence[Wanted]) -> Iterator[None]:
        """Fill each `out`, and yield after each, while the field is still in the CPU's cache.

        Call it inside `file.reading()`.
        """
        times = sorted({each.time for each in wanted})
        levels = sorted({each.level for each in wanted})
        time, lat, lon = self.file.axes
        picks = {time: _indexer(times)} | ({self._level: _indexer(levels)} if self._level else {})
        block = self._values.isel(picks).load().transpose(*picks, lat, lon).values
        block = block.reshape(len(times), len(levels), *block.shape[-2:])
        for each in wanted:
            with np.errstate(over="ignore"):
                each.out[...] = block[times.index(each.time), levels.index(each.level)]
            each.out[each.out == _NEVER_WRITTEN] = np.nan
            yield

    def state(self, time: int, level: int) -> list[Any]:
        """JSON values that change whenever the field may have. No content is read."""
        return _state(str(self.file.path))


class ZarrVariable(Variable):
    """Zarr reads an absent chunk as its fill value, so the chunks' files are looked at too."""

    def __init__(self, file: GridFile, name: str, level_dimension: str) -> None:
        super().__init__(file, name, level_dimension)
        self._folder = f"{file.path}/{name}"
        with file.reading():
            array = zarr.open_array(self._folder, mode="r")
        self._metadata = array.metadata
        self._dimensions = self._values.dims
        self._chunk = dict(zip(self._dimensions, array.shards or array.chunks, strict=True))
        _, lat, lon = file.axes
        sizes = self._values.sizes
        self._tiles = _cells(sizes, self._chunk, lat, lon)
        inner = dict(zip(self._dimensions, array.chunks, strict=True))
        self._in_shards = _cells(sizes, inner, lat, lon) if array.shards else {}
        self._fill = array.fill_value
        self._format = repr(self._metadata.to_dict() | {"shape": None})
        self._is_plain = (
            _is_uncompressed(self._metadata.to_dict())
            and array.dtype == np.float32
            and self._dimensions[-2:] == (lat, lon)
            and all(self._chunk[each] == sizes[each] for each in (lat, lon))
            and all(np.isnan(self._encoding(key)).all() for key in _DECODING)
        )

    def read(self, wanted: Sequence[Wanted]) -> Iterator[None]:
        if self._is_plain:
            for each in wanted:
                self._read_plain(each)
                yield
            return
        for each, _ in zip(wanted, super().read(wanted), strict=True):
            for tile, cells in self._tiles.items():
                if not os.path.isfile(path := self._path(each.time, each.level, tile)):
                    self._absent(each, cells, path)
            # A chunk inside a shard has no file, so only its values can tell.
            for tile, cells in self._in_shards.items():
                if (np.isnan(each.out[cells]) | (each.out[cells] == self._fill)).all():
                    self._absent(each, cells, f"in {self._path(each.time, each.level, tile)}")
            yield

    def state(self, time: int, level: int) -> list[Any]:
        return [self._format, *(_state(self._path(time, level, tile)) for tile in self._tiles)]

    def _read_plain(self, wanted: Wanted) -> None:
        """Straight from the chunk's file, which is several times as fast as through Zarr."""
        path, size = self._path(wanted.time, wanted.level, (0, 0)), wanted.out.nbytes
        place, fields = 0, 1
        for name in self._dimensions[:-2]:
            index = wanted.level if name == self._level else wanted.time
            place = place * self._chunk[name] + index % self._chunk[name]
            fields *= self._chunk[name]
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                found = os.lseek(descriptor, 0, os.SEEK_END)
                count = os.preadv(descriptor, [wanted.out.data], place * size)
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            return self._absent(wanted, np.s_[:, :], path)
        except OSError as error:
            raise unreadable_error(path, error) from error
        if (found, count) != (fields * size, size):
            raise SourceError(f"{path} has {found:,} bytes, not {fields * size:,}. Restore it.")
        return None

    def _absent(self, wanted: Wanted, cells: Cells, path: str) -> None:
        if wanted.water is not None and wanted.water[cells].any():
            raise SourceError(
                f"The chunk {path} of '{self.name}' is missing, and it covers water. Restore it. "
                "If it held only the fill value, write the store with write_empty_chunks=True."
            )
        wanted.out[cells] = np.nan

    def _path(self, time: int, level: int, tile: tuple[int, ...]) -> str:
        at = dict(zip((*self.file.axes, self._level), (time, *tile, level), strict=True))
        chunk = tuple(at[str(name)] // self._chunk[name] for name in self._dimensions)
        return f"{self._folder}/{self._metadata.encode_chunk_key(chunk)}"

    def _encoding(self, key: str) -> Any:
        value = self._values.encoding.get(key)
        return math.nan if value is None else value


def open_variable(file: GridFile, name: str, level_dimension: str) -> Variable:
    return (ZarrVariable if file.is_zarr else Variable)(file, name, level_dimension)


def _cells(
    sizes: Mapping[Any, int], chunk: Mapping[Any, int], lat: str, lon: str
) -> dict[tuple[int, int], Cells]:
    """The cells of each chunk of one field, by the first of them."""
    corners = product(range(0, sizes[lat], chunk[lat]), range(0, sizes[lon], chunk[lon]))
    return {(y, x): np.s_[y : y + chunk[lat], x : x + chunk[lon]] for y, x in corners}


def _is_uncompressed(metadata: dict[str, Any]) -> bool:
    if metadata["zarr_format"] == 2:
        return not metadata["compressor"] and not metadata["filters"] and metadata["order"] == "C"
    return list(metadata["codecs"]) == [{"name": "bytes", "configuration": {"endian": "little"}}]


def _indexer(positions: list[int]) -> slice | list[int]:
    is_run = positions[-1] - positions[0] + 1 == len(positions)
    return slice(positions[0], positions[-1] + 1) if is_run else positions


def _state(path: str) -> list[Any]:
    with suppress(OSError):
        found = os.stat(path)
        return [path, found.st_size, found.st_mtime_ns, found.st_ctime_ns]
    return [path]
