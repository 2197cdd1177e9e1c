"""Views are matched to COLMAP's images by substring, as in the challenge's own package."""

from contextlib import closing
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_assets.recipes.scenes import recipe, views
from shardyard_assets.recipes.scenes.matching import match_exactly, match_views
from shardyard_loaders import Scenes
from shardyard_store.errors import SampleError
from tests.assets.inputs.downloads.server import Server
from tests.scenes import assert_same_record, renamed_images, set_houses, small_scene
from tests.tar_samples import write_samples


def matches(ids, names, order_id="7f"):
    images = {number: SimpleNamespace(name=name) for number, name in enumerate(names)}
    return {view: names[number] for view, number in match_views(ids, order_id, images).items()}


@given(
    st.lists(st.text("0123456789abcdef", min_size=6, max_size=6), max_size=5, unique=True),
    st.sampled_from(["", "images/", "image_", "view", "X"]),
    st.sampled_from(["", ".png", ".JPEG", "_order_7f.png", "x.jpg"]),
)
def test_each_view_gets_the_image_whose_name_contains_its_id(ids, before, after):
    names = [before + view + after for view in reversed(ids)]
    assert matches(ids, names) == {view: name for view in ids for name in names if view in name}


@pytest.mark.parametrize(
    ("expected", "others"),
    [
        ({"1": "img1.png", "10": "img10.png", "0": "img0.png"}, []),
        ({"1": "img001.png", "2": None}, ["img12.png", "img20.png"]),
        ({"a": "xa.png", "ab": "xab.png"}, []),
        ({"ab": "ab.png"}, ["ab_mask.png"]),
        ({"ab": "ab.jpg"}, ["ab", "ab.png"]),
        ({"7": "image_7_order_7f.png", "f": None, "p": None}, ["image_8_order_7f.png"]),
    ],
)
def test_an_id_that_lies_inside_another_name_by_chance_takes_no_wrong_image(expected, others):
    names = others + [name for name in expected.values() if name]
    assert matches(list(expected), names) == {v: name for v, name in expected.items() if name}


def test_two_equally_good_images_are_an_error():
    with pytest.raises(SampleError, match=r"'ab' fits both .* 'left/ab.png' and 'right/ab.png'"):
        matches(["ab"], ["right/ab.png", "left/ab.png"])


def write_tars(folder, *spellings):
    for number, spelling in enumerate(spellings):
        scene = small_scene(number)
        members = scene.members | renamed_images(scene, spelling)
        write_samples(folder / f"dataset-{number:04d}.tar", {f"order_{scene.order_id}": members})


def build_at_patch_0(project, monkeypatch):
    with monkeypatch.context() as old:
        old.setattr(recipe.ScenesRecipe, "patch", 0)
        old.setattr(views, "match_views", match_exactly)
        return project.build()


def test_a_build_warns_when_no_view_matches(project):
    write_tars(project.data / "train", "{id}.png", "IMG_{number}.jpg")
    write_tars(project.data / "test", "{id}.jpg")
    set_houses(project, {"n_pts": 64}, splits=["train", "test"])
    result, scene = project.try_build(), small_scene(1)
    said = " ".join(result.err.split())
    assert result.status == 0, said
    assert "No view matches an image of COLMAP's in 1 of 3 scenes" in said
    view = min(camera.name for camera in scene.cameras)
    assert f"'order_{scene.order_id}' has the view '{view}' and the image 'IMG_0.jpg'" in said


def test_only_the_shards_that_were_matched_wrongly_are_rebuilt(project, monkeypatch):
    write_tars(project.data, "{id}.jpg", "{id}.png", "IMG_{number}.jpg")
    set_houses(project, {"n_pts": 256})
    old = project.release(f"houses@{build_at_patch_0(project, monkeypatch)['version']}")
    assert "matches in COLMAP are corrected" in " ".join(project.run("plan").out.split())
    assert project.build()["built"] == 1
    pairs = zip(*(r.split("train").shards for r in (old, project.release("houses"))), strict=True)
    assert [before.checksum == after.checksum for before, after in pairs] == [True, False, True]
    assert project.run("verify", old.ref).status == 0
    corrected = Scenes("houses", store=project.store)[1]

    monkeypatch.setattr(recipe, "open_tar", None)  # no tar is read a second time
    assert project.run("gc", "--keep", "0", "--grace", "0").status == 0
    assert project.build()["built"] == 0
    write_tars(project.data, "{id}.jpg", "{id}.jpg")
    project.build()
    assert_same_record(corrected, Scenes("houses", store=project.store)[1])


def test_a_tar_that_is_gone_from_the_downloads_is_fetched_to_be_checked(project, monkeypatch):
    write_tars(project.data, "{id}.jpg", "{id}.png")
    with closing(Server()) as server:
        server.files = {f"/{path.name}": path.read_bytes() for path in project.data.iterdir()}
        set_houses(project, {"n_pts": 64}, source=f"{server.url}/dataset-{{0000..0001}}.tar")
        build_at_patch_0(project, monkeypatch)
        sizes = set(map(len, server.files.values()))
        tars = [p for p in (project.store / "downloads").rglob("*") if p.stat().st_size in sizes]
        assert len(tars) == 2
        for path in tars:
            path.unlink()
        assert [project.build()["built"] for _ in range(2)] == [1, 0]
