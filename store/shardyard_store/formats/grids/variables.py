"""Reading the fields of one variable, without ever mistaking a missing chunk for data."""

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

_NETCDF_DEFAULT_FILL = np.float32(9.969209968386869e36)
"""What NetCDF returns for unwritten cells of a variable that declares no fill value."""
_DECODING_ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value")
Cells = tuple[slice, slice]


class FieldRequest(NamedTuple):
    """A request to read one field into `out`."""

    time: int
    level: int
    """`time` and `level` are indices into the variable."""
    out: Floats
    water: Mask | None
    """A chunk may be missing only if it covers no water. With None, any chunk may be."""


class Variable:
    """One variable of a file, read through xarray."""

    def __init__(self, file: GridFile, name: str, level_dimension: str) -> None:
        self.file = file
        self.name = name
        self._values = file.data.variables[name]
        self._level = level_dimension

    def read(self, requests: Sequence[FieldRequest]) -> Iterator[None]:
        """Fill each request's `out`, and yield after each. Call it inside `file.reading()`.

        The caller can then process a field while it is still in the CPU's cache.
        """
        times = sorted({each.time for each in requests})
        levels = sorted({each.level for each in requests})
        time, lat, lon = self.file.axes
        indexers = {time: _indexer(times)} | (
            {self._level: _indexer(levels)} if self._level else {}
        )
        block = self._values.isel(indexers).load().transpose(*indexers, lat, lon).values
        block = block.reshape(len(times), len(levels), *block.shape[-2:])
        for each in requests:
            with np.errstate(over="ignore"):
                each.out[...] = block[times.index(each.time), levels.index(each.level)]
            each.out[each.out == _NETCDF_DEFAULT_FILL] = np.nan
            yield

    def stamp(self, time: int, level: int) -> list[Any]:
        """JSON values that change whenever this field may have changed. No data is read."""
        return _file_stamp(str(self.file.path))


class ZarrVariable(Variable):
    """A Zarr variable. It checks the chunk files, since Zarr fills in a missing chunk silently."""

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
        self._tiles = _tile_cells(sizes, self._chunk, lat, lon)
        inner = dict(zip(self._dimensions, array.chunks, strict=True))
        self._inner_tiles = _tile_cells(sizes, inner, lat, lon) if array.shards else {}
        self._fill = array.fill_value
        self._format = repr(self._metadata.to_dict() | {"shape": None})
        self._is_raw = (
            _is_uncompressed(self._metadata.to_dict())
            and array.dtype == np.float32
            and self._dimensions[-2:] == (lat, lon)
            and all(self._chunk[each] == sizes[each] for each in (lat, lon))
            and all(np.isnan(self._encoding(key)).all() for key in _DECODING_ATTRIBUTES)
        )

    def read(self, requests: Sequence[FieldRequest]) -> Iterator[None]:
        if self._is_raw:
            for each in requests:
                self._read_raw(each)
                yield
            return
        for each, _ in zip(requests, super().read(requests), strict=True):
            for tile, cells in self._tiles.items():
                if not os.path.isfile(path := self._path(each.time, each.level, tile)):
                    self._handle_missing_chunk(each, cells, path)
            # A chunk inside a Zarr shard has no file, so a missing one shows only as fill values.
            for tile, cells in self._inner_tiles.items():
                if (np.isnan(each.out[cells]) | (each.out[cells] == self._fill)).all():
                    self._handle_missing_chunk(
                        each, cells, f"in {self._path(each.time, each.level, tile)}"
                    )
            yield

    def stamp(self, time: int, level: int) -> list[Any]:
        return [self._format, *(_file_stamp(self._path(time, level, tile)) for tile in self._tiles)]

    def _read_raw(self, request: FieldRequest) -> None:
        """Read straight from an uncompressed chunk file, which is several times as fast as Zarr."""
        path, size = self._path(request.time, request.level, (0, 0)), request.out.nbytes
        position, fields = 0, 1
        for name in self._dimensions[:-2]:
            index = request.level if name == self._level else request.time
            position = position * self._chunk[name] + index % self._chunk[name]
            fields *= self._chunk[name]
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                found = os.lseek(descriptor, 0, os.SEEK_END)
                count = os.preadv(descriptor, [request.out.data], position * size)
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            return self._handle_missing_chunk(request, np.s_[:, :], path)
        except OSError as error:
            raise unreadable_error(path, error) from error
        if (found, count) != (fields * size, size):
            raise SourceError(f"{path} has {found:,} bytes, not {fields * size:,}. Restore it.")
        return None

    def _handle_missing_chunk(self, request: FieldRequest, cells: Cells, path: str) -> None:
        """Fill a missing chunk's cells with NaN, or raise SourceError if they include water."""
        if request.water is not None and request.water[cells].any():
            raise SourceError(
                f"The chunk {path} of '{self.name}' is missing, and it covers water. Restore it. "
                "If it held only the fill value, write the store with write_empty_chunks=True."
            )
        request.out[cells] = np.nan

    def _path(self, time: int, level: int, tile: tuple[int, ...]) -> str:
        indices = dict(zip((*self.file.axes, self._level), (time, *tile, level), strict=True))
        chunk = tuple(indices[str(name)] // self._chunk[name] for name in self._dimensions)
        return f"{self._folder}/{self._metadata.encode_chunk_key(chunk)}"

    def _encoding(self, key: str) -> Any:
        value = self._values.encoding.get(key)
        return math.nan if value is None else value


def open_variable(file: GridFile, name: str, level_dimension: str) -> Variable:
    return (ZarrVariable if file.is_zarr else Variable)(file, name, level_dimension)


def _tile_cells(
    sizes: Mapping[Any, int], chunk: Mapping[Any, int], lat: str, lon: str
) -> dict[tuple[int, int], Cells]:
    """The cells that each chunk of a field covers, keyed by the chunk's first cell."""
    corners = product(range(0, sizes[lat], chunk[lat]), range(0, sizes[lon], chunk[lon]))
    return {(y, x): np.s_[y : y + chunk[lat], x : x + chunk[lon]] for y, x in corners}


def _is_uncompressed(metadata: dict[str, Any]) -> bool:
    if metadata["zarr_format"] == 2:
        return not metadata["compressor"] and not metadata["filters"] and metadata["order"] == "C"
    return list(metadata["codecs"]) == [{"name": "bytes", "configuration": {"endian": "little"}}]


def _indexer(positions: list[int]) -> slice | list[int]:
    is_contiguous = positions[-1] - positions[0] + 1 == len(positions)
    return slice(positions[0], positions[-1] + 1) if is_contiguous else positions


def _file_stamp(path: str) -> list[Any]:
    with suppress(OSError):
        found = os.stat(path)
        return [path, found.st_size, found.st_mtime_ns, found.st_ctime_ns]
    return [path]
