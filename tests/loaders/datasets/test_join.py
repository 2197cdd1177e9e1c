import json
import tempfile

import pytest
import torch

from shardyard_loaders import Images, Join, Loader, Posteriors, Records, Samples, SkipSample
from shardyard_loaders.datasets.base import reader_of
from shardyard_loaders.datasets.reader import Identity
from shardyard_loaders.datasets.reopening import reopen
from shardyard_store.errors import SampleError, UsageError
from tests.helpers import Project, write_classes, write_image
from tests.loaders import data
from tests.loaders.conformance import check_conformance, check_remote

ENCODER = """
import torch

def load():
    return lambda images: (images[:, :, ::4, ::4], torch.zeros_like(images[:, :, ::4, ::4]))
"""
LENGTHS = """
import pyarrow as pa
from shardyard_assets.recipes import Params
from shardyard_assets.recipes.records.base import Record, RecordRecipe
from shardyard_assets.recipes.tar_inputs import samples_of
from shardyard_store.formats.records.input_hashes import hash_input

class Lengths(RecordRecipe):
    Params = Params
    unit = "tars"
    columns = {"input:text": pa.string()}

    def list_inputs(self, source, access):
        return access.files(source, (".tar",))

    def records(self, job):
        for tar in job.inputs():
            for sample in samples_of(tar, job):
                text = sample.members["txt"].decode()
                hashes = {"input:text": hash_input(text)}
                yield Record(sample.key, sample.source, hash_input(text), {"n": len(text)}, hashes)
"""


def texts(folder, numbers, changed=()):
    members = {f"{n:04d}.txt": b"%s %d" % (b"new" if n in changed else b"old", n) for n in numbers}
    return Samples(data.write_tar(folder / "0.tar", members).parent)


def test_samples_are_matched_by_key(images, tmp_path):
    dataset = Join({"image": images, "caption": texts(tmp_path, range(30, -1, -1))})
    assert len(dataset) == 21
    for batch in Loader(dataset, 4, workers=1):
        numbers = batch["image"]["label"].tolist()
        assert batch["key"] == batch["caption"]["key"] == [f"{n:04d}" for n in numbers]
        assert batch["caption"]["txt"] == [b"old %d" % n for n in numbers]
    assert dataset.by_key("0007")["caption"] == {"key": "0007", "txt": b"old 7"}
    assert dataset.table().select(["label", "caption.text"]).to_pylist()[3] == {
        "label": 3,
        "caption.text": "old 3",
    }
    assert dataset.table(["image.label"]).column(0).to_pylist() == list(range(21))


def test_a_missing_key(images, tmp_path):
    parts = {"image": images, "caption": texts(tmp_path / "a", [9, 40, 3, 5])}
    with pytest.raises(
        UsageError, match=r"'caption'.* lacks 18 of the 21 keys of 'image', such as"
    ):
        Join(parts)
    dataset = Join(parts, missing="drop")
    assert [item["caption"]["txt"] for item in dataset] == [b"old 3", b"old 5", b"old 9"]
    info = reader_of(dataset).info
    identity = Identity(*json.loads(json.dumps(info.identity, sort_keys=True)))
    reopened = reopen(identity, info.version, info.length, None)
    assert (reopened.info.version, reopened.origin(2).key) == (dataset.version, "0009")
    with pytest.raises(UsageError, match="no sample has a key that is in all its datasets"):
        Join({"image": images, "caption": texts(tmp_path / "b", [40])}, missing="drop")


def test_bad_arguments(images, tmp_path):
    texts(tmp_path, [1, 2])
    data.write_tar(tmp_path / "1.tar", {"0002.txt": b""})
    for arguments, message in [
        (([images],), "needs a dict of datasets"),
        (({},), "needs a dict of datasets"),
        (({"key": images},), "other than 'key'"),
        (({"a": images, "b": [1, 2]},), "'b' is a list, which has no keys"),
        (({"a": images}, "skip"), "missing must be one of"),
        (({"a": images, "b": Samples(tmp_path)},), "'b'.* has the key '0002' twice"),
    ]:
        with pytest.raises(UsageError, match=message):
            Join(*arguments)


