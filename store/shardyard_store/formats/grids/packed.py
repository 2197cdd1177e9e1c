"""The packed form: normalised (time, channel, lat, lon) float32 in Zarr v3, a chunk per time.

A chunk holds only raw values, so this module writes and memory-maps it without a Zarr library. The
bytes then depend on no library's version, and a training node needs no Zarr library.
"""

import json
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
from shardyard_store.formats.grids.grid import Floats, Grid
from shardyard_store.formats.grids.times import UNITS, Times

VARIABLE = "fields"
DIMENSIONS = ("time", "channel", "lat", "lon")
CHECKSUMS = "crc32"
"""The sample table's column with the CRC-32 of each channel of a time's chunk."""
Described = tuple[Sequence[str], NDArray[Any]]
"""An array's dimension names, and the array."""


def chunk_name(time: int) -> str:
    return f"{VARIABLE}/c/{time}/0/0/0"


def chunk_to_write(folder: Path, time: int) -> Path:
    """Create the folder of a time's chunk, and return the chunk's path."""
    path = folder / chunk_name(time)
    path.parent.mkdir(parents=True)
    return path


def write_state(folder: Path, time: int, state: Floats) -> None:
    chunk_to_write(folder, time).write_bytes(np.ascontiguousarray(state, "<f4").data)


def checksums(state: Floats) -> list[int]:
    return [zlib.crc32(np.ascontiguousarray(field, "<f4").data) for field in state]


def map_state(path: str | os.PathLike[str], shape: Sequence[int]) -> Floats:
    """Memory-map a chunk. The mapping lives as long as the array, and keeps no file open."""
    try:
        with pa.memory_map(os.fspath(path)) as file:
            return np.frombuffer(file.read_buffer(), "<f4").reshape(shape)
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
    more: Mapping[str, Described] = {},
    attributes: Mapping[str, Any] = {},
) -> None:
    """Write all of a Zarr store except its states: metadata, coordinates, statistics and `more`."""
    small_arrays: dict[str, Described] = {
        "time": (["time"], times.seconds),
        "channel": (["channel"], np.array(grid.channels.names, object)),
        "lat": (["lat"], grid.latitudes),
        "lon": (["lon"], grid.longitudes),
        "mean": (["channel"], grid.mean),
        "std": (["channel"], grid.std),
        **more,
    }
    shape = grid.mask.shape
    arrays = {VARIABLE: _metadata(DIMENSIONS, "float32", (len(times), *shape), (1, *shape))}
    for name, (dimensions, array) in small_arrays.items():
        data_type = "string" if array.dtype == object else array.dtype.name
        arrays[name] = _metadata(dimensions, data_type, array.shape, array.shape)
        _write(folder.joinpath(name, "c", *"0" * array.ndim), _encode(array))
    arrays["time"]["attributes"] = {"units": UNITS, "calendar": times.calendar}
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
        "fill_value": {"string": "", "bool": False, "int64": 0}.get(data_type, "NaN"),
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
