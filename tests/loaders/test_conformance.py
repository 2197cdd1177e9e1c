import random
import tempfile
from functools import cache, partial

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset, default_collate

from shardyard_loaders import (
    Images,
    Join,
    Mix,
    Posteriors,
    Records,
    Rollout,
    Samples,
    Scenes,
    SkipSample,
    Trajectories,
    Windows,
)
from shardyard_loaders.datasets import KINDS
from shardyard_loaders.datasets.base import Dataset, reader_of
from shardyard_loaders.datasets.reader import Wrapper
from tests import grids
from tests.helpers import Project
from tests.loaders import data
from tests.loaders.conformance import check_conformance, check_remote, check_restores
from tests.loaders.records import build_records
from tests.posteriors import set_dump, write_dump
from tests.scenes import build_houses, write_legacy


def noisy(image):
    noise = random.random() + np.random.rand() + torch.rand(())
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) + noise


def measured(sample):
    return {"size": len(sample["png"]) + random.random(), "noise": torch.randn(3), "tag": "x"}


def release(folder):
    project = Project(folder).with_pets(each=5)
    project.build()
    return Images("pets", store=project.store, size=8, crop="random", flip=True)


def tars(folder, **options):
    return Images(data.write_tars(folder, [2, 0, 7]), **options)


def large_and_raw(folder):
    """Large enough for its batches to lie in recycled buffers."""
    samples = {
        f"{n}": {"image.npy": data.encoded(data.pixels(n, 64, 64), "NPY"), "cls": b"0"}
        for n in range(9)
    }
    data.write_release(folder, "raw", [samples], {"task": "classification", "classes": ["a"]})
    return Images("raw", store=folder, flip=True)


def arrow(folder):
    columns = {"image": [data.encoded(data.pixels(n)) for n in range(9)], "text": list("abcdefghi")}
    return Images(data.write_arrow(folder, columns, shards=2), size=(4, 5), dtype=torch.bfloat16)


def trajectories(folder):
    data.write_trajectories(folder, data.frames([7, 2, 6]))
    return Trajectories(folder, context_size=2, transform=noisy)


def released_trajectories(folder):
    rows = data.frames([7, 2, 6])
    samples = {f"{n:02d}": {"png": row.pop("image")} for n, row in enumerate(rows)}
    data.write_release(
        folder, "walks", [samples], {"task": "none"}, dict(zip(samples, rows, strict=True))
    )
    return Trajectories("walks", store=folder, context_size=2, action_stats=data.ACTION_STATS)


def samples(folder, **options):
    return Samples(data.write_tars(folder, [4, 6], prefix="s"), **options)


def records(folder, **options):
    return Records("things", store=build_records(folder).store, **options)


def shifted(record):
    return record | {"fixed": record["fixed"] + torch.randn(()), "draw": random.random()}


def scenes(folder):
    return Scenes("houses", store=build_houses(folder).store, n_pts=700, augment=True)


def posteriors(folder, *, built, resample):
    project = Project(folder)
    write_dump(project.data)
    if not built:
        return Posteriors(project.data, resample=resample)
    set_dump(project, params={"max_count": 4, "logvar_range": [-30, 30]}).build()
    return Posteriors("latents", store=project.store, resample=resample)


def ocean(kind, folder, *, built):
    project = Project(folder)
    grids.write_with_statistics(grids.ocean(), project.data / "ocean.zarr")
    if built:
        project.write_catalog(ocean=grids.grid_entry(max_count=7))
        project.build()
    data = "ocean" if built else project.data / "ocean.zarr"
    return kind(data, store=project.store, **grids.CHANNELS, hist=1, limit=9)


DATASETS = {
    "Images: release": release,
    "Images: raw": large_and_raw,
    "Images: tars": tars,
    "Images: transform": lambda folder: tars(folder, transform=noisy),
    "Images: arrow": arrow,
    "Records: release": records,
    "Records: transform": lambda folder: records(folder, transform=shifted),
    "Scenes: release": scenes,
    "Scenes: legacy": lambda folder: Scenes(write_legacy(folder, [4, 0, 5]), augment=True),
    "Samples: bytes": samples,
    "Samples: transform": lambda folder: samples(folder, transform=measured),
    "Trajectories: arrow": trajectories,
    "Trajectories: release": released_trajectories,
    "Posteriors: release": partial(posteriors, built=True, resample=False),
    "Posteriors: release, resampled": partial(posteriors, built=True, resample=True),
    "Posteriors: dump": partial(posteriors, built=False, resample=False),
    "Posteriors: dump, resampled": partial(posteriors, built=False, resample=True),
    "Windows: release": partial(ocean, Windows, built=True),
    "Windows: in place": partial(ocean, Windows, built=False),
    "Rollout: release": partial(ocean, Rollout, built=True),
    "Rollout: in place": partial(ocean, Rollout, built=False),
}


