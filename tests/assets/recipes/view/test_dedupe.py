"""A view's `dedupe`, and the searches behind it, against brute force."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_assets.recipes.view import near_duplicates
from shardyard_assets.recipes.view.near_duplicates import UnionFind, group_embeddings, group_hashes
from shardyard_assets.spilling import partitions
from tests.assets.recipes.view.viewing import build, keys, left_out, refusal, view, write_records
from tests.helpers import write_image
from tests.loaders.data import write_tar


def components(count, pairs):
    """The smallest row that each row is connected to, by plain repeated relaxation."""
    labels = list(range(count))
    while any(labels[a] != labels[b] for a, b in pairs):
        for a, b in pairs:
            labels[a] = labels[b] = min(labels[a], labels[b])
    return labels


@given(st.lists(st.lists(st.tuples(st.integers(0, 24), st.integers(0, 24)), max_size=12)))
def test_groups_are_the_connected_components(batches):
    groups = UnionFind(25)
    for batch in batches:
        groups.connect(*np.array(batch, np.int64).reshape(-1, 2).T)
    assert groups.all_roots().tolist() == components(25, [p for batch in batches for p in batch])


def flipped(hashes, bits, random):
    flips = random.permuted(np.tile(np.arange(256) < bits, (len(hashes), 1)), axis=1)
    return hashes ^ np.packbits(flips, axis=1)


def test_hashes_at_the_limit_are_found_and_none_beyond_it():
    random = np.random.default_rng(0)
    first, second = random.integers(0, 256, (2, 1500, 32), np.uint8)
    near, far = flipped(first, 31, random), flipped(second, 32, random)
    groups = group_hashes(np.concatenate([first, near, second, far]), 31).reshape(4, -1)
    assert (groups[0] == np.arange(1500)).all()
    assert (groups[1] == groups[0]).mean() >= 0.98
    assert (groups[2:].ravel() == np.arange(3000, 6000)).all()


def test_embeddings_in_many_cells_are_grouped_as_by_brute_force(monkeypatch):
    monkeypatch.setattr(near_duplicates, "_CELL_SIZE", 64)
    random = np.random.default_rng(0)
    vectors = random.standard_normal((4000, 48), np.float32)
    vectors[:1000] = vectors[-1000:] + 0.33 * random.standard_normal((1000, 48), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    similarities = vectors @ vectors.T
    groups = group_embeddings(vectors, 0.95)
    first, second = np.nonzero(np.triu(similarities >= 0.95, 1))
    assert 300 < len(first) < 800
    assert (groups[first] == groups[second]).mean() >= 0.98
    assert (similarities[np.arange(4000), groups] > 0.9499).all()


def phash(seed, bits=0):
    """A random hash, with its first `bits` bits flipped."""
    number = int.from_bytes(np.random.default_rng(seed).bytes(32))
    return {"phash": f"{number ^ (1 << bits) - 1:064x}"}


def test_one_of_each_group_is_kept_and_never_trains(project):
    blank = {"phash": "0" * 64}
    samples = {
        "a": phash(1),
        "a-near": phash(1, 20),
        "a-chained": phash(1, 40),
        "b": phash(2),
        "b-far": phash(2, 32),
        "blank-1": blank,
        "blank-2": blank,
        "c": phash(3),
        "val-c": phash(3, 5),
        "d-filtered": phash(4),
        "d": phash(4, 1),
        "e": phash(5),
    }
    entries = {
        "base": write_records(project, "base", {k: {"k": k} for k in [*samples, "unhashed"]}, 4),
        "hashes": write_records(project, "hashes", samples),
        "benchmark": write_records(project, "benchmark", {"q": phash(5, 9), "blank": blank}),
    }
    params = {"join": {"h": "hashes"}, "where": "key <> 'd-filtered'"}
    params["dedupe"] = {"by": "h.phash", "against": ["benchmark"]}
    splits = {"train": {}, "val": {"from": "train", "where": "key like 'val%'"}}
    project.write_catalog(view=view(splits=splits, **params), **entries)
    result = project.try_build()
    assert result.status == 0, result.err
    assert list(result.json)[-1] == "view"
    assert keys(project) == ["a", "b", "b-far", "blank-1", "blank-2", "d", "unhashed"]
    assert keys(project, split="val") == ["val-c"]
    assert left_out(project) == {
        "a-near": "duplicate a",
        "a-chained": "duplicate a",
        "c": "duplicate val-c",
        "d-filtered": "where",
        "e": "matches benchmark q",
    }
    assert "is null for 1 sample" in result.err
    status = project.run("status", "view", "--json").json["view"]
    assert status["splits"]["train"]["left_out"] == {
        "duplicate": 3,
        "where": 1,
        "matches benchmark": 1,
    }

    write_records(project, "benchmark", {"q": phash(5, 9), "r": phash(2, 32)})
    assert build(project)["view"]["built"] == 2  # train's and val's of one shard of the parent
    assert left_out(project)["b-far"] == "matches benchmark r"


def test_equal_hashes_are_grouped_across_partitions_on_disk(project, monkeypatch):
    monkeypatch.setattr(partitions, "_MIN_MEMORY", 400)
    monkeypatch.setattr(partitions, "_WRITE_SIZE", 1)
    seeds = {f"{n:02d}": seed for n, seed in enumerate(np.random.default_rng(0).choice(20, 60))}
    base = write_records(project, "base", {key: phash(seed) for key, seed in seeds.items()}, 16)
    splits = {"train": {}, "val": {"from": "train", "where": "key >= '55'"}}
    project.write_catalog(
        base=base, view=view(splits=splits, dedupe={"by": "phash", "distance": 0})
    )
    build(project)
    kept = {}
    for key in sorted(seeds, key=lambda key: key < "55"):
        kept.setdefault(seeds[key], key)
    dropped = {key: kept[seed] for key, seed in seeds.items() if kept[seed] != key}
    assert left_out(project) == {key: f"duplicate {other}" for key, other in dropped.items()}


def test_embeddings_are_compared_by_their_angle(project):
    vectors = {"a": [1, 0], "long": [9, 0.9], "b": [1, 1], "zero": [0, 0], "nought": [0, 0]}
    base = write_records(project, "base", {k: {"embedding": v} for k, v in vectors.items()}, 2)
    project.write_catalog(base=base, view=view(dedupe={"by": "embedding", "similarity": 0.99}))
    assert project.run("build", "--no-dagster", "--workers", "1").status == 0
    assert left_out(project) == {"long": "duplicate a"}


def test_equal_files_match_in_images_and_in_tars(project):
    for name in ("a", "b", "c"):
        write_image(project.data / f"pets/cat/{name}.jpg")
    shutil.copy(project.data / "pets/cat/a.jpg", project.data / "pets/cat/copy.jpg")
    image = (project.data / "pets/cat/b.jpg").read_bytes()
    members = {"x.jpg": image, "x.txt": b"one", "y.jpg": image, "y.txt": b"other"}
    write_tar(project.data / "web/0.tar", members)
    project.write_catalog(
        pets={"recipe": "images", "source": "data/pets"},
        web={"recipe": "tars", "source": "data/web"},
        view=view("pets", dedupe={"by": "content_hash", "against": "web"}),
        once=view("web", dedupe={"by": "content_hash"}),
    )
    build(project)
    assert left_out(project) == {"cat/copy": "duplicate cat/a", "cat/b": "matches web x"}
    assert keys(project, "once") == ["x"]


@pytest.mark.parametrize(
    ("dedupe", "message"),
    [
        ({"by": "word"}, "is 'ab' for 'a', and not a hash of 64"),
        ({"by": "vector"}, "set `similarity`"),
        ({"by": "word", "similarity": 0.9}, "is no embedding"),
        ({"by": "vector", "similarity": 0.9}, "is not finite for 'b'"),
        ({"by": "ragged", "similarity": 0.9}, "has 2 values for 'b', and 1 for others"),
        ({"by": "phash", "similarity": 0.9, "distance": 3}, "not both"),
        ({"by": "content_hash", "distance": 3}, "compared exactly"),
        ({"by": "phsah"}, "Did you mean 'phash'?"),
        ({"by": "phash", "against": "other"}, "has no field 'phash'"),
    ],
)
def test_a_wrong_dedupe_is_explained(project, dedupe, message):
    samples = {
        "a": {"word": "ab", "vector": [1.0], "ragged": [1], **phash(1)},
        "b": {"word": "cd", "vector": [float("nan")], "ragged": [1, 2], **phash(2)},
    }
    base, other = (
        write_records(project, "base", samples),
        write_records(project, "other", {"a": {}}),
    )
    project.write_catalog(base=base, other=other, view=view(dedupe=dedupe))
    build(project, "base", "other")
    assert message in refusal(project)
