"""The synthetic project that tests/frozen/format-2 is a copy of.

No image is resized and no statistics are summed, so nothing frozen depends on the CPU.
"""

import json
import tarfile
from unittest import mock

import numpy as np

from shardyard_store.releases import store
from tests import grids
from tests.helpers import write_image
from tests.loaders import data

MODELS = """\
import numpy as np


def encoder():
    return lambda pixels: (pixels[:, :, ::4, ::4], pixels[:, :, ::4, ::4] * 0)


def letters():
    def model(batch):
        codes = [np.float32(list(text.encode()))[:, None] / 8 for text in batch["text"]]
        return {"hidden": codes, "length": list(map(len, codes))}

    return model


def names():
    return lambda batch: {"name": [key[-40:] for key in batch["key"]]}
"""
_BUCKETS = [[8, 12], [12, 8]]
_WEATHER = {
    "prognostic": ["z@500", "z@850", "t2m"],
    "means": "data/means.nc",
    "stds": "data/stds.nc",
}


def _derived(recipe, parent, **params):
    return {"recipe": recipe, "from": parent, "params": params}


def _weather(source="data/weather.nc", **params):
    return {"recipe": "grid", "source": source, "params": _WEATHER | params}


DATASETS = {
    "photos": {"recipe": "images", "source": "data/photos", "params": {"max_count": 8}},
    "hashes": _derived("features", "photos", model="phash"),
    "clean": _derived(
        "view",
        "photos",
        join={"hashes": "hashes", "new": "data/captions.csv"},
        where="stars > 0",
        columns={"text": "coalesce(new.caption, text)", "score": "stars / 2"},
        dedupe={"by": "hashes.phash"},
    )
    | {"splits": {"train": {}, "val": {"from": "train", "share": 0.2}}},
    "latents": _derived("posteriors", "clean", encoder="stand_ins:encoder", buckets=_BUCKETS),
    "letters": _derived(
        "features", "clean", model="stand_ins:letters", inputs=["text"], dtype="bfloat16"
    ),
    # Its split `test` has no labels.
    "pets": {"recipe": "images", "source": "data/pets/{split}", "splits": ["train", "test"]},
    "pet_latents": _derived("posteriors", "pets", encoder="stand_ins:encoder"),
    "poems": {"recipe": "images", "source": "data/poems"},
    # The indexes of these three are large enough to have pages.
    "notes": {"recipe": "tars", "source": "data/notes"},
    "odd_notes": _derived(
        "view", "notes", where="text::int % 2 = 1", columns={"again": "repeat(key, 2)"}
    ),
    "note_names": _derived("features", "notes", model="stand_ins:names", inputs=["text"]),
    "weather": _weather(boundary=["sin_hour"], static=["orography"]),
    "half": _weather(dtype="float16"),
    "gappy": _weather("data/gappy.nc", gaps="skip"),
    "listed": {"recipe": "images", "source": "data/pets/train", "params": {"max_count": 4}},
    "listed_view": _derived("view", "listed", where="key not like '%1'"),
}
_LISTED = ("listed", "listed_view")
"""These get `lists/`, as if they had very many shards."""

_PHOTOS = ["Images", "photos", {"size": 8, "crop": "random", "flip": True}]
_PETS = ["Images", "pets", {"split": "train"}]
_LATENTS = ["Posteriors", "latents", {"split": "train", "resample": True}]
_LETTERS = ["Records", "letters", {"split": "train"}]
_WINDOWS = {"inputs": 2, "targets": 1, "steps": 1}
_SHUFFLED = {"batch_size": 2, "seed": 7}


def _case(*dataset, **options):
    return {"dataset": list(dataset), "loader": _SHUFFLED | options}


