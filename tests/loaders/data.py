"""Small synthetic datasets, written with other libraries than the ones under test."""

import io
import json
import tarfile
from itertools import count

import numpy as np
import pyarrow as pa
from PIL import Image

from shardyard_store.formats.tar.writer import TarWriter
from shardyard_store.hashing import hash_file
from shardyard_store.io.arrow import table_to_bytes
from shardyard_store.releases.manifest import Manifest, Rejects, Split
from shardyard_store.releases.shards import Shard, ShardRecord, StoredFile, shard_checksum
from shardyard_store.releases.store import Store

ACTION_STATS = {"min": [-2.5, -4.0], "max": [5.0, 4.0], "metric_waypoint_spacing": 0.25}


def pixels(number, width=12, height=8):
    return np.random.default_rng(number).integers(0, 256, (height, width, 3), dtype=np.uint8)


def encoded(array, format="PNG", **options):
    file = io.BytesIO()
    if format == "NPY":
        np.save(file, array)
    else:
        Image.fromarray(array).save(file, format, **options)
    return file.getvalue()


def by_pillow(data):
    return np.array(Image.open(io.BytesIO(data)).convert("RGB"))


def as_array(image):
    """A (3,H,W) tensor as Pillow would give it."""
    return image.permute(1, 2, 0).numpy()


def write_tar(path, members, format=tarfile.USTAR_FORMAT, mode="w"):
    """`members` maps names to bytes, or to None for a folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=format) as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
            info.size = len(content or b"")
            tar.addfile(info, io.BytesIO(content or b""))
    return path


def labelled(number, width=12, height=8):
    return {"png": encoded(pixels(number, width, height)), "cls": b"%d" % number}


def captioned(number):
    return {"jpg": encoded(pixels(number), "JPEG"), "txt": b" caption %d\n" % number}


def write_tars(folder, counts, sample=labelled, prefix=""):
    """Sample n has the key `{prefix}{n:04d}`, and the members `sample(n)`."""
    numbers = count()
    for shard, size in enumerate(counts):
        samples = [(n, sample(n)) for _, n in zip(range(size), numbers, strict=False)]
        members = {f"{prefix}{n:04d}.{s}": data for n, each in samples for s, data in each.items()}
        write_tar(folder / f"{shard}.tar", members)
    return folder


def write_release(store, name, shards, tables, columns=None):
    """An `images` release whose shards hold these samples, for what no source gives yet."""
    opened = Store(store)
    opened.prepare_to_write()
    stored, listed = opened.dataset(name), []
    for number, samples in enumerate(shards):
        with stored.folder.scratch() as scratch:
            with open(scratch / "data.tar", "wb") as file:
                tar = TarWriter(file)
                for key, members in samples.items():
                    tar.add(key, members)
                tar.finish()
            rows = [{"key": k, "source": k} | (columns or {}).get(k, {}) for k in samples]
            (scratch / "index.arrow").write_bytes(table_to_bytes(tar.checked_index()))
            (scratch / "samples.arrow").write_bytes(table_to_bytes(pa.Table.from_pylist(rows)))
            drafts = {path.name: path for path in scratch.iterdir()}
            files = {
                name: StoredFile(size=path.stat().st_size, sha256=hash_file(path))
                for name, path in drafts.items()
            }
            details = {"suffixes": sorted({name for each in samples.values() for name in each})}
            checksum = shard_checksum(files, details)
            shard = Shard(
                id=f"train-{number}",
                fingerprint=checksum,
                checksum=checksum,
                samples=len(samples),
                rejected=0,
                files=files,
                details=details,
            )
            stored.add_shard(ShardRecord(shard=shard, made_from={}, rejects=[], seconds=0), drafts)
            listed.append(shard)
    manifest = Manifest(
        dataset=name,
        version="",
        recipe="images",
        recipe_revision=1,
        revision=0,
        params={},
        tables=tables,
        splits={"train": Split(source="", shards=listed)},
        checks=[],
        created="",
        libraries={},
    )
    manifest = manifest.model_copy(update={"version": manifest.content_version()})
    stored.add_release(manifest, Rejects(splits={}))
    stored.pointers.move_latest(manifest.version, expected=stored.pointers.read().latest)


def saved(columns, classes=None):
    """A dataset of the `datasets` library. Bytes become images."""
    import datasets

    datasets.disable_progress_bars()
    images = [name for name, values in columns.items() if isinstance(values[0], bytes)]
    cells = {name: [{"bytes": data, "path": None} for data in columns[name]] for name in images}
    dataset = datasets.Dataset.from_dict(columns | cells)
    for name in images:
        dataset = dataset.cast_column(name, datasets.Image())
    if classes:
        label = datasets.ClassLabel(names=classes)
        several = isinstance(columns["label"][0], list)
        dataset = dataset.cast_column("label", datasets.Sequence(label) if several else label)
    return dataset


def write_arrow(folder, columns, classes=None, shards=1):
    saved(columns, classes).save_to_disk(folder, num_shards=shards)
    return folder


def frames(lengths):
    """Rows of trajectories, shuffled. A frame's pixels follow from its trajectory and number."""
    random = np.random.default_rng(0)
    rows = [
        {
            "image": encoded(pixels(100 * run + frame)),
            "traj_id": f"run{run}",
            "frame_idx": frame,
            "position_x": random.uniform(-1, 1),
            "position_y": random.uniform(-1, 1),
            "yaw": random.uniform(-3.1, 3.1),
        }
        for run, length in enumerate(lengths)
        for frame in range(length)
    ]
    return [rows[n] for n in random.permutation(len(rows))]


def write_trajectories(root, rows):
    write_arrow(root / "train", {name: [row[name] for row in rows] for name in rows[0]}, shards=2)
    (root / "recon_action_stats.json").write_text(json.dumps(ACTION_STATS))
    return root


def keys(batches):
    return [batch["key"] for batch in batches]


def flat_keys(batches):
    return [key for batch in batches for key in batch["key"]]
