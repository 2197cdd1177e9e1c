"""The hashes of the inputs from which a model computed a record.

A shard's `samples.arrow` has a string column `input:NAME` for each input that the model saw, other
than `key`. A null means that the hash is unknown. `Join` compares these columns with what the
record's partners hold.

    input:image   `image_hashes` of the parent's `samples.arrow`
    input:NAME    `hash_input` of the value: for a column of the parent's sample table, such as
                  `text` or `label`, the value in that table, after any view has replaced it
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from shardyard_store.hashing import hash_bytes, hash_json

IMAGE = "image"
INPUT_PREFIX = "input:"


def input_column(name: str) -> str:
    return INPUT_PREFIX + name


def hash_input(value: Any) -> str:
    """Hash text, bytes, a number, None, a NumPy array or a list of those."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray):
        content = hash_bytes(value.astype(value.dtype.newbyteorder("<")).tobytes())
        return hash_json({"array": [value.dtype.name, value.shape, content]})
    if isinstance(value, bytes):
        return hash_json({"bytes": hash_bytes(value)})
    if isinstance(value, list | tuple):
        return hash_json(list(map(hash_input, value)))
    is_json = value is None or isinstance(value, str | int | float)
    return hash_json(value if is_json else {"other": str(value)})


def image_hashes(stored: pa.Table) -> pa.ChunkedArray | None:
    """Return the hash of each sample's source image, given a `samples.arrow`.

    A record that is derived from an image keeps the image's hash.
    """
    names = (input_column(IMAGE), "media_hash", "content_hash")
    return next((stored[name] for name in names if name in stored.column_names), None)


def recorded_inputs(stored: pa.Table, tables: Mapping[str, Any]) -> dict[str, pa.ChunkedArray]:
    """Return the input hashes in a `samples.arrow` by input, given the release's tables."""
    names = [name for name in stored.column_names if name.startswith(INPUT_PREFIX)]
    inputs = {name.removeprefix(INPUT_PREFIX): stored[name] for name in names}
    if not inputs and "latents" in tables and tables.get("kind") == "images":
        return {IMAGE: stored["media_hash"]}  # where `posteriors` records it in format 1
    return inputs
