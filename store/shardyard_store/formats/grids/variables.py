"""Reading the fields of one variable, without ever mistaking a missing chunk for data."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import zarr
from numpy.typing import NDArray

from shardyard_store.errors import SourceError
from shardyard_store.formats.grids.decoding import unpack
from shardyard_store.formats.grids.grid import ALL_CELLS, Floats, Mask
from shardyard_store.formats.grids.grid_file import GridFile, RemoteZarr
from shardyard_store.formats.grids.layouts import GridField
from shardyard_store.formats.grids.selection import Region, indexer
from shardyard_store.hashing import hash_json
from shardyard_store.io.source_files import unreadable_error

_NETCDF_DEFAULT_FILL = np.float32(9.969209968386869e36)
"""No real value is this, so it is missing in any file, whatever fill value that declares."""
Tile = tuple[int, int]
"""The first row and column of a chunk."""


class FieldRequest(NamedTuple):
    """A request to read one field into `out`."""

    time: int
    level: int
    """`time` and `level` are indices into the variable."""
    out: Floats
    water: Mask | None
    """A chunk may be missing only if it covers no water. With None, any chunk may be."""
    declared_water: Mask | None = None
    """The source's own mask. Its land is discarded, so what only CF marks is not applied there."""


class Variable:
    """One variable of a file, read through xarray."""

    def __init__(self, file: GridFile, field: GridField) -> None:
        self.file = file
        self.name = field.variable
        self.missing = file.missing_data(self.name)
        self.fill = math.nan
        """The value that a chunk has if it was never written."""
        self.implicit_cells = 0
        """How many of the cells read so far were missing, or absent, with no `_FillValue`."""
        self._values = file.whole.variables[self.name]
        self._time = file.axes.time if file.axes.time in self._values.dims else ""
        self._level = field.structure.dimension
        self._fixed = file.selected | dict.fromkeys(field.structure.single, 0)

    def read(self, requests: Sequence[FieldRequest], region: Region) -> Iterator[None]:
        """Fill each request's `out`, and yield after each. Call it inside `file.reading()`.

        The caller can then process a field while it is still in the CPU's cache.
        """
        times = sorted({each.time for each in requests})
        levels = sorted({each.level for each in requests})
        stored = self._block(times, levels, region)
        values = unpack(self._values, stored)
        for each in requests:
            at = times.index(each.time), levels.index(each.level)
            with np.errstate(over="ignore"):
                each.out[...] = values[at]
            each.out[each.out == _NETCDF_DEFAULT_FILL] = np.nan
            if self.missing.is_possible:
                missing = self.missing.find(stored[at], values[at]) & (each.out == each.out)
                if each.declared_water is not None:
                    missing &= each.declared_water
                each.out[missing] = np.nan
                self.implicit_cells += int(np.count_nonzero(missing))
            yield

    def stamps(self, times: Sequence[int], levels: Collection[int], region: Region) -> list[str]:
        """For each time, text that changes whenever these levels may have. No data is read."""
        return [hash_json(_file_stamp(str(self.file.path)))] * len(times)

    def keep(self, time: int, levels: Collection[int], region: Region) -> None:
        """Note that another worker reads these fields too."""

    def _block(self, times: list[int], levels: list[int], region: Region) -> NDArray[Any]:
        """The stored numbers, as (time, level, y, x)."""
        y, x = self.file.axes.y, self.file.axes.x
        columns = indexer(region.columns)
        # NetCDF reads a list of columns one at a time, so it is faster to read them all.
        read_all = not isinstance(columns, slice) and not self.file.is_zarr
        indexers = {
            self._time: indexer(np.array(times)),
            self._level: indexer(np.array(levels)),
            y: indexer(region.rows),
            x: slice(None) if read_all else columns,
        }
        indexers.pop("", None)
        block = self.file.stored(self.name, self._fixed | indexers).transpose(*indexers).values
        block = block.reshape(len(times), len(levels), *block.shape[-2:])
        return block[..., columns] if read_all else block


