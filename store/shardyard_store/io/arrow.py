"""Arrow IPC files, uncompressed so that readers can memory-map them."""

import os
from typing import Literal

import pyarrow as pa

from shardyard_store.errors import MissingError, StoreError
from shardyard_store.io.network_disk import map_file


def table_to_bytes(table: pa.Table) -> bytes:
    """Serialise a table as one record batch, so that the bytes do not depend on its chunking."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    data: bytes = sink.getvalue().to_pybytes()
    return data


def map_table(path: str | os.PathLike[str], *, removable: bool = False) -> pa.Table:
    """Memory-map a table. The mapping lives as long as the table, and keeps no file open.

    Pass `removable` if `gc` may remove the file meanwhile. On NFS it is then read, not mapped.
    """
    try:
        if removable:
            return pa.ipc.open_file(map_file(path)).read_all()
        with pa.memory_map(os.fspath(path)) as file:
            return pa.ipc.open_file(file.read_buffer()).read_all()
    except FileNotFoundError as error:
        raise MissingError(os.fspath(path)) from error
    except (OSError, pa.ArrowException) as error:
        raise StoreError(
            f"Cannot read {path}: {error}. If it is damaged, delete it and run `shardyard build`."
        ) from error


def integers(array: pa.Array, code: Literal["i", "I", "q"] = "q") -> memoryview:
    """View an array's values or offsets as a memoryview, which indexes faster than NumPy."""
    return memoryview(array.buffers()[1] or b"").cast(code)[array.offset :]
