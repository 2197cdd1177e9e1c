"""Parsing COLMAP's sparse reconstructions, in text or binary form, from memory.

pycolmap is not used because it reads only from a folder, and takes several times as long.
"""

import codecs
import io
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardyard_store.errors import SampleError

Floats = npt.NDArray[np.float64]
Integers = npt.NDArray[np.int64]
T = TypeVar("T")

MODEL_FILES = ("cameras", "images", "points3D")


class _CameraModel(NamedTuple):
    name: str
    parameters: int
    focal_lengths: int


_CAMERA_MODELS = (  # indexed by COLMAP's model id
    _CameraModel("SIMPLE_PINHOLE", 3, 1),
    _CameraModel("PINHOLE", 4, 2),
    _CameraModel("SIMPLE_RADIAL", 4, 1),
    _CameraModel("RADIAL", 5, 1),
    _CameraModel("OPENCV", 8, 2),
)
_POINT = np.dtype([("id", "<i8"), ("xyz", "<f8", 3), ("rgb", "u1", 3), ("error", "<f8")])


class Intrinsics(NamedTuple):
    """A pinhole camera, in pixels. Distortion is left out."""

    width: float
    height: float
    fx: float
    fy: float
    cx: float
    cy: float


@dataclass(frozen=True)
class PosedImage:
    name: str
    intrinsics: Intrinsics
    rotation: Floats
    translation: Floats
    """A world point X has the camera coordinates rotation · X + translation."""


@dataclass(frozen=True)
class Points:
    """The 3D points, one row each, and the images that see them."""

    ids: Integers
    xyz: Floats
    rgb: npt.NDArray[np.uint8]
    errors: Floats
    track_rows: Integers
    track_images: Integers
    """Point `track_rows[i]` is seen by the image with the id `track_images[i]`."""


@dataclass(frozen=True)
class Reconstruction:
    images: Mapping[int, PosedImage]
    points: Points
    """Sorted by id, whatever the file's order. No track lists an image twice."""


def read_colmap(files: Mapping[str, bytes]) -> Reconstruction:
    """Parse the three model files, given as bytes by file name. Raises SampleError."""
    images = read_images(files)
    return Reconstruction(images, _parse(files, "points3D", _binary_points, _text_points, images))


def read_images(files: Mapping[str, bytes]) -> dict[int, PosedImage]:
    """Parse a model's images by id, without its points, which take most of the time."""
    cameras = _parse(files, "cameras", _binary_cameras, _text_cameras)
    return _parse(files, "images", _binary_images, _text_images, cameras)


def _parse(
    files: Mapping[str, bytes],
    part: str,
    as_binary: Callable[..., T],
    as_text: Callable[..., T],
    *args: Any,
) -> T:
    binary = "cameras.bin" in files
    name = f"{part}.{'bin' if binary else 'txt'}"
    try:
        return (as_binary if binary else as_text)(files[name], *args)
    except (ValueError, IndexError, OverflowError, struct.error) as error:
        raise SampleError(f"COLMAP's {name} is truncated or corrupt: {error}") from error


def _camera_model(name_or_number: str | int) -> _CameraModel:
    for number, model in enumerate(_CAMERA_MODELS):
        if name_or_number in (number, model.name):
            return model
    supported = ", ".join(model.name for model in _CAMERA_MODELS)
    raise SampleError(f"the camera model {name_or_number} is not supported, only {supported}")


def _intrinsics(
    model: _CameraModel, width: int, height: int, values: Sequence[float]
) -> Intrinsics:
    if len(values) != model.parameters:
        raise ValueError(f"a {model.name} camera has {len(values)} parameters")
    focal = model.focal_lengths
    camera = Intrinsics(width, height, values[0], values[focal - 1], *values[focal : focal + 2])
    if not np.isfinite(camera).all() or min(camera[:4]) <= 0:
        raise ValueError("a camera's size or focal length is not positive")
    return camera


def _image(name: str, pose: Sequence[float], intrinsics: Intrinsics | None) -> PosedImage:
    if intrinsics is None:
        raise ValueError(f"the camera of '{name}' is not listed")
    if not np.isfinite(pose).all() or not (norm := np.linalg.norm(pose[:4])):
        raise ValueError(f"the pose of '{name}' is not valid")
    w, x, y, z = np.divide(pose[:4], norm)
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    rotation = np.eye(3) + 2 * w * cross + 2 * cross @ cross
    return PosedImage(name, intrinsics, rotation, np.array(pose[4:]))


def _points(
    table: Any, lengths: Integers, image_ids: Integers, images: Mapping[int, Any]
) -> Points:
    """Validate and sort the points.

    `table` has the columns of `_POINT`. `image_ids` is all tracks concatenated, and `lengths` has
    the length of each.
    """
    ids, xyz, errors = table["id"], table["xyz"], table["error"]
    if not (np.isfinite(xyz).all() and np.isfinite(errors).all()):
        raise ValueError("a point is not finite")
    known = np.array(sorted(images), np.int64)
    if not (listed := np.isin(image_ids, known)).all():
        raise ValueError(f"a track names the image {image_ids[~listed][0]}, which is not listed")
    order = np.argsort(ids, kind="stable")
    rows = np.empty_like(order)
    rows[order] = np.arange(len(order))
    pairs = np.sort(np.repeat(rows, lengths) * len(known) + np.searchsorted(known, image_ids))
    track_rows, numbers = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], len(known))
    rgb = table["rgb"][order]
    return Points(ids[order], xyz[order], rgb, errors[order], track_rows, known[numbers])


