"""A release of posteriors as legacy dump folders."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

from shardyard_assets.export.clip_layout import drafting
from shardyard_store.errors import UsageError
from shardyard_store.formats.posteriors import dump
from shardyard_store.formats.posteriors.record import Posterior
from shardyard_store.formats.records.arrow_file import RECORDS_FILE, RecordFile
from shardyard_store.releases.manifest import Manifest
from shardyard_store.releases.shards import Shard

Verified = Callable[[Shard, str], AbstractContextManager[Path]]
"""The path of one of a shard's files, which is still what the manifest says."""


def write_dumps(manifest: Manifest, root: Path, verified: Verified) -> list[str]:
    """`root` becomes the dump, or with several splits holds one for each. Returns advice."""
    several = len(manifest.splits) > 1
    folders = {split: root / split if several else root for split in manifest.splits}
    earlier = {split: _earlier_export(folder) for split, folder in folders.items()}
    made_by = {"release": f"{manifest.dataset}@{manifest.version}", **manifest.params}
    config = manifest.tables.get("config", made_by | {"weights": manifest.tables["weights"]})
    with drafting(root, manifest.splits) as layout:
        for split in folders:
            (layout.drafts / split).mkdir()
            for key, posterior in _posteriors(manifest, split, verified):
                # On a file system that ignores case, two keys may have one name.
                with open(layout.drafts / split / dump.file_name(key), "xb") as file:
                    file.write(dump.encode_sample(posterior))
        for split, folder in folders.items():
            _move_in(layout.drafts / split, folder, earlier[split], config)
    advice = [f"{folder} has a .pt file for each sample." for folder in folders.values()]
    if "length" not in manifest.tables["fields"]:
        advice.append(
            "Its latents are (C,H,W). Read them with torch.load; dump loaders take (T,C)."
        )
    return advice


def _earlier_export(folder: Path) -> set[str]:
    """Any other `.pt` file would be taken for a sample, and is not ours to remove."""
    exported = set(dump.read_meta(folder).exported)
    others = [name for name in dump.sample_names(folder) if name not in exported]
    if not exported and (folder / dump.META_FILE).exists():
        others.append(dump.META_FILE)
    if others:
        raise UsageError(
            f"{folder} holds {others[0]}, which no export wrote. Export to another folder."
        )
    return exported


def _posteriors(
    manifest: Manifest, split: str, verified: Verified
) -> Iterator[tuple[str, Posterior]]:
    for shard in manifest.splits[split].shards:
        with verified(shard, RECORDS_FILE) as path:
            file, fields = RecordFile(path), manifest.tables["fields"]
            for row, key in enumerate(file.keys()):
                yield key, Posterior.from_record(fields, partial(file.get, row=row))


def _move_in(drafts: Path, folder: Path, earlier: set[str], config: object) -> None:
    """Until the last step, `meta_info.pt` says that the folder is not whole."""

    def note(meta: dump.Meta) -> None:
        (drafts / dump.META_FILE).write_bytes(dump.encode_meta(meta))
        os.replace(drafts / dump.META_FILE, folder / dump.META_FILE)

    names = dump.sample_names(drafts)
    meta = dump.Meta(config, tuple(names))
    folder.mkdir(exist_ok=True)
    note(replace(meta, exported=tuple(sorted({*names, *earlier})), whole=False))
    for name in set(dump.sample_names(folder)).intersection(earlier).difference(names):
        (folder / name).unlink()
    for name in names:
        os.replace(drafts / name, folder / name)
    note(meta)
