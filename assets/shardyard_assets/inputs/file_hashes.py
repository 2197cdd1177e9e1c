"""The hashes of a source's files: an Arrow file in the store, searched in a temporary database."""

import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress

import pyarrow as pa

from shardyard_assets.inputs.listing import SourceFile
from shardyard_assets.spilling.containers import batches, temporary_database, temporary_space
from shardyard_store.io.local import LocalFolder

_SCHEMA = pa.schema(
    {
        "path": pa.large_binary(),
        "size": pa.int64(),
        "modified": pa.int64(),
        "changed": pa.int64(),
        "digest": pa.large_string(),
    }
)
_FILE = "path, size, modified, changed"
_TABLES = f"""
    CREATE TABLE hashes ({_FILE}, digest, PRIMARY KEY ({_FILE})) WITHOUT ROWID;
    CREATE TABLE used ({_FILE})
"""
_BATCH_ROWS = 8192


class FileHashes:
    """Maps a file, with its size and times, to its hash. Several threads may use it."""

    def __init__(self, folder: LocalFolder, name: str) -> None:
        self._folder = folder
        self._name = name
        self._database = temporary_database(self, _TABLES)
        self._lock = threading.Lock()
        self._loaded: SourceFile | None = None
        """The state of the Arrow file when it was last read or written."""
        self._uses = 0
        self._has_news = False
        with temporary_space():
            self._load()

    def look_up(self, files: Sequence[SourceFile]) -> list[str]:
        """Return each file's hash, or '' if it has none. `save` keeps the hashes of these files."""
        with self._lock, temporary_space():
            rows = [(path.encode(errors="surrogateescape"), a, b, c) for path, a, b, c in files]
            self._database.executemany("INSERT INTO used VALUES (?, ?, ?, ?)", rows)
            found = self._database.execute(
                f"SELECT coalesce(digest, '') FROM used LEFT JOIN hashes USING ({_FILE}) "
                "WHERE used.rowid > ? ORDER BY used.rowid",
                (self._uses,),
            ).fetchall()
            self._uses += len(rows)
        return [digest for (digest,) in found]

    def add(self, hashed: Iterable[tuple[SourceFile, str]]) -> None:
        rows = [
            (path.encode(errors="surrogateescape"), a, b, c, digest)
            for (path, a, b, c), digest in hashed
        ]
        with self._lock, temporary_space():
            written = self._database.executemany(
                f"INSERT INTO hashes VALUES (?, ?, ?, ?, ?) ON CONFLICT ({_FILE}) "
                "DO UPDATE SET digest = excluded.digest WHERE digest != excluded.digest",
                rows,
            )
            self._has_news |= written.rowcount > 0

    def save(self) -> None:
        """If any hash is new, write those of the files that were looked up."""
        with self._lock, temporary_space():
            if not self._has_news:
                return
            self._load()  # another build may have saved hashes in the meantime
            rows = self._database.execute(
                f"SELECT {_FILE}, digest FROM (SELECT DISTINCT * FROM used) "
                f"CROSS JOIN hashes USING ({_FILE})"
            )
            with self._folder.scratch() as scratch:
                with pa.ipc.new_file(str(scratch / "hashes"), _SCHEMA) as writer:
                    for batch in batches(rows, _BATCH_ROWS):
                        writer.write(pa.record_batch(list(zip(*batch, strict=True)), _SCHEMA))
                self._folder.adopt(scratch / "hashes", self._name)
            with suppress(OSError):
                self._loaded = SourceFile.at(self._folder.path(self._name))
            self._has_news = False

    def _load(self) -> None:
        """Add the saved hashes, unless they are loaded already. A damaged file adds fewer."""
        with suppress(OSError, pa.ArrowException, KeyError):
            if (state := SourceFile.at(self._folder.path(self._name))) == self._loaded:
                return
            self._loaded = state
            with pa.OSFile(state.path) as file:  # mapped pages would count as the process's memory
                reader = pa.ipc.open_file(file)
                for batch in map(reader.get_batch, range(reader.num_record_batches)):
                    batch.validate(full=True)
                    for start in range(0, len(batch), _BATCH_ROWS):
                        columns = (batch[x][start : start + _BATCH_ROWS] for x in _SCHEMA.names)
                        self._database.executemany(
                            "INSERT OR IGNORE INTO hashes VALUES (?, ?, ?, ?, ?)",
                            zip(*(column.to_pylist() for column in columns), strict=True),
                        )
