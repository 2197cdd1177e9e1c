"""`images`, `records` and `scenes`, each made `from:` another release or a view of it."""

import json

import pytest

from shardyard_loaders import Images, Records
from tests.helpers import write_classes, write_image

FUNCTIONS = """
def size(sample, rng):
    return {"bytes": len(sample["jpg"]), "label": int(sample["cls"]), "width": sample["width"]}

def double(sample, rng):
    return {"twice": 2 * sample["bytes"]}
"""


def build_all(project, **datasets):
    project.write_catalog(**datasets)
    result = project.try_build()
    assert result.status == 0, result.err
    return result.json


@pytest.fixture
def pets(project):
    write_classes(project.data, each=4)
    (project.root / "functions.py").write_text(FUNCTIONS)
    return {
        "pets": {"recipe": "images", "source": "data", "params": {"max_count": 3}},
        "dogs": {
            "recipe": "view",
            "from": "pets",
            "params": {"where": "label = 1", "columns": {"area": "width * height"}},
        },
    }


def test_records_read_a_view_of_images_and_other_records(project, pets):
    build_all(
        project,
        **pets,
        sizes={"recipe": "records", "from": "dogs", "params": {"function": "functions:size"}},
        twice={"recipe": "records", "from": "sizes", "params": {"function": "functions:double"}},
    )
    sizes = {f"dog/{x.stem}": x.stat().st_size for x in sorted((project.data / "dog").iterdir())}
    found = [
        {k: v if k == "key" else int(v) for k, v in x.items()}
        for x in Records("sizes", store=project.store)
    ]
    assert found == [{"key": k, "bytes": n, "label": 1, "width": 24} for k, n in sizes.items()]
    twice = {each["key"]: int(each["twice"]) for each in Records("twice", store=project.store)}
    assert twice == {key: 2 * size for key, size in sizes.items()}


def test_images_resize_a_view_and_keep_its_classes_and_columns(project, pets):
    small = {"recipe": "images", "from": "dogs", "params": {"size": 8, "image_format": "raw"}}
    build_all(project, **pets, small=small)
    ours = Images("small", store=project.store)
    expected = Images("dogs", store=project.store, size=8)
    assert list(ours.classes) == ["cat", "dog"]
    assert ours.table(["key", "label", "area"]).to_pylist() == [
        {"key": f"dog/00{n}", "label": 1, "area": 24 * 16} for n in range(4)
    ]
    # The loader decodes a JPEG at a smaller scale, so the pixels are close and not equal.
    assert (ours[2]["image"].float() - expected[2]["image"].float()).abs().mean() < 12
    write_image(project.data / "dog/002.jpg", seed=1)
    assert build_all(project, **pets, small=small)["small"]["built"] == 1


def test_images_keep_every_caption_unless_a_view_replaces_them(project):
    write_image(project.data / "a.jpg")
    row = {"file_name": "a.jpg", "captions": ["one", "two"], "score": 3}
    (project.data / "metadata.jsonl").write_text(json.dumps(row))
    new = {"columns": {"text": "'first' || chr(10) || 'second'"}}
    build_all(
        project,
        web={"recipe": "images", "source": "data"},
        new={"recipe": "view", "from": "web", "params": new},
        same={"recipe": "images", "from": "web"},
        other={"recipe": "images", "from": "new", "params": {"keep_metadata": False}},
    )
    assert project.samples("same") == project.samples("web")
    assert Images("other", store=project.store)[0]["text"] == "first\nsecond"
    assert "json" not in project.samples("other")["a"]


def test_images_keep_a_views_columns_for_which_json_has_no_type(project, pets):
    pets["dogs"]["params"]["columns"] = {"day": "date '2020-01-02'", "raw": "'A'::blob"}
    build_all(project, **pets, again={"recipe": "images", "from": "dogs"})
    found = json.loads(project.samples("again")["dog/000"]["json"])
    assert found == {"day": "2020-01-02", "raw": "41"}


@pytest.mark.parametrize("recipe", ["images", "scenes"])
def test_a_parent_with_no_tars_is_named(project, pets, recipe):
    sizes = {"recipe": "records", "from": "pets", "params": {"function": "functions:size"}}
    project.write_catalog(pets=pets["pets"], sizes=sizes, child={"recipe": recipe, "from": "sizes"})
    assert "'sizes' holds no tars" in project.try_build().err