CASES = {
    "images": _case(*_PHOTOS),
    "view": _case("Images", "clean", {"split": "train", "size": 8, "columns": ["text", "score"]}),
    "features": _case("Records", "hashes", {}),
    "bfloat16": _case(*_LETTERS),
    "buckets": _case("Images", "photos", {"buckets": _BUCKETS, "crop": "random"}),
    "join": {"join": {"vae": _LATENTS, "text": _LETTERS}, "loader": _SHUFFLED},
    "unlabelled": _case("Posteriors", "pet_latents", {"split": "test"}),
    "multiline": _case("Images", "poems", {}),
    "pages": _case("Samples", "notes", {}),
    "view-pages": _case("Samples", "odd_notes", {"columns": ["again"]}),
    "record-pages": _case("Records", "note_names", {}),
    "levels": _case("Windows", "weather", _WINDOWS | {"crop": [2, 3], "valid": True}),
    "static": _case("Windows", "weather", {"hist": 0, "steps": 1}),
    "float16": _case("Windows", "half", {"hist": 0, "steps": 1}),
    "gaps": _case("Windows", "gappy", {"hist": 0, "steps": 1}),
    "lists": _case("Images", "listed", {}),
    "view-lists": _case("Images", "listed_view", {}, shuffle="blocks"),
    "balanced": _case(*_PETS, weights="balanced"),
    "weights": _case(*_PETS, weights=[1, 0, 2, 0.5, 4, 1, 1, 3, 0.25, 1]),
    "repeats": _case(*_PHOTOS, repeats=3),
    "group-by": _case(*_PHOTOS, group_by="stars", drop_last=False),
    "exclude": _case(*_PETS, exclude=["cat/001", "dog/003", "dog/004"]),
    "per-sample": {
        "mix": {"photos": [_PHOTOS, 1], "view": [["Images", "clean", _PHOTOS[2]], 2]},
        "per": "sample",
        "loader": _SHUFFLED | {"steps_per_epoch": 5},
    },
}


def write_sources(project):
    photos = project.data / "photos"
    for number in range(20):
        size = [(14, 8), (8, 14)][number % 2]
        write_image(photos / f"{number:02d}.png", size, seed=number % 18)  # two are duplicates
        (photos / f"{number:02d}.txt").write_text(f"photo {number}")
        (photos / f"{number:02d}.json").write_text(json.dumps({"stars": number % 5}))
    (project.data / "captions.csv").write_text("key,caption\n01,a new caption\n04,another\n")

    for number in range(10):
        name = f"{'cat' if number < 3 else 'dog'}/{number:03d}.png"
        write_image(project.data / "pets/train" / name, (8, 8))
    for number in range(4):
        write_image(project.data / f"pets/test/{number}.png", (8, 8))

    def poem(number):
        return {"png": data.encoded(data.pixels(number, 4, 4)), "txt": b"verse\n%d" % number}

    data.write_tars(project.data / "poems", [4], poem)
    notes = {f"{number:0520d}.txt": b"%d" % number for number in range(130)}
    data.write_tar(project.data / "notes/0.tar", notes, tarfile.PAX_FORMAT)

    weather = grids.weather(times=10)
    weather["orography"][:] = np.arange(24).reshape(4, 6) % 4
    grids.write(weather, project.data / "weather.nc")
    grids.write(weather.drop_isel(time=4), project.data / "gappy.nc")
    fields, over = weather[["z", "t2m"]], ["time", "latitude", "longitude"]
    grids.write(fields.mean(over), project.data / "means.nc")
    grids.write(fields.std(over), project.data / "stds.nc")

    (project.root / "stand_ins.py").write_text(MODELS)
    project.write_catalog(**DATASETS)


def build(project):
    def run(*arguments):
        result = project.run(*arguments)
        assert result.status == 0, result.err

    inline = ("build", "--no-dagster", "--engine", "inline")
    run(*inline, *(name for name in DATASETS if name not in _LISTED))
    with mock.patch.object(store, "MAX_INLINE_SHARDS", 2):
        run(*inline, *_LISTED)
    run("copy", "notes", project.store)  # so that it needs no source at a fixed path
