"""Storing arrays that are too large for a JSON document, which refers to each by its hash.

Each array is an Arrow file of one column, with its shape and dtype in the schema's metadata.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardyard_store.errors import StoreError
from shardyard_store.io.arrow import table_to_bytes
from shardyard_store.io.folder import Folder
from shardyard_store.releases.store import StoredDataset

_REFERENCE_KEY = "$array"


def hash_array(array: NDArray[Any]) -> str:
    digest = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def with_references(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` as JSON, with each array replaced by a reference to its hash."""
    return {
        name: {_REFERENCE_KEY: hash_array(value)} if isinstance(value, np.ndarray) else value
        for name, value in values.items()
    }


@dataclass(frozen=True)
class ArrayFiles:
    """A folder of arrays, each named by its hash."""

    folder: Folder
    prefix: str

    @classmethod
    def of_releases(cls, stored: StoredDataset) -> "ArrayFiles":
        """Return the folder of the arrays that a dataset's manifests refer to in `tables`."""
        return cls(stored.folder, f"{stored.prefix}/arrays")

    def files(self, document: Mapping[str, Any]) -> dict[str, str]:
        """Map the name of each reference in `document` to its file's name in the store."""
        return {
            name: f"{self.prefix}/{value[_REFERENCE_KEY]}.arrow"
            for name, value in document.items()
            if isinstance(value, dict) and value.keys() == {_REFERENCE_KEY}
        }

    def save(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Write the arrays that are absent or damaged, and return `with_references(values)`."""
        document = with_references(values)
        for name, file in self.files(document).items():
            with suppress(StoreError):
                self.load({name: document[name]})
                continue
            self.folder.write(file, _to_bytes(values[name]))
        return document

    def load(self, document: Mapping[str, Any]) -> dict[str, Any]:
        """Replace each reference in `document` with its verified, mapped, read-only array."""
        values = dict(document)
        for name, file in self.files(document).items():
            for _ in range(self.folder.read_attempts):
                array = _from_table(self.folder.table(file))
                if array is not None and hash_array(array) == document[name][_REFERENCE_KEY]:
                    break
            else:
                where = self.folder.where(file)
                raise StoreError(f"{where} is damaged. `shardyard build` makes it again.")
            values[name] = array
        return values


def is_intact(folder: Folder, name: str) -> bool:
    """Whether an array's file matches the hash in its name. Raises MissingError."""
    data = b"".join(folder.chunks(name))
    with suppress(OSError, ValueError, pa.ArrowException):
        array = _from_table(pa.ipc.open_file(data).read_all())
        return array is not None and name.endswith(f"/{hash_array(array)}.arrow")
    return False


def _to_bytes(array: NDArray[Any]) -> bytes:
    flat = np.ascontiguousarray(array).reshape(-1)
    # Arrow packs booleans into bits, which NumPy could not map.
    column = flat.view(np.uint8) if flat.dtype == np.bool_ else flat
    metadata = {"shape": json.dumps(array.shape), "dtype": array.dtype.name}
    return table_to_bytes(pa.table({"values": column}, metadata=metadata))


def _from_table(table: pa.Table) -> NDArray[Any] | None:
    with suppress(KeyError, TypeError, ValueError, pa.ArrowException):
        table.validate(full=True)
        metadata = table.schema.metadata
        flat: NDArray[Any] = table["values"].to_numpy().view(metadata[b"dtype"].decode())
        return flat.reshape(json.loads(metadata[b"shape"]))
    return None
