"""Folders written by `save_to_disk` of the `datasets` library, read with pyarrow alone.

Such a folder holds Arrow streams, which `state.json` lists, and `dataset_info.json`, which
describes the columns. A `DatasetDict` is a folder of such folders, one for each split.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardyard_store.errors import SampleError, SourceError
from shardyard_store.io.nesting import parse_json

_HINT = "Copy the folder again, or write it again with save_to_disk."


@dataclass(frozen=True)
class SavedDataset:
    files: tuple[Path, ...]
    features: dict[str, Any]
    """Each column's description, as `datasets` wrote it."""
    fingerprint: str

    @property
    def image_columns(self) -> list[str]:
        return [
            name for name, feature in self.features.items() if _feature_type(feature) == "Image"
        ]

    def class_names(self, column: str) -> list[str] | None:
        """The class names of a column of labels or label lists, or None if it has none."""
        feature = self.features.get(column)
        if isinstance(feature, list) and feature:
            feature = feature[0]
        elif _feature_type(feature) in ("List", "LargeList", "Sequence"):
            feature = self.features[column].get("feature")
        if isinstance(feature, dict) and _feature_type(feature) == "ClassLabel":
            return [str(name) for name in feature.get("names") or ()] or None
        return None


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def saved_splits(folder: Path) -> list[str] | None:
    """The splits of a saved `DatasetDict`, or None if the folder is not one."""
    if not (path := folder / "dataset_dict.json").is_file():
        return None
    return [str(split) for split in _read_json(path).get("splits", ())]


def open_saved_dataset(folder: Path) -> SavedDataset:
    """Read the folder's description. No Arrow file is opened."""
    state = _read_json(folder / "state.json")
    features = _read_json(folder / "dataset_info.json").get("features") or {}
    try:
        files = tuple(folder / entry["filename"] for entry in state["_data_files"])
    except (KeyError, TypeError) as error:
        raise SourceError(f"{folder / 'state.json'} lists no data files. {_HINT}") from error
    return SavedDataset(files, features, str(state.get("_fingerprint")))


def map_stream(path: str | os.PathLike[str]) -> pa.Table:
    """Memory-map one of the folder's Arrow files. The mapping lives as long as the table."""
    try:
        with pa.memory_map(os.fspath(path)) as file:
            table = pa.ipc.open_stream(file).read_all()
            # pyarrow does not notice a stream that is truncated between two batches.
            if file.read_at(8, file.size() - 8) != b"\xff\xff\xff\xff\0\0\0\0":
                raise OSError("it stops before the stream's end mark")
            return table
    except FileNotFoundError as error:
        raise SourceError(f"{path} is missing. {_HINT}") from error
    except (OSError, pa.ArrowException) as error:
        raise SourceError(f"{path} is truncated or damaged: {error}. {_HINT}") from error


def image_bytes(cell: object, folder: Path) -> bytes:
    """The encoded image in a cell: the cell's own bytes, or those of the file that it names."""
    if isinstance(cell, dict):
        if cell.get("bytes") is None and cell.get("path"):
            path: Path = folder / cell["path"]
            try:
                return path.read_bytes()
            except OSError as error:
                raise SourceError(f"Cannot read {path}: {error.strerror}. {_HINT}") from error
        cell = cell.get("bytes")
    if not isinstance(cell, bytes):
        found = "nothing" if cell is None else f"a {type(cell).__name__}"
        raise SampleError(f"its image column holds {found}, not an encoded image")
    return cell


def _feature_type(feature: object) -> object:
    return feature.get("_type") if isinstance(feature, dict) else None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = parse_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SourceError(f"Cannot read {path}: {error}. {_HINT}") from error
    if not isinstance(value, dict):
        raise SourceError(f"{path} is not what save_to_disk writes. {_HINT}")
    return value