AUGMENTED = {"size": 8, "crop": "random", "flip": True}
# Each with its options beside those that a saved state names.
REMOTE = {
    "Images: release": AUGMENTED,
    "Images: tars": AUGMENTED,
    "Records: release": {},
    "Scenes: release": {"n_pts": 700, "augment": True},
    "Samples: bytes": {},
    "Trajectories: release": {"action_stats": data.ACTION_STATS},
    "Posteriors: release": {},
    "Posteriors: release, resampled": {"resample": True},
    "Windows: release": {},
    "Rollout: release": {},
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A dataset of the table, and its folder."""

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("conformance")
        return DATASETS[name](folder), folder

    return make


@pytest.mark.parametrize("name", DATASETS)
def test_dataset(name, made):
    dataset, _ = made(name)
    assert type(dataset) is KINDS[name.partition(":")[0]]
    check_conformance(dataset)


@pytest.mark.parametrize("name", REMOTE)
def test_remote_dataset(name, made, tmp_path, bucket, monkeypatch):
    dataset, folder = made(name)
    (kind, arguments), options = reader_of(dataset).info.identity, REMOTE[name]
    [store] = [path.parent for path in folder.rglob("datasets")] or [folder]
    local = KINDS[kind](**arguments | options, store=store)
    place = {"store" if "release" in name else "data": bucket.upload(store)}

    def with_empty_cache():
        monkeypatch.setenv("SHARDYARD_CACHE", tempfile.mkdtemp(dir=tmp_path))
        return KINDS[kind](**arguments | options | place)

    check_remote(with_empty_cache, local)


def test_every_dataset_class_is_checked():
    for table in (DATASETS, REMOTE):
        assert {name.partition(":")[0] for name in table} == set(KINDS)


@pytest.mark.parametrize("steps_per_epoch", [None, 5])
@pytest.mark.parametrize("weighted", [True, False])
def test_mix(tmp_path, weighted, steps_per_epoch):
    a, b = tars(tmp_path / "a", size=6, crop="random"), samples(tmp_path / "b")
    mix = Mix({"a": (a, 1), "b": (b, 2)} if weighted else {"a": a, "b": b})
    check_conformance(mix, steps_per_epoch=steps_per_epoch)


def test_endless_stream(tmp_path):
    check_conformance(tars(tmp_path, flip=True), steps_per_epoch=4)


def test_substitutes(tmp_path):
    data.write_tars(tmp_path, [9], lambda n: data.labelled(n) | ({} if n % 3 else {"png": b"no"}))
    check_conformance(Images(tmp_path, flip=True), on_error="skip")


def with_noise(item):
    return item | {"noise": torch.rand(2)}


def jittered(item):
    """Random, ragged, and now and then a skip."""
    if random.random() < 0.2:
        raise SkipSample
    return item | {"noise": torch.rand(2), "boxes": torch.rand(np.random.randint(1, 3), 4)}


def stacked(items):
    return {"rows": [each["key"] if isinstance(each, dict) else each[1] for each in items]}


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return torch.rand(2) + random.random() + np.random.rand(), str(index)


class Recaptioned(Images):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"text": f"{torch.rand(())}"}


def shaped(number):
    return data.labelled(number, *((16, 8), (8, 16), (16, 8))[number % 3])


def plain(place):
    return Images(place, size=6, crop="random", flip=True)


def bucketed(place):
    return Images(place, buckets=[(4, 6), (6, 4)], crop="random", flip=True)


def hugging_face(place):
    return data.saved({"key": list("abcdefghijklm"), "number": list(range(13))})


# Each is made from the place of 15 labelled images, wide and tall. Those of WRAPPED may be remote.
WRAPPED = {
    "buckets": bucketed,
    "map": lambda place: plain(place).map(with_noise),
    "select": lambda place: plain(place).select(range(1, 14)),
    "Join": lambda place: Join({"a": plain(place).select(range(13)), "b": Samples(place)}),
    "subclass": lambda place: Recaptioned(place, size=6, crop="random"),
    "Subset": lambda place: Subset(plain(place), range(14, 1, -1)),
    "ConcatDataset": lambda place: ConcatDataset([plain(place), plain(place).select([1, 5, 6])]),
    "all at once": lambda place: Join(
        {"a": bucketed(place).select(range(14)).map(jittered), "b": Samples(place)}
    ),
}
OTHERS = {
    "plain": plain,
    "skipping": lambda place: plain(place).map(jittered),
    "a class": lambda place: Noisy(),
    "Hugging Face": hugging_face,
}
SKIPPING = {"skipping", "all at once"}
OPTIONS = {
    "weights": {"weights": np.arange(15) % 4},
    "repeats": {"repeats": 3},
    "group_by": {"group_by": np.arange(15) % 2},
    "exclude": {"exclude": ["0003", "0007"]},
    "collate_fn": {"collate_fn": default_collate},
    "all": {
        "weights": np.arange(15) % 4,
        "repeats": 2,
        "group_by": np.arange(15) % 3,
        "exclude": ["0003"],
        "collate_fn": default_collate,
        "steps_per_epoch": 5,
    },
}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return data.write_tars(tmp_path_factory.mktemp("shapes"), [9, 6], shaped)


@pytest.fixture
def remotely(shapes, tmp_path, bucket, monkeypatch):
    """Makes a function that opens a dataset of `shapes` in a bucket, with nothing cached."""
    url = bucket.upload(shapes)

    def with_empty_cache(make):
        monkeypatch.setenv("SHARDYARD_CACHE", tempfile.mkdtemp(dir=tmp_path))
        return make(url)

    return lambda make: partial(with_empty_cache, make)


@pytest.mark.parametrize("name", WRAPPED | OTHERS)
def test_wrapped_and_foreign_dataset(name, shapes):
    # Indexing a dataset raises SkipSample. An option leaves that check out.
    options = {"on_error": "raise"} if name in SKIPPING else {}
    check_conformance((WRAPPED | OTHERS)[name](shapes), **options)


@pytest.mark.parametrize("name", WRAPPED)
def test_remote_wrapped_dataset(name, shapes, remotely):
    options = {"on_error": "raise"} if name in SKIPPING else {}
    check_remote(remotely(WRAPPED[name]), WRAPPED[name](shapes), **options)


@pytest.mark.parametrize("name", OPTIONS)
def test_option(name, shapes):
    check_conformance(plain(shapes), **OPTIONS[name])


def test_all_options_on_remote_data(shapes, remotely):
    check_remote(remotely(plain), plain(shapes), **OPTIONS["all"])


@pytest.mark.parametrize("weighted", [True, False])
def test_mix_per_sample(shapes, remotely, weighted):
    def mix(place):
        a, b = plain(place), Samples(place, limit=6)
        return Mix({"a": (a, 1), "b": (b, 2)} if weighted else {"a": a, "b": b}, per="sample")

    check_conformance(mix(shapes))
    check_remote(remotely(mix), mix(shapes))


@st.composite
def combinations(draw, make):
    """A dataset or a mix, and any of the loader's options that have a meaning with it."""
    per = draw(st.sampled_from([None, "batch", "sample"]))
    # In one batch, rows must have like fields.
    alike = ["plain", "map", "select", "subclass", "skipping"]
    kinds = st.sampled_from(alike if per == "sample" else [*WRAPPED, *OTHERS])
    sources = {name: make(draw(kinds)) for name in ("ab" if per else "a")}
    options = {
        "seed": draw(st.integers(0, 9)),
        "shuffle": draw(st.sampled_from([True, False, "blocks"])),
        "drop_last": draw(st.booleans()),
        "steps_per_epoch": draw(st.sampled_from([None, 5])),
        "repeats": draw(st.sampled_from([1, 2, 3])),
        "on_error": draw(st.sampled_from(["raise", "skip"])),
        "collate_fn": draw(st.sampled_from([None, stacked])),
    }
    rows, reader = np.arange(len(sources["a"])), reader_of(sources["a"])
    of_first = {
        "weights": 1 + rows % 4 if options["shuffle"] else None,
        "group_by": rows > 1 if per != "sample" else None,
        "exclude": [reader.origin(5).key],
    }
    for name, value in of_first.items():
        if value is not None and draw(st.booleans()):
            options[name] = {"a": value} if per else value
    if per and draw(st.booleans()):
        sources = {name: (each, draw(st.floats(0.5, 3))) for name, each in sources.items()}
    return Mix(sources, per=per) if per else sources["a"], options


LAYOUTS = st.tuples(
    st.sampled_from([1, 2, 4]),
    st.fixed_dictionaries(
        {"workers": st.integers(0, 2), "backend": st.sampled_from(["threads", "processes"])}
    ),
)


@pytest.mark.filterwarnings("ignore:.*never loaded")
@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_any_combination_restores_at_every_step_on_any_ranks_and_workers(shapes, drawn):
    dataset, options = drawn.draw(combinations(lambda name: (WRAPPED | OTHERS)[name](shapes)))
    check_restores(dataset, options, drawn.draw(st.lists(LAYOUTS, min_size=1, max_size=2)))


class Careless(Wrapper):
    def read(self, request, buffers):
        return self.inner.read(request, buffers) | {"row": torch.arange(len(request))}


def test_the_check_fails_a_dataset_whose_rows_depend_on_their_batch(tars):
    with pytest.raises(AssertionError, match="'row' differs"):
        check_conformance(Dataset(Careless(reader_of(Images(tars)))))