class ZarrVariable(Variable):
    """A Zarr variable. It checks that chunks exist, since Zarr fills in a missing one silently."""

    def __init__(self, file: GridFile, field: GridField) -> None:
        super().__init__(file, field)
        with file.reading():
            store = file.remote.store() if file.remote else file.path
            array = zarr.open_array(store, path=self.name, mode="r")
            fill = np.full((1, 1), array.fill_value or 0, array.dtype)
            value = unpack(self._values, fill)
        if not self.missing.find(fill, value).item() and abs(value.item()) < 1e19:
            self.fill = float(np.float32(value.item()))
        self._array = array
        self._dimensions = [str(each) for each in self._values.dims]
        self._chunk = dict(zip(self._dimensions, array.shards or array.chunks, strict=True))
        self._inner_chunk = dict(zip(self._dimensions, array.chunks, strict=True))
        grid = [file.axes.y, file.axes.x]
        self._is_raw = (
            file.remote is None
            and _is_uncompressed(array.metadata.to_dict())
            and array.dtype == np.float32
            and self._dimensions[-2:] == grid
            and tuple(self._chunk[each] for each in grid) == file.shape
            and self.missing.is_stored_plainly
        )

    def read(self, requests: Sequence[FieldRequest], region: Region) -> Iterator[None]:
        if self._is_raw:
            for each in requests:
                self._read_raw(each, region)
                yield
            return
        tiles = self._tiles(region, self._chunk)
        inner_tiles = self._tiles(region, self._inner_chunk) if self._array.shards else {}
        for each, _ in zip(requests, super().read(requests, region), strict=True):
            for tile, cells in tiles.items():
                if not self._exists(key := self._key(each.time, each.level, tile)):
                    self._handle_absent_chunk(each, cells, f"{self.file}/{key}")
            # A chunk inside a Zarr shard has no file, so an absent one shows only as fill values.
            for tile, cells in inner_tiles.items():
                if (np.isnan(each.out[cells]) | (each.out[cells] == self.fill)).all():
                    key = self._key(each.time, each.level, tile)
                    self._handle_absent_chunk(each, cells, f"in {self.file}/{key}")
            yield

    def stamps(self, times: Sequence[int], levels: Collection[int], region: Region) -> list[str]:
        form = repr(self._array.metadata.to_dict() | {"shape": None})
        length = self._chunk.get(self._time, 1)
        keys = {n: self._keys([n * length], levels, region) for n in {t // length for t in times}}
        found = self._stamps_of([key for each in keys.values() for key in each])
        stamps = {n: hash_json([form, [found[key] for key in each]]) for n, each in keys.items()}
        return [stamps[time // length] for time in times]

    def chunks(self, time: int, levels: Collection[int], region: Region) -> list[str]:
        """The keys of the chunks that hold these fields."""
        return self._keys([time], levels, region)

    def _stamps_of(self, keys: list[str]) -> dict[str, Any]:
        return {key: _file_stamp(f"{self.file}/{key}") for key in keys}

    def _exists(self, key: str) -> bool:
        return os.path.isfile(f"{self.file}/{key}")

    def _read_raw(self, request: FieldRequest, region: Region) -> None:
        """Read straight from an uncompressed chunk file, which is several times as fast as Zarr."""
        path = f"{self.file}/{self._key(request.time, request.level, (0, 0))}"
        indices = self._fixed | {self._time: request.time, self._level: request.level}
        position, fields = 0, 1
        for name in self._dimensions[:-2]:
            position = position * self._chunk[name] + indices[name] % self._chunk[name]
            fields *= self._chunk[name]
        height, width = (self._chunk[name] for name in self._dimensions[-2:])
        is_direct = len(region.columns) == width
        rows = request.out if is_direct else np.empty((len(region.rows), width), np.float32)
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                found = os.lseek(descriptor, 0, os.SEEK_END)
                offset = 4 * width * (position * height + int(region.rows[0]))
                count = os.preadv(descriptor, [rows.data], offset)
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            return self._handle_absent_chunk(request, ALL_CELLS, path)
        except OSError as error:
            raise unreadable_error(path, error) from error
        if (found, count) != (size := 4 * fields * height * width, rows.nbytes):
            raise SourceError(f"{path} has {found:,} bytes, not {size:,}. Restore it.")
        if not is_direct:
            request.out[...] = rows[:, indexer(region.columns)]
        return None

    def _handle_absent_chunk(self, request: FieldRequest, cells: Any, where: str) -> None:
        """Give its cells the fill value. If that is no value, they must not include water."""
        if math.isnan(self.fill):
            if request.water is not None and request.water[cells].any():
                raise SourceError(
                    f"The chunk {where} of '{self.name}' is missing, and it covers water. Restore "
                    "it. If it held only the fill value, write the store with "
                    "write_empty_chunks=True."
                )
            request.out[cells] = np.nan
        elif request.declared_water is None or request.declared_water[cells].any():
            request.out[cells] = self.fill
            self.implicit_cells += request.out[cells].size
        else:
            request.out[cells] = np.nan

    def _tiles(self, region: Region, chunk: dict[str, int]) -> dict[Tile, tuple[Any, Any]]:
        """The chunks that a field's region touches, and the region's cells in each."""

        def along(positions: NDArray[np.intp], size: int) -> list[tuple[int, Any]]:
            starts = positions // size * size
            return [(n, indexer(np.flatnonzero(starts == n))) for n in np.unique(starts).tolist()]

        axes = self.file.axes
        pairs = product(along(region.rows, chunk[axes.y]), along(region.columns, chunk[axes.x]))
        return {(y, x): (rows, columns) for (y, rows), (x, columns) in pairs}

    def _keys(self, times: Iterable[int], levels: Collection[int], region: Region) -> list[str]:
        size = self._chunk.get(self._level, 1)
        firsts = sorted({level // size * size for level in levels})
        tiles = self._tiles(region, self._chunk)
        return [self._key(*each) for each in product(times, firsts, tiles)]

    def _key(self, time: int, level: int, tile: Tile) -> str:
        axes = self.file.axes
        indices = self._fixed | {self._time: time, self._level: level}
        indices |= {axes.y: tile[0], axes.x: tile[1]}
        chunk = tuple(indices[name] // self._chunk[name] for name in self._dimensions)
        return f"{self.name}/{self._array.metadata.encode_chunk_key(chunk)}"


class RemoteZarrVariable(ZarrVariable):
    def __init__(self, file: GridFile, field: GridField, remote: RemoteZarr) -> None:
        super().__init__(file, field)
        self._remote = remote

    def read(self, requests: Sequence[FieldRequest], region: Region) -> Iterator[None]:
        times, levels = ({getattr(each, name) for each in requests} for name in ("time", "level"))
        length = self._inner_chunk.get(self._time, 1)
        # The chunks at both ends may also hold the times of the previous and the next read.
        for time in (min(times), max(times)) if length > 1 else ():
            self.keep(time, levels, region)
        return super().read(requests, region)

    def keep(self, time: int, levels: Collection[int], region: Region) -> None:
        self._remote.keep(self.chunks(time, levels, region))

    def _stamps_of(self, keys: list[str]) -> dict[str, Any]:
        counts = (math.ceil(self._values.sizes[name] / self._chunk[name]) for name in self._chunk)
        self._remote.probe(self.name, keys, math.prod(counts))
        return {key: [str(self.file), key, self._remote.stamp(key)] for key in keys}

    def _exists(self, key: str) -> bool:
        return self._remote.stamp(key) is not None


def open_variable(file: GridFile, field: GridField) -> Variable:
    if file.remote:
        return RemoteZarrVariable(file, field, file.remote)
    return (ZarrVariable if file.is_zarr else Variable)(file, field)


def _is_uncompressed(metadata: dict[str, Any]) -> bool:
    if metadata["zarr_format"] == 2:
        return not metadata["compressor"] and not metadata["filters"] and metadata["order"] == "C"
    return list(metadata["codecs"]) == [{"name": "bytes", "configuration": {"endian": "little"}}]


def _file_stamp(path: str) -> list[Any]:
    with suppress(OSError):
        found = os.stat(path)
        return [path, found.st_size, found.st_mtime_ns, found.st_ctime_ns]
    return [path]