def picky(item):
    if item["key"] == "0002":
        raise SkipSample
    return item


def test_a_substitute_replaces_the_sample_in_every_dataset(images, tmp_path):
    data.write_tars(tmp_path, [21], lambda n: data.labelled(n) | ({} if n % 5 else {"png": b"no"}))
    dataset = Join({"a": images.map(picky), "b": Images(tmp_path)})
    with pytest.raises(SampleError, match=r"key '0000'.*on_error"):
        list(Loader(dataset, 21, workers=0, shuffle=False))
    for each in (dataset, dataset.map(dict)):
        loader = Loader(each, 21, workers=0, on_error="skip")
        [batch] = loader
        assert batch["key"] == batch["a"]["key"] == batch["b"]["key"]
        assert torch.equal(batch["a"]["image"], batch["b"]["image"])
        assert loader.stats.skipped == 6


def test_exact_and_read_ahead(tars, tmp_path, bucket, monkeypatch):
    captions = texts(tmp_path / "texts", range(17, 2, -1))

    def joined(place):
        images = Images(place, size=6, crop="random")
        return Join({"text": captions, "image": images}).select(range(1, 15))

    url = bucket.upload(tars)

    def with_empty_cache():
        monkeypatch.setenv("SHARDYARD_CACHE", tempfile.mkdtemp(dir=tmp_path))
        return joined(url)

    check_remote(with_empty_cache, joined(tars))
    check_conformance(joined(tars))


def test_partners_get_the_same_crop(tars):
    parts = {name: Images(tars, size=6, crop="random", flip=True) for name in "ab"}
    [batch] = Loader(Join(parts), 21, workers=0)
    assert torch.equal(batch["a"]["image"], batch["b"]["image"])


def test_a_row_computed_from_a_replaced_caption(tmp_path):
    project = Project(tmp_path)
    old = texts(project.data, range(5))
    (project.root / "lengths.py").write_text(LENGTHS)
    project.write_catalog(lengths={"recipe": "lengths:Lengths", "source": "data"})
    project.build()
    lengths = Records("lengths", store=project.store)
    assert len(Join({"text": old, "length": lengths})) == 5
    new = texts(tmp_path / "new", range(4, -1, -1), changed=[1, 3])
    message = "2 samples of 'length'.* another `text` than 'text' holds, such as '0003'"
    with pytest.raises(UsageError, match=message):
        Join({"text": new, "length": lengths})
    dropped = Join({"length": lengths.select(range(4)), "text": new}, missing="drop")
    assert [item["key"] for item in dropped] == ["0000", "0002"]


def test_a_latent_of_a_replaced_image(tmp_path):
    project = Project(tmp_path)
    write_classes(project.data / "photos", each=2)
    for path in sorted((project.data / "photos").rglob("*.jpg")):
        write_image(project.data / "depth" / path.parent.name / path.name)
    (project.root / "encoder.py").write_text(ENCODER)
    project.write_catalog(
        photos={"recipe": "images", "source": "data/photos"},
        depth={"recipe": "images", "source": "data/depth"},
        latents={"recipe": "posteriors", "from": "photos", "params": {"encoder": "encoder:load"}},
    )
    assert project.try_build().status == 0
    latents = Posteriors("latents", store=project.store)

    def with_latents(name, **options):
        return Join({"image": Images(name, store=project.store), "vae": latents}, **options)

    assert len(with_latents("photos")) == len(with_latents("depth")) == 4
    write_image(project.data / "photos/dog/000.jpg", seed=1)
    project.build("photos")
    with pytest.raises(UsageError, match=r"'vae'.* another `image` than 'image' holds.*dog/000"):
        with_latents("photos")
    assert len(with_latents("photos", missing="drop")) == 3
    assert project.try_build().status == 0
    with pytest.raises(UsageError, match="another `image`"):
        Join({"old": latents, "new": Posteriors("latents", store=project.store)})
