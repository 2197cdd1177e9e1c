"""The `features` recipe with a model of the user's own."""

import re

import numpy as np
import pytest
import torch
from PIL import Image

from shardyard_loaders import Images, Join, Loader, Records
from shardyard_store.errors import UsageError
from tests.features import PETS, build, seen, write_captioned, write_model
from tests.helpers import write_classes, write_image
from tests.loaders.conformance import check_conformance
from tests.loaders.data import write_tar
from tests.posteriors import records


@pytest.fixture
def pets(project):
    write_classes(project.data, each=5, suffix="png")
    return project


def pixels_of(path):
    return torch.tensor(np.array(Image.open(path))).permute(2, 0, 1)


def test_each_kind_of_output_is_stored_with_its_own_sample(pets):
    write_model(
        pets,
        """{
            "mean": batch["image"].float().mean((1, 2, 3)) * scale,
            "corner": batch["image"][:, :, 0, 0].numpy(),
            "name": [key.upper() for key in batch["key"]],
            "ragged": [torch.ones(n + 1) for n in batch["label"]],
        }""",
    )
    result = build(pets, inputs=["image", "label"], size=[16, 24], batch_size=3, args={"scale": 2})
    assert result.status == 0, result.err
    found = records(pets, "features")
    assert list(found) == [item["key"] for item in Images("pets", store=pets.store)]
    for key, record in found.items():
        pixels = pixels_of(pets.data / f"{key}.png")
        assert record["mean"] == pytest.approx(2 * pixels.float().mean())
        assert torch.equal(record["corner"], pixels[:, 0, 0])
        assert (record["name"], len(record["ragged"])) == (key.upper(), 1 + key.startswith("dog"))
    assert max(map(len, seen(pets, batches=True))) == 3
    check_conformance(Records("features", store=pets.store))


def test_without_a_size_images_are_a_list_and_scalars_reach_a_view(pets):
    write_image(pets.data / "cat/wide.png", size=(40, 8))
    write_model(pets, """{"across": [each.shape[2] for each in batch["image"]]}""")
    params = {"join": {"f": "features"}, "where": "f.across = 40"}
    result = build(pets, more={"wide": {"recipe": "view", "from": "pets", "params": params}})
    assert result.status == 0, result.err
    assert [item["key"] for item in Images("wide", store=pets.store)] == ["cat/wide"]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("length", [2, 3000])
def test_arrays_are_rounded_as_torch_rounds_them(pets, dtype, length):
    values = f"torch.linspace(-300, 301, {length}) / 7"
    rows = f"[{values}] * len(batch['key'])"
    ragged = f"[({values})[n:] for n in batch['label']]"
    write_model(pets, f"dict(fixed={rows}, ragged={ragged}, score=[0.1] * len(batch['key']))")
    assert build(pets, inputs=["label"], dtype=dtype).status == 0
    expected = eval(values).to(getattr(torch, dtype))
    dataset = Records("features", store=pets.store)
    [batch] = Loader(dataset, 10, shuffle=False, workers=0)
    for found in (batch["fixed"][9], batch["ragged"][0], dataset[0]["fixed"]):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert batch["score"].tolist() == [0.1] * 10


def test_features_of_features_get_the_fields_as_records_gives_them(pets):
    write_model(pets, """{"pair": torch.stack([batch["label"] / 4, batch["label"] + 1.0], 1)}""")
    (pets.root / "second.py").write_text(
        "def load():\n    return lambda batch: {'total': batch['pair'].sum(1)}\n"
    )
    params = {"model": "second:load", "inputs": ["pair"]}
    more = {"totals": {"recipe": "features", "from": "features", "params": params}}
    result = build(pets, inputs=["label"], dtype="bfloat16", more=more)
    assert result.status == 0, result.err
    assert [float(each["total"]) for each in records(pets, "totals").values()] == [1] * 5 + [
        2.25
    ] * 5


@pytest.mark.parametrize(
    ("body", "params", "message"),
    [
        ("{'x': torch.ones(1)}", {}, "returned fewer rows of 'x' than its batch has samples"),
        ("{'x': [1] * 99}", {}, "returned more rows of 'x'"),
        ("{'x': 1.0}", {}, "returned a single float as 'x'"),
        ("torch.ones(3)", {}, "returned a Tensor. It must map a batch to a dict"),
        ("{}", {}, "returned an empty dict"),
        ("1 / 0", {}, "raised ZeroDivisionError"),
        ("{'x': [None for k in batch['key']]}", {}, "that cannot be stored"),
        ("{'source': batch['key']}", {}, "'source', which is a column of the sample table"),
        (
            "{'x': [np.nan if k == 'dog/002' else 0.0 for k in batch['key']]}",
            {},
            "NaN or infinity in 'x' for 'dog/002'",
        ),
        ("{'x': [[1e6] for k in batch['key']]}", {"dtype": "float16"}, "too large for float16"),
        ("{}", {"inputs": ["lable"]}, "has no `lable`. Did you mean 'label'?"),
        ("{}", {"args": {"other": 1}}, "Cannot load the model my_model:load: TypeError"),
        ("{}", {"model": "phash", "size": 8}, "`phash` takes no"),
        ("{}", {"model": "dinov2"}, "it should be `module:callable`"),
    ],
)
def test_a_faulty_model_publishes_nothing(pets, body, params, message):
    write_model(pets, body)
    result = build(pets, **params)
    assert result.status != 0
    assert message in " ".join(result.err.split())
    assert not (pets.store / "datasets/features/releases").exists()


