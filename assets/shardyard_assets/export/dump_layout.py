"""Export a `posteriors` release as legacy dump folders, with a `.pt` file for each sample."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from shardyard_assets.export.context import ExportContext
from shardyard_assets.export.output_folder import draft_folder
from shardyard_assets.export.parquet_layout import parquet_files
from shardyard_store.errors import UsageError
from shardyard_store.formats.posteriors import dump
from shardyard_store.formats.posteriors.record import Posterior
from shardyard_store.hashing import hash_json
from shardyard_store.releases.released_shards import shards_of
from shardyard_store.releases.views import caption_fields

_MAX_NAME_BYTES = 255


def export_dumps(export: ExportContext) -> list[str]:
    """Write the dump into the target folder, or with several splits, into a subfolder for each."""
    export.refuse_links()
    advice: list[str] = []
    with parquet_files(export, advice):  # `datasets` reads no .pt file
        advice += _write_dumps(export)
    return advice


def _write_dumps(export: ExportContext) -> list[str]:
    manifest, root = export.release.manifest, export.folder
    several = len(manifest.splits) > 1
    folders = {split: root / split if several else root for split in manifest.splits}
    previous = {split: _previously_exported(folder) for split, folder in folders.items()}
    provenance = {"release": f"{manifest.dataset}@{manifest.version}", **manifest.params}
    config = manifest.tables.get("config", provenance | {"weights": manifest.tables["weights"]})
    with draft_folder(root, manifest.splits) as drafts:
        for split in folders:
            (drafts / split).mkdir()
            for key, posterior in _posteriors(export, split):
                # On a file system that ignores case, two keys may have one name.
                with open(drafts / split / _file_name(key), "xb") as file:
                    file.write(dump.encode_sample(posterior))
        for split, folder in folders.items():
            _commit(drafts / split, folder, previous[split], config)
    advice = [f"{folder} has a .pt file for each sample." for folder in folders.values()]
    if "length" not in manifest.tables["fields"]:
        advice.append(
            "Its latents are (C,H,W). Read them with torch.load; dump loaders take (T,C)."
        )
    return advice


def _file_name(key: str) -> str:
    """Name a sample's file. A key that is too long for that is cut, and ends in its hash."""
    if len(name := dump.file_name(key)) <= _MAX_NAME_BYTES:
        return name
    return dump.file_name(f"{key[:16]}-{hash_json(key)[:32]}")


def _previously_exported(folder: Path) -> set[str]:
    """Return the files that an earlier export wrote to `folder`.

    Any other `.pt` file is an error: it would be read as a sample, and is not ours to delete.
    """
    exported = set(dump.read_meta(folder).exported)
    others = [name for name in dump.sample_names(folder) if name not in exported]
    if not exported and (folder / dump.META_FILE).exists():
        others.append(dump.META_FILE)
    if others:
        raise UsageError(
            f"{folder} holds {others[0]}, which no export wrote. Export to another folder."
        )
    return exported


def _posteriors(export: ExportContext, split: str) -> Iterator[tuple[str, Posterior]]:
    for shard in shards_of(export.release, split):
        if shard.shard.samples:
            with shard.open() as samples:
                for sample in samples:
                    fields = dict(sample.fields)
                    if "text" in sample.replaced:
                        fields |= caption_fields(sample.replaced["text"])
                    yield sample.key, Posterior.from_record(fields, fields.__getitem__)
        export.advance(1)


def _commit(drafts: Path, folder: Path, previous: set[str], config: object) -> None:
    """Move the drafts into `folder`. Until the last step, `meta_info.pt` marks it as incomplete."""

    def write_meta(meta: dump.Meta) -> None:
        (drafts / dump.META_FILE).write_bytes(dump.encode_meta(meta))
        os.replace(drafts / dump.META_FILE, folder / dump.META_FILE)

    names = dump.sample_names(drafts)
    meta = dump.Meta(config, tuple(names))
    folder.mkdir(exist_ok=True)
    write_meta(replace(meta, exported=tuple(sorted({*names, *previous})), whole=False))
    for name in set(dump.sample_names(folder)).intersection(previous).difference(names):
        (folder / name).unlink()
    for name in names:
        os.replace(drafts / name, folder / name)
    write_meta(meta)
