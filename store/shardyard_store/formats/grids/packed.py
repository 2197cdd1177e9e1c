"""The packed form: normalised (time, channel, y, x) floats in Zarr v3, a chunk per time.

A chunk holds only raw values, so this module writes and memory-maps it without a Zarr library. The
bytes then depend on no library's version, and a training node needs no Zarr library.

A cell with no value holds 0. At a time that has such cells on water, a value that is exactly zero
is stored as -0, so the two can be told apart with no further array.
"""

import json
import math
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardyard_store.errors import StoreError
from shardyard_store.formats.grids.grid import Floats, Grid, Mask
from shardyard_store.formats.grids.metadata import Coordinate
from shardyard_store.formats.grids.times import NO_CALENDAR, UNITS, Times
from shardyard_store.io.network_disk import looking_again

VARIABLE = "fields"
CHECKSUMS = "crc32"
"""The sample table's column with the CRC-32 of each channel of a time's chunk."""


def stored_type(tables: Mapping[str, Any]) -> np.dtype[Any]:
    """The type of the values in a release's chunks."""
    return np.dtype("<f2" if tables.get("dtype") == "float16" else "<f4")


def dimensions_of(grid: Grid) -> tuple[str, ...]:
    """The dimensions of one state."""
    return "channel", *grid.dimensions


def chunk_name(time: int) -> str:
    return f"{VARIABLE}/c/{time}/0/0/0"


def chunk_to_write(folder: Path, time: int) -> Path:
    """Create the folder of a time's chunk, and return the chunk's path."""
    path = folder / chunk_name(time)
    path.parent.mkdir(parents=True)
    return path


def encode_state(state: Floats, dtype: np.dtype[Any], valid: Mask | None) -> NDArray[Any]:
    """A normalised state as it is stored. Pass `valid` if some of its water has no value."""
    with np.errstate(over="ignore"):
        stored = np.ascontiguousarray(state, dtype)
    if valid is not None:
        stored[valid & (stored == 0)] = -0.0
    return stored


def cells_without_value(state: Floats) -> Mask:
    """Return the land and the water without a value, for a time that has such water."""
    found: Mask = state.view(np.int32) == 0
    return found


def write_state(folder: Path, time: int, stored: NDArray[Any]) -> None:
    chunk_to_write(folder, time).write_bytes(stored.data)


def checksums(stored: NDArray[Any]) -> list[int]:
    return [zlib.crc32(field.data) for field in stored]


def map_state(
    path: str | os.PathLike[str], shape: Sequence[int], dtype: np.dtype[Any]
) -> NDArray[Any]:
    """Memory-map a chunk. The mapping lives as long as the array, and keeps no file open."""
    try:
        with pa.memory_map(os.fspath(path)) as file:
            return np.frombuffer(file.read_buffer(), dtype).reshape(shape)
    except (OSError, ValueError) as error:
        raise unusable_chunk_error(path) from error


def read_channels(
    path: str, shape: Sequence[int], dtype: np.dtype[Any], channels: slice
) -> NDArray[Any]:
    """Read consecutive channels of a chunk, each of `shape`, without mapping it."""
    size = dtype.itemsize * math.prod(shape)
    count = channels.stop - channels.start
    try:
        with looking_again(pa.OSFile, path) as file:
            data = file.read_at(count * size, channels.start * size)
        return np.frombuffer(data, dtype).reshape(count, *shape)
    except (OSError, ValueError) as error:
        raise unusable_chunk_error(path) from error


def unusable_chunk_error(path: str | os.PathLike[str]) -> StoreError:
    return StoreError(
        f"The chunk {path} is missing, unreadable or of another size. Its release may have been "
        "removed. Run `shardyard build`, or pin a version that is still there."
    )


def write_description(
    folder: Path,
    grid: Grid,
    times: Times,
    dtype: np.dtype[Any],
    more: Mapping[str, Coordinate] = {},
    coordinates: Sequence[str] = (),
    attributes: Mapping[str, Any] = {},
) -> None:
    """Write all of a Zarr store except its states: metadata, coordinates, statistics and `more`.

    `coordinates` names those of `more` that xarray should show as coordinates.
    """
    is_regular = grid.latitudes.ndim == 1
    dates = {} if times.calendar == NO_CALENDAR else {"units": UNITS, "calendar": times.calendar}
    small_arrays = {
        "time": Coordinate(("time",), times.seconds, dates),
        "channel": Coordinate(("channel",), np.array(grid.channels.names, object)),
        "lat": Coordinate(("lat",) if is_regular else grid.dimensions, grid.latitudes),
        "lon": Coordinate(("lon",) if is_regular else grid.dimensions, grid.longitudes),
        "mean": Coordinate(("channel",), grid.mean),
        "std": Coordinate(("channel",), grid.std),
        **more,
    }
    shape, dimensions = grid.mask.shape, ("time", *dimensions_of(grid))
    arrays = {VARIABLE: _metadata(dimensions, dtype.name, (len(times), *shape), (1, *shape))}
    if auxiliary := dict.fromkeys([*(() if is_regular else ("lat", "lon")), *coordinates]):
        attributes = {**attributes, "coordinates": " ".join(auxiliary)}
    for name, (dimensions, array, described) in small_arrays.items():
        data_type = "string" if array.dtype == object else array.dtype.name
        chunk = [max(1, size) for size in array.shape]
        arrays[name] = _metadata(dimensions, data_type, array.shape, chunk)
        arrays[name]["attributes"] = dict(described)
        _write(folder.joinpath(name, "c", *"0" * array.ndim), _encode(array))
    for name, metadata in arrays.items():
        _write(folder / name / "zarr.json", json.dumps(metadata).encode())
    channels = {"prognostic": grid.channels.prognostic, "boundary": grid.channels.boundary}
    group = {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": channels | dict(attributes),
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": arrays},
    }
    _write(folder / "zarr.json", json.dumps(group).encode())


def _metadata(
    dimensions: Sequence[str], data_type: str, shape: Sequence[int], chunk: Sequence[int]
) -> dict[str, Any]:
    codec = {"name": "bytes", "configuration": {"endian": "little"}}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": data_type,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        # Floats are filled with NaN, so that no Zarr reader mistakes a lost chunk for zeros.
        "fill_value": {"string": "", "bool": False}.get(
            data_type, 0 if "int" in data_type else "NaN"
        ),
        "codecs": [{"name": "vlen-utf8", "configuration": {}} if data_type == "string" else codec],
        "dimension_names": dimensions,
        "attributes": {},
    }


def _encode(array: NDArray[Any]) -> bytes:
    """The bytes of a single-chunk array: little-endian numbers, or strings as `vlen-utf8`."""
    if array.dtype != object:
        return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    texts = [text.encode() for text in array]
    return struct.pack("<I", len(texts)) + b"".join(struct.pack("<I", len(t)) + t for t in texts)


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
