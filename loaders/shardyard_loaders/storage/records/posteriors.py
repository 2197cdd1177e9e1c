"""Opening posteriors: from a release, or from a legacy dump converted in the node's cache."""

import io
import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardyard_loaders.storage.index_cache import IndexCache, Stamp, Summary, unchanged
from shardyard_loaders.storage.opening import Location
from shardyard_loaders.storage.records.storage import RecordStorage, is_ref, released_records
from shardyard_store.errors import SampleError, SourceError, StoreError, UsageError
from shardyard_store.errors.messages import one_line
from shardyard_store.formats.posteriors import dump
from shardyard_store.formats.posteriors.record import Posterior
from shardyard_store.formats.records.arrow_file import RecordFile, RecordWriter
from shardyard_store.formats.records.fields import fields_from_json, fields_to_json
from shardyard_store.hashing import hash_bytes, hash_json
from shardyard_store.releases.manifest import VERSION_LENGTH
from shardyard_store.releases.release import open_release, wrong_class_error

_FILES_PER_SHARD = 512
_PLACEHOLDER = Posterior(np.empty((0, 0), np.float32), None, 0, 0, ())


@dataclass(frozen=True)
class PosteriorStorage:
    records: RecordStorage
    tables: Mapping[str, Any]
    """The release's tables. A dump has only `config` and part of `latents`."""
    in_place: bool
    """True for a dump. Its records have a field `problem`: why the file is unusable, or ""."""


def open_posteriors(
    data: Location, split: str | None, store: Location | None, limit: int | None
) -> PosteriorStorage:
    if not is_ref(data):
        return _open_in_place(_dump_folder(data, split), limit)
    release = open_release(str(data), store)
    if "latents" not in release.manifest.tables:
        raise wrong_class_error(release.ref, release.manifest.base_recipe, "posteriors")
    return PosteriorStorage(released_records(release, split), release.manifest.tables, False)


def _dump_folder(data: Location, split: str | None) -> Path:
    location = os.path.abspath(os.path.expanduser(data))
    given = Path(location.replace("{split}", split or "train"))
    if not given.is_dir():
        raise SourceError(f"{given} is not a folder. Name a folder of .pt files, or a REF.")
    if split is None and dump.sample_names(given):
        return given
    folder = dump.split_folder(given, split or "train")
    if folder == given and split not in (None, "train", given.name) and "{split}" not in location:
        raise UsageError(f"{given} has no subfolder '{split}'. To read its files, leave split out.")
    return folder


def _open_in_place(folder: Path, limit: int | None) -> PosteriorStorage:
    names = dump.sample_names(folder)[:limit]
    if not names:
        raise SourceError(f"{folder} holds no samples. Name the folder that has the .pt files.")
    config = dump.read_config(folder)
    by_stamp = {}
    for start in range(0, len(names), _FILES_PER_SHARD):
        files = names[start : start + _FILES_PER_SHARD]
        shard = _DumpShard(str(folder), start, len(files), _combined_stamp(_stamps(folder, files)))
        by_stamp[shard.stamp] = shard, files
    merged = IndexCache().summary(
        str(folder), list(by_stamp), lambda stamp: _summarise(*by_stamp[stamp]), _merge
    )
    if merged["channels"] is None:
        raise SourceError(f"No file in {folder} can be used. {merged['problems'][0]}.")
    if problems := merged["problems"]:
        warnings.warn(
            one_line(
                f"{len(problems):,} of the {len(names):,} files in {folder} cannot be used, and "
                f"raise when they are read, unless on_error='skip'. {problems[0]}."
            ),
            stacklevel=4,
        )
    if merged["clamped"]:
        warnings.warn(
            one_line(
                f"In {merged['clamped']:,} of the files in {folder}, m_len is above the stored "
                "steps. `lengths` is clamped to them, and `frames` keeps m_len."
            ),
            stacklevel=4,
        )
    shards = [shard for shard, _ in by_stamp.values()]
    fields = fields_from_json(merged["fields"])
    arguments, starts = {"data": str(folder)}, [*(shard.start for shard in shards), len(names)]
    size = sum(stamp.size for stamp in by_stamp)
    records = RecordStorage(str(folder), merged["version"], arguments, fields, shards, starts, size)
    latents = {name: merged[name] for name in ("channels", "without_moments")}
    return PosteriorStorage(records, {"config": config, "latents": latents}, True)


