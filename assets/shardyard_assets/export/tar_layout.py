"""Export samples that lie in tars: as WebDataset shards, in CLIP_benchmark's folder layout."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets.export.clip_layout import ClipMetadata, clip_folder
from shardyard_assets.export.context import ExportContext
from shardyard_assets.export.hub_config import write_config
from shardyard_store.errors import SampleError
from shardyard_store.formats.npy import decode_npy
from shardyard_store.formats.tar.index import IMAGE_SUFFIXES, INDEX_FILE, TAR_FILE
from shardyard_store.formats.tar.metadata import METADATA_SUFFIX, find_metadata, parse_metadata
from shardyard_store.formats.tar.writer import TarWriter
from shardyard_store.releases.release import Release
from shardyard_store.releases.released_shards import (
    ReleasedShard,
    Sample,
    read_verified,
    shards_of,
)
from shardyard_store.releases.tar_shards import TarContents
from shardyard_store.releases.views import ROLE_MEMBERS

_COMPRESSIONS = ("gz", "bz2", "xz", "lz4", "zst")
_HUB_TYPES = {
    **dict.fromkeys(("txt", "text", "transcript"), "string"),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), "int64"),
    **dict.fromkeys(("json", "jsn", "mp", "msg", "cbor", "npz"), "json"),
    **dict.fromkeys((each for each in IMAGE_SUFFIXES if not each.endswith("npy")), "image"),
}
"""The type of what `datasets` decodes a member into, by its extension. Others stay bytes."""


def export_tars(export: ExportContext) -> list[str]:
    release = export.release
    manifest, tables = release.manifest, release.manifest.tables
    # A `tars` release may index a tar that also holds its rejects.
    as_stored = manifest.recipe == "images"
    if not as_stored:
        export.refuse_links()
    metadata = ClipMetadata(_task(release), tables.get("classes", ()), tables.get("templates", ()))
    members = _Members()
    with clip_folder(export.folder, manifest.splits) as layout:
        layout.require_compatible(metadata)
        for split in manifest.splits:
            for shard in shards_of(release, split):
                if shard.shard.samples and as_stored:  # readers refuse an empty tar
                    export.copy(shard.shard, TAR_FILE, layout.next_shard(split))
                    members.add_shard(shard)
                elif shard.shard.samples:
                    _rewrite(shard, layout.next_shard(split), members, tables.get("task"))
                export.advance(1)
        counts = layout.commit(metadata)
        files = {split: [f"{split}/{n}.tar" for n in range(end)] for split, end in counts.items()}
        features = members.features(_class_names(release))
        advice = write_config(export.folder, layout.drafts, files, features)
    if "task" not in tables:
        return advice
    if any(suffix.endswith("npy") for suffix in members.suffixes.keys() & IMAGE_SUFFIXES):
        raw = "clip_benchmark cannot read `image_format: raw`. Build with another format for it."
        return [*advice, raw]
    return [*advice, *metadata.advice(counts), *_split_advice(release, metadata.task, members)]


def _task(release: Release) -> str:
    task: str = release.manifest.tables.get("task", "none")
    columns = release.manifest.view_columns
    if "label" in columns and task != "retrieval":
        return "classification"
    return "retrieval" if task == "none" and "text" in columns else task


def _class_names(release: Release) -> list[str]:
    """The names for `cls`, if every label is known to have one of its own."""
    tables = release.manifest.tables
    names = list(map(str, tables.get("classes", ())))
    is_checked = "task" in tables and "label" not in release.manifest.view_columns
    return names if is_checked and len(set(names)) == len(names) else []


class _Members:
    """The members of all exported samples. `datasets` would infer them from the first five."""

    def __init__(self) -> None:
        self.suffixes: dict[str, dict[str, Any]] = {}
        """The type of each member, as `datasets` writes it."""
        self.has_multiline_text = False

    def add(self, members: Mapping[str, bytes]) -> None:
        for suffix in members:
            if suffix not in self.suffixes:
                self.suffixes[suffix] = _hub_type(suffix, members)

    def add_shard(self, shard: ReleasedShard) -> None:
        index = read_verified(shard.file(INDEX_FILE))
        found = pc.struct_field(pc.list_flatten(index["members"]), "suffix").cast(pa.string())
        new = set(pc.unique(found).to_pylist()) - self.suffixes.keys()
        if any(suffix.endswith("npy") for suffix in new):  # only its content gives its type
            with shard.open() as samples:
                for sample in samples:
                    self.add(sample.members)
        else:
            self.add(dict.fromkeys(new, b""))

    def features(self, classes: Sequence[str]) -> list[dict[str, Any]]:
        types = dict(sorted(self.suffixes.items()))
        if classes and "cls" in types:
            names = {str(number): name for number, name in enumerate(classes)}
            types["cls"] = {"dtype": {"class_label": {"names": names}}}
        types |= {name: {"dtype": "string"} for name in ("__key__", "__url__")}
        return [{"name": name, **kind} for name, kind in types.items()]


def _hub_type(suffix: str, members: Mapping[str, bytes]) -> dict[str, Any]:
    *before, extension = suffix.lower().split(".")
    if extension in _COMPRESSIONS and before:
        kind = _HUB_TYPES.get(before[-1], "json" if before[-1] == "npy" else "binary")
        return {"dtype": kind}
    if extension == "npy":
        with suppress(SampleError):
            array = decode_npy(members[suffix])
            nested: Any = "string" if array.dtype.kind == "U" else array.dtype.name
            for _ in range(array.ndim):
                nested = {"list": nested}
            return nested if array.ndim else {"dtype": nested}
    return {"dtype": _HUB_TYPES.get(extension, "binary")}


def _rewrite(shard: ReleasedShard, target: Path, found: _Members, task: str | None) -> None:
    with shard.open() as samples, open(target, "wb") as file:
        tar = TarWriter(file)
        for sample in samples:
            members = _with_view_columns(sample)
            if task == "multilabel" and "label" in sample.replaced:
                members.pop("npy", None)
            tar.add_unindexed(sample.key, members)
            found.add(members)
            found.has_multiline_text |= len(sample.replaced.get("text", "").splitlines()) > 1
        tar.finish()


def _with_view_columns(sample: Sample) -> dict[str, bytes]:
    """Return a sample's members, with a view's other columns as fields of its `json`."""
    members = dict(sample.members)
    columns = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in sample.replaced.items()
        if name not in ROLE_MEMBERS
    }
    if columns:
        suffix = find_metadata(members) or METADATA_SUFFIX
        try:
            stored = parse_metadata(members.get(suffix, b"{}"))
        except SampleError:
            stored = None
        if not isinstance(stored, dict):  # it has no fields to add to, and must not be lost
            suffix, stored = f"view.{METADATA_SUFFIX}", {}
        members[suffix] = json.dumps(stored | columns, default=_as_text).encode()
    return members


def _as_text(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)


def _split_advice(release: Release, task: str, members: _Members) -> Iterator[str]:
    """Name the splits that CLIP_benchmark cannot evaluate, or reads differently from `Images`."""
    columns = release.manifest.view_columns
    for name in release.manifest.splits if task != "none" else ():
        shards = [shard.base.shard for shard in shards_of(release, name)]
        contents = TarContents.of(release.manifest.tables, shards)
        multiline = (
            members.has_multiline_text if "text" in columns else not contents.captions_by_line
        )
        if not contents.roles and not set(columns).intersection(ROLE_MEMBERS):
            yield f"'{name}' has no labels or captions, so clip_benchmark cannot evaluate on it."
        elif multiline:
            yield f"'{name}' has captions with line breaks. clip_benchmark takes each line for one."
