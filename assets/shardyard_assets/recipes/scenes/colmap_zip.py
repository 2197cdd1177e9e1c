"""Reading a scene's `colmap.zip` in memory."""

import io
import struct
import zipfile
import zlib
from collections.abc import Sequence

from shardyard_store.errors import SampleError
from shardyard_store.formats.hoho.colmap import (
    MODEL_FILES,
    PosedImage,
    Reconstruction,
    read_colmap,
    read_images,
)

_MAX_FILE_BYTES = 2 << 30
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field


def read_colmap_zip(data: bytes) -> Reconstruction:
    """Read the model in the zip's root, or in its only folder that has one. Raises SampleError."""
    return read_colmap(_extract(data, MODEL_FILES))


def read_zipped_images(data: bytes) -> dict[int, PosedImage]:
    """Like `read_colmap_zip`, but read only the model's images."""
    return read_images(_extract(data, ("cameras", "images")))


def _extract(data: bytes, stems: Sequence[str]) -> dict[str, bytes]:
    # Decompressing with zipfile would take an eighth of the time that a scene needs.
    from imagecodecs import deflate_decode

    files = {}
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        for member in map(archive.getinfo, _model_paths(archive.namelist())):
            name = member.filename.rpartition("/")[2]
            if name.partition(".")[0] not in stems:
                continue
            if member.file_size > _MAX_FILE_BYTES:
                raise ValueError(f"{member.filename} claims more than 2 GiB")
            if member.compress_type == zipfile.ZIP_DEFLATED and member.file_size:
                content = bytes(
                    deflate_decode(_compressed_bytes(data, member), raw=True, out=member.file_size)
                )
                if zlib.crc32(content) != member.CRC:
                    raise ValueError(f"{member.filename} fails its checksum")
            else:
                content = archive.read(member)
            files[name] = content
    except MemoryError:
        raise
    except Exception as error:  # each codec has its own error types
        raise SampleError(f"colmap.zip cannot be read: {error}") from error
    return files


def _compressed_bytes(data: bytes, member: zipfile.ZipInfo) -> bytes:
    lengths = _LOCAL_HEADER.unpack_from(data, member.header_offset)
    start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
    return data[start : start + member.compress_size]


def _model_paths(names: Sequence[str]) -> list[str]:
    present = set(names)
    folders = {name[: name.rfind("/") + 1] for name in names}
    models = {
        folder: paths
        for folder in folders
        for suffix in ("txt", "bin")  # binary wins over text, as in COLMAP
        if present.issuperset(paths := [f"{folder}{stem}.{suffix}" for stem in MODEL_FILES])
    }
    if "" not in models and len(models) != 1:
        raise ValueError("its root lacks cameras, images or points3D, as .txt or as .bin")
    return models.get("") or models.popitem()[1]