class _DumpShard(NamedTuple):
    """Consecutive files of a dump, converted to one Arrow file in the node's cache.

    It does not hold the files' names, so that it is cheap to pickle.
    """

    folder: str
    start: int
    files: int
    stamp: Stamp

    def open(self, names: Sequence[str] = ()) -> RecordFile:
        cache = IndexCache()
        path = cache.path([self.stamp], "posteriors")
        with suppress(StoreError):  # not cached yet, or evicted
            return RecordFile(path)
        folder = Path(self.folder)
        names = names or dump.sample_names(folder)[self.start : self.start + self.files]
        stamps = _stamps(folder, names)
        if not stamps or _combined_stamp(stamps) != self.stamp:
            raise SourceError(f"{folder} has changed since the dataset was opened. Open it again.")
        cache.write(path, _pack(stamps))
        return RecordFile(path)

    def check(self) -> None:
        """Nothing to check: the cache replaces its files, and never truncates one."""

    def sources(self, rows: range) -> list[str]:
        file = self.open()
        return [os.path.join(self.folder, os.fsdecode(file.get("file", row))) for row in rows]


def _stamps(folder: Path, names: Sequence[str]) -> list[Stamp]:
    return [Stamp.of(os.path.join(folder, name)) for name in names]


def _combined_stamp(stamps: Sequence[Stamp]) -> Stamp:
    """A single stamp that changes whenever any of `stamps` does."""
    size = sum(stamp.size for stamp in stamps)
    return Stamp(stamps[0].path, size, 0, 0, int(hash_json(stamps), 16))


def _pack(stamps: Sequence[Stamp]) -> bytes:
    """Convert `.pt` files to the bytes of an Arrow file. An unusable file gets a placeholder."""
    file = io.BytesIO()
    writer = RecordWriter(file)
    for stamp in stamps:
        name = os.fsencode(os.path.basename(stamp.path))
        key = name.decode(errors="backslashreplace").removesuffix(dump.SUFFIX)
        try:
            with unchanged(stamp):
                data = Path(stamp.path).read_bytes()
        except OSError as error:
            raise SourceError(f"Cannot read {stamp.path}: {error.strerror}.") from error
        try:
            posterior, problem = dump.decode_sample(data, key), ""
        except SampleError as error:
            posterior, problem = _PLACEHOLDER, str(error)
        file_fields = {"file": name, "sha256": hash_bytes(data), "problem": problem}
        writer.add(key, posterior.to_record() | file_fields | {"clamped": posterior.clamped})
    writer.finish()
    return file.getvalue()


def _summarise(shard: _DumpShard, names: Sequence[str]) -> Summary:
    file = shard.open(names)
    rows = [
        {
            "name": name,
            "sha256": file.get("sha256", row),
            "problem": file.get("problem", row),
            "channels": file.get("latent", row).shape[1],
            "has_moments": len(file.get("mean", row)) > 0,
            "clamped": bool(file.get("clamped", row)),
        }
        for row, name in enumerate(names)
    ]
    return {"rows": rows, "fields": fields_to_json(file.fields())}


def _merge(summaries: list[Summary]) -> Summary:
    """Merge the shards' summaries. Files that lack the commonest channel count are problems."""
    rows = [row for summary in summaries for row in summary["rows"]]
    usable = [row for row in rows if not row["problem"]]
    votes = Counter(row["channels"] for row in usable)
    channels = max(votes, key=votes.__getitem__, default=None)
    return {
        "version": hash_json([[row["name"], row["sha256"]] for row in rows])[:VERSION_LENGTH],
        "fields": summaries[0]["fields"],
        "channels": channels,
        "without_moments": sum(not row["has_moments"] for row in usable),
        "clamped": sum(row["clamped"] for row in usable),
        "problems": [
            f"{row['name']}: {row['problem'] or dump.channel_mismatch(row['channels'], channels)}"
            for row in rows
            if row["channels"] != channels
        ],
    }
