"""Two splits never resolve to the same samples."""

import shutil

import pytest

from tests.every_recipe import DATASETS, with_every_recipe
from tests.helpers import Project, write_classes

SAME = "The splits 'train' and 'val' resolve to the same samples"
WITH_A_SOURCE = {name: entry for name, entry in DATASETS.items() if "from" not in entry}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return with_every_recipe(Project(tmp_path_factory.mktemp("sources")))


@pytest.mark.parametrize("name", WITH_A_SOURCE)
def test_two_splits_of_a_source_that_has_none_are_refused(sources, name):
    sources.write_catalog(**{name: WITH_A_SOURCE[name] | {"splits": ["train", "val"]}})
    for result in (sources.run("plan"), sources.try_build()):
        assert result.status == 1
        assert SAME in result.err
    assert not list(sources.store.glob(f"datasets/{name}/shards/*"))


def test_a_link_is_the_same_samples_and_a_copy_is_leakage(project):
    write_classes(project.data / "train", each=2)
    project.set_pets(["train", "val"])
    (project.data / "val").symlink_to("train")
    assert SAME in project.try_build().err

    (project.data / "val").unlink()
    shutil.copytree(project.data / "train", project.data / "val")
    result = project.try_build()
    assert result.status == 0
    assert "Splits share content in 4" in result.err


def test_the_rows_of_one_table_are_the_same_samples(project):
    import pyarrow as pa
    from pyarrow import parquet

    write_classes(project.data / "files", each=2)
    images = [{"bytes": path.read_bytes(), "path": None} for path in project.data.rglob("*.jpg")]
    parquet.write_table(pa.table({"image": images}), project.data / "all.parquet")
    entry = {"recipe": "images", "source": "data/all.parquet", "splits": ["train", "val"]}
    project.write_catalog(pets=entry)
    assert SAME in project.try_build().err
