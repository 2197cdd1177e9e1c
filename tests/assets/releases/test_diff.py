import shutil
from unittest.mock import patch

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from shardyard_assets.releases.diff import diff_releases
from shardyard_assets.spilling import partitions
from shardyard_store.hashing import hash_bytes
from shardyard_store.io.arrow import table_to_bytes
from shardyard_store.releases.manifest import Manifest, Split
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import Shard, StoredFile, shard_checksum
from shardyard_store.releases.store import Store
from tests.assets.releases.history import done, flip, own_file, refused, set_web, with_releases
from tests.helpers import write_classes, write_image


def test_samples_and_splits(project):
    old = project.with_pets().build()["version"]
    write_image(project.data / "train/cat/new.jpg")
    write_image(project.data / "train/cat/003.jpg", seed=1)
    (project.data / "train/dog/007.jpg").unlink()
    write_classes(project.data / "val", each=6)
    project.set_pets(["train", "val"], params={"max_count": 7}, revision=2)
    project.build()
    found = done(project, "diff", f"pets@{old}", "pets")
    assert found["settings"] == {"revision": [0, 2]}
    train = found["splits"]["train"]
    keys = [train[kind]["keys"] for kind in ("added", "removed", "changed")]
    assert (keys, train["unchanged"]) == ([["cat/new"], ["dog/007"], ["cat/003"]], 18)
    assert found["splits"]["val"]["added"]["count"] == 12
    text = project.run("diff", f"pets@{old}", "pets").out
    assert all(line in text for line in ("~ cat/003", "revision: 0 -> 2", "+ and 2 more"))
    assert "are the same" in project.run("diff", "pets", "pets@latest").out


def test_parameters_and_tables(project):
    [old] = with_releases(project, 1)
    set_web(project, params={"members": ["txt"], "classes": ["a"]}).build()
    found = done(project, "diff", f"web@{old}", "web")
    assert (found["settings"], found["tables"]) == ({"params.classes": [None, ["a"]]}, ["classes"])
    assert 'its default -> ["a"]' in project.run("diff", f"web@{old}", "web").out


def test_shared_shards_are_not_read_and_a_damaged_table_is_not_believed(project):
    old, new = with_releases(project, 2)
    for folder in project.shard_files("web", name="")[1:]:
        shutil.rmtree(folder)
    train = done(project, "diff", f"web@{old}", "web")["splits"]["train"]
    assert (train["changed"]["keys"], train["shared_shards"]) == (["0a", "0b"], 2)
    flip(own_file(project, new, "samples.arrow"))
    assert "samples.arrow is damaged" in refused(project, "diff", f"web@{old}", "web", status=1)


def released(stored, samples, size):
    keys, shards = sorted(samples), []
    for start in range(0, len(keys), size):
        part = keys[start : start + size]
        values = pa.array([[float(samples[key])] for key in part], pa.list_(pa.float32()))
        data = table_to_bytes(pa.table({"key": part, "value": values}))
        files = {"samples.arrow": StoredFile(size=len(data), sha256=hash_bytes(data))}
        counts = {"samples": len(part), "rejected": 0, "checksum": shard_checksum(files, {})}
        shards.append(Shard(id=part[0], fingerprint="", files=files, **counts))
        stored.folder.write(stored.shard_file(shards[-1], "samples.arrow"), data)
    splits = {"train": Split(source="", shards=shards)}
    return Release(
        stored, Manifest.model_construct(version="", params={}, tables={}, splits=splits)
    )


SAMPLES = st.dictionaries(st.sampled_from("abcdefgh"), st.sampled_from(["0", "1", "nan"]))


@settings(max_examples=40)
@given(SAMPLES, SAMPLES, st.integers(1, 4), st.integers(1, 4))
def test_it_agrees_with_sets_however_the_shards_are_cut(tmp_path, old, new, old_size, new_size):
    stored = Store(tmp_path).dataset("any")
    releases = released(stored, old, old_size), released(stored, new, new_size)
    found = diff_releases(*releases).splits["train"]
    with patch.multiple(partitions, _MIN_MEMORY=30, _WRITE_SIZE=1):
        assert diff_releases(*releases).splits["train"] == found
        assert diff_releases(*releases, limit=2).splits["train"].added.keys == found.added.keys[:2]
    assert list(found.added.keys) == sorted(new.keys() - old.keys())
    assert list(found.removed.keys) == sorted(old.keys() - new.keys())
    assert list(found.changed.keys) == sorted(k for k in old if k in new and old[k] != new[k])
    assert found.unchanged == len(old.items() & new.items())