def _lines(data: bytes) -> Iterator[bytes]:
    lines = (line.strip() for line in io.BytesIO(data.removeprefix(codecs.BOM_UTF8)))
    return (line for line in lines if not line.startswith(b"#"))


def _text_cameras(data: bytes) -> dict[int, Intrinsics]:
    cameras = {}
    for line in filter(None, _lines(data)):
        number, name, width, height, *values = line.decode().split()
        cameras[int(number)] = _intrinsics(
            _camera_model(name), int(width), int(height), [*map(float, values)]
        )
    return cameras


def _text_images(data: bytes, cameras: Mapping[int, Intrinsics]) -> dict[int, PosedImage]:
    images = {}
    lines = _lines(data)
    for line in filter(None, lines):
        number, *pose, camera, name = line.decode().split(maxsplit=9)
        if len(pose) != 7:
            raise ValueError(f"the line of the image {number} is too short")
        images[int(number)] = _image(name, [*map(float, pose)], cameras.get(int(camera)))
        # The next line lists 2D points, three values each, and is skipped. Ten values would be the
        # next image's line, which means that this one is missing.
        if len(next(lines, b"")[:4096].split()) == 10:
            raise ValueError(f"the line of 2D points after '{name}' is missing")
    return images


def _text_points(data: bytes, images: Mapping[int, PosedImage]) -> Points:
    text = pa.array([data.removeprefix(codecs.BOM_UTF8)], pa.large_string())
    lines = pc.ascii_trim_whitespace(pc.split_pattern(text, "\n").values)
    is_point = pc.and_not(pc.not_equal(lines, ""), pc.starts_with(lines, "#"))
    lines = pc.ascii_split_whitespace(lines.filter(is_point))
    tokens, bounds = lines.values, lines.offsets.to_numpy().astype(np.int64)
    starts = bounds[:-1]
    lengths, odd = np.divmod(np.diff(bounds) - 8, 2)
    if odd.any() or (lengths < 0).any():
        raise ValueError("a point's line has a wrong number of values")

    def numbers(positions: Any, kind: pa.DataType) -> Any:
        return tokens.take(positions.reshape(-1)).cast(kind).to_numpy().reshape(positions.shape)

    table = {
        "id": numbers(starts, pa.int64()),
        "xyz": numbers(starts[:, None] + [1, 2, 3], pa.float64()),
        "rgb": numbers(starts[:, None] + [4, 5, 6], pa.uint8()),
        "error": numbers(starts + 7, pa.float64()),
    }
    return _points(
        table, lengths, numbers(_strided_ranges(starts + 8, lengths, 2), pa.int64()), images
    )


def _strided_ranges(starts: Integers, lengths: Integers, step: int) -> Integers:
    """Concatenate, for each start and length, that many positions spaced `step` apart."""
    before = np.cumsum(lengths) - lengths
    positions: Integers = (
        np.repeat(starts - before * step, lengths) + np.arange(lengths.sum()) * step
    )
    return positions


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.offset = 0

    def unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(layout, self.data, self.offset)
        self.offset += struct.calcsize(layout)
        return values

    def entries(self) -> Iterator[int]:
        """Read the entry count, and yield once per entry. Then check that the file ends there."""
        yield from range(*self.unpack("<Q"))
        if self.offset != len(self.data):
            raise ValueError("its size does not fit its entries")


def _binary_cameras(data: bytes) -> dict[int, Intrinsics]:
    cameras, cursor = {}, _Cursor(data)
    for _ in cursor.entries():
        number, kind, width, height = cursor.unpack("<IiQQ")
        model = _camera_model(kind)
        cameras[number] = _intrinsics(model, width, height, cursor.unpack(f"<{model.parameters}d"))
    return cameras


def _binary_images(data: bytes, cameras: Mapping[int, Intrinsics]) -> dict[int, PosedImage]:
    images, cursor = {}, _Cursor(data)
    for _ in cursor.entries():
        number, *pose, camera = cursor.unpack("<I7dI")
        name, points = cursor.unpack(f"<{data.index(0, cursor.offset) - cursor.offset}sxQ")
        cursor.offset += 24 * points
        images[number] = _image(name.decode(), pose, cameras.get(camera))
    return images


def _binary_points(data: bytes, images: Mapping[int, PosedImage]) -> Points:
    headers, tracks, cursor = [], [], _Cursor(data)
    for _ in cursor.entries():
        header, length = cursor.unpack(f"<{_POINT.itemsize}sQ")
        headers.append(header)
        tracks.append(data[cursor.offset : cursor.offset + 8 * length])
        cursor.offset += 8 * length
    lengths = np.array([len(track) // 8 for track in tracks], np.int64)
    image_ids = np.frombuffer(b"".join(tracks), "<u4")[::2].astype(np.int64)
    return _points(np.frombuffer(b"".join(headers), _POINT), lengths, image_ids, images)
