"""A source that is too large for memory is listed on disk, with the same result."""

import gc
import json
import shutil
import tracemalloc

import pyarrow as pa
import pyarrow.parquet
import pytest

from shardyard_assets.catalog import load_catalog
from shardyard_assets.inputs import url_packs
from shardyard_assets.planning.dry_run import dry_plan
from shardyard_assets.progress import Progress
from shardyard_assets.spilling.containers import is_spilled
from tests.assets.recipes.images.sources.building import describe, encoded, write_tar
from tests.assets.spilling.limits import spilling_after
from tests.servers.scripted import scripted_server


def write_images(data, images, name=lambda n: f"{'ab'[n % 2]}/{n}.png"):
    for number, image in enumerate(images):
        (data / name(number)).parent.mkdir(parents=True, exist_ok=True)
        (data / name(number)).write_bytes(image)
    return list(map(name, range(len(images))))


def class_folders(data, images):
    write_images(data, images)
    (data / "a/0.jpg").write_bytes(encoded(kind="JPEG"))  # its stem is taken
    return data


def pattern(data, images):
    """Its choices overlap."""
    write_images(data, images)
    return data / "{a,*}/*.png"


def sidecars(data, images):
    for name in write_images(data, images, "{}.png".format):
        (data / name).with_suffix(".txt").write_text(f"about {name}")
        (data / name).with_suffix(".json").write_text(json.dumps({"from": name}))
    return data


def listing(data, images):
    names = write_images(data, images)
    rows = [f"{name},about {name},{n}\n" for n, name in enumerate(names + names[:3])]
    (data / "all.csv").write_text("image,caption,votes\n" + "".join(rows) + "a/gone.png,none,1\n")
    return data


def archive(data, images):
    members = {f"{'ab'[n % 2]}/{n}.png": image for n, image in enumerate(images)}
    return write_tar(data / "all.tar.gz", members, "w:gz")


def tars(data, images):
    for tar in range(2):
        own = dict(enumerate(images[tar::2]))
        members = {f"{n}.{x}": own[n] if x == "png" else b"1" for n in own for x in ("png", "cls")}
        write_tar(data / f"{tar}.tar", members)
    return data


def parquet(data, images):
    data.mkdir()
    table = pa.table({"image": images, "label": [n % 2 for n in range(len(images))]})
    pa.parquet.write_table(table, data / "all.parquet")
    return data


def plan_of(project):
    return dry_plan(load_catalog(project.catalog).select()[0], Progress())


def require_same_release_on_disk(project):
    expected = project.build()
    with spilling_after(4):
        plan = plan_of(project)
        assert is_spilled(plan.shards[-1].part.inputs)
        assert not plan.stale
        shutil.rmtree(project.store)
        assert project.build() == expected
    assert expected["samples"] >= 20


@pytest.mark.parametrize(
    "write", [class_folders, pattern, sidecars, listing, archive, tars, parquet]
)
def test_the_release_is_the_same(project, write):
    describe(project, write(project.data, list(map(encoded, range(20)))), rejects=1, max_count=9)
    require_same_release_on_disk(project)


def test_the_release_of_urls_is_the_same(project, monkeypatch):
    monkeypatch.setattr(url_packs, "_URLS_AT_ONCE", 8)
    with scripted_server() as web:
        web.answers = {f"/{n}.png": encoded(n) for n in range(20)}
        rows = "".join(f"{web.url}/{n}.png,about {n}\n" for n in [*range(22), 3])
        (project.root / "urls.csv").write_text(f"url,caption\n{rows}")
        params = {"url_column": "url", "allow_private_urls": True, "max_count": 9}
        describe(project, "urls.csv", rejects=1, **params)
        require_same_release_on_disk(project)


def test_a_worker_process_gets_its_slice(project):
    describe(project, class_folders(project.data, list(map(encoded, range(20)))), max_count=9)
    with spilling_after(4):
        assert project.build("--engine", "local")["samples"] == 21
    assert project.stale() == {}


@pytest.mark.parametrize("write", [class_folders, pattern])
def test_a_plan_holds_no_object_for_each_file(project, write):
    describe(project, write(project.data, [b"x"] * 4000), max_count=100)
    plan_of(project)  # it imports modules
    peaks = []
    for limit in (64, 10_000):
        gc.collect()
        tracemalloc.start()
        with spilling_after(limit, merged_runs=8):
            plan_of(project)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] < peaks[1] / 2