def test_a_join_notices_a_text_that_was_changed_since(project):
    write_captioned(project.data, {"a": "one", "b": "two"})
    write_model(project, """{"letters": list(map(len, batch["text"]))}""")
    assert build(project, inputs=["text"]).status == 0

    def join():
        parts = {"pets": Images, "features": Records}
        return Join({name: kind(name, store=project.store) for name, kind in parts.items()})

    assert [int(item["features"]["letters"]) for item in join()] == [3, 3]
    write_captioned(project.data, {"a": "one", "b": "three"})
    project.build("pets")
    with pytest.raises(UsageError, match=r"computed from another `text`.*'b'"):
        join()


def test_a_split_without_labels_beside_one_with_them(project):
    write_classes(project.data / "train", each=2, suffix="png")
    write_image(project.data / "test/x.png")
    write_model(project, """{"n": [1] * len(batch["key"])}""")
    splits = {"splits": ["train", "test"]}
    parent = PETS | {"source": "data/{split}"} | splits
    assert build(project, parent, splits).status == 0
    assert list(records(project, "features", "test")) == ["x"]
    result = build(project, parent, splits, inputs=["label"])
    assert "The split 'test' of pets@" in result.err
    assert "has no `label`" in " ".join(result.err.split())


def test_members_of_tars_and_a_sample_that_lacks_one(project):
    import webdataset

    project.data.mkdir()
    with webdataset.TarWriter(str(project.data / "0.tar")) as tar:
        tar.write({"__key__": "a", "bin": b"12345", "txt": "one\ntwo\n", "json": {"stars": 4}})
        tar.write({"__key__": "b", "txt": "three", "json": {"stars": 1}})
    write_model(
        project,
        """dict(size=list(map(len, batch["bin"])), said=batch["text"], all=batch["texts"],
                twice=batch["stars"] * 2)""",
    )
    parent, keys = {"recipe": "tars", "source": "data"}, {"checks": {"max_rejected": 0.5}}
    result = build(project, parent, keys, inputs=["bin", "text", "texts", "stars"])
    assert result.status == 0, result.err
    expected = {"key": "a", "size": 5, "said": "one\ntwo", "all": ["one", "two"], "twice": 8}
    assert records(project, "features") == {"a": expected}
    assert project.rejects("features") == {"0.tar": "key 'b': it has no `bin`"}


def test_a_column_has_one_type_whatever_each_shard_or_split_holds(project):
    for split, key, value in (("train", "a", b"0.5"), ("train", "b", b"4"), ("val", "c", b"3")):
        (project.data / split).mkdir(parents=True, exist_ok=True)
        write_tar(project.data / split / f"{key}.tar", {f"{key}.json": b'{"score": %s}' % value})
    (project.root / "doubling.py").write_text(
        "def load():\n    return lambda batch: {'twice': batch['score'] * 2}\n"
    )
    params = {"model": "doubling:load", "inputs": ["score"]}
    project.write_catalog(
        web={"recipe": "tars", "source": "data/{split}", "splits": ["train", "val"]},
        features={"recipe": "features", "from": "web", "params": params},
    )
    assert project.try_build().status == 0
    assert [each["twice"] for each in Records("features", store=project.store)] == [1, 8]
    twice = Records("features", "val", store=project.store).table(["twice"])["twice"]
    assert (str(twice.type), twice.to_pylist()) == ("double", [6])


def test_a_fault_in_every_shard_is_reported_once(project):
    project.data.mkdir(exist_ok=True)
    for key in "abcdefgh":
        write_tar(project.data / f"{key}.tar", {f"{key}.txt": key.encode()})
    write_model(project, "{'x': [np.nan for k in batch['key']]}")
    params = {"model": "my_model:load", "inputs": ["text"]}
    project.write_catalog(
        web={"recipe": "tars", "source": "data"},
        features={"recipe": "features", "from": "web", "params": params},
    )
    message = " ".join(project.try_build().err.split())
    assert message.count("NaN") == 1
    assert "8 of 8 shards" in message
    assert re.search(r"The same for ('[a-h]', ){4}'[a-h]' and 2 more\.", message)
