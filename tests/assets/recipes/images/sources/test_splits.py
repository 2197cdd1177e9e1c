"""Rows that name their split, and other ways in which a source could be misread in silence."""

import sys

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from tests.assets.recipes.images.sources.building import (
    build,
    describe,
    encoded,
    failure,
    write_tar,
)
from tests.helpers import run_cli, write_image

WRITERS = {"parquet": pyarrow.parquet.write_table, "arrow": pyarrow.feather.write_feather}


def write_rows(project, form, splits, column="split", name="rows", first=0):
    """A source in which the sample `n` has the nth of `splits`."""
    numbers = range(first, first + len(splits))
    columns = {"id": list(map(str, numbers)), "label": [0] * len(splits), column: splits}
    project.data.mkdir(exist_ok=True)
    path = project.data / f"{name}.{form}"
    if form == "csv":
        for number in numbers:
            write_image(project.data / f"{number}.png")
        rows = (f"{n}.png,0,{split or ''}\n" for n, split in zip(numbers, splits, strict=True))
        path.write_text(f"file,label,{column}\n{''.join(rows)}")
        return path
    table = pa.table(columns | {"image": list(map(encoded, numbers))})
    if form == "python":
        (project.root / "rows.py").write_text(f"ROWS = {table.to_pylist()!r}")
        return "python:rows:ROWS"
    WRITERS[form](table, path)
    return path


def keys(project):
    splits = project.release().manifest.splits
    return {split: "".join(sorted(project.samples(split=split))) for split in splits}


@pytest.mark.parametrize("form", ["parquet", "arrow", "csv", "python"])
def test_rows_go_to_their_split_and_strays_are_told_of(project, form):
    splits = ["train", "Test ", "trian", "train", "valid", "training", "trian"]
    describe(project, write_rows(project, form, splits), ["train", "test"])
    result = project.try_build()
    assert keys(project) == {"train": "03", "test": "1"}
    assert result.err.count("2 rows have the split 'trian'") == 1
    assert "1 row has the split 'training'" in result.err
    assert "valid" not in result.err
    assert "no split for 'other'" in failure(project, write_rows(project, form, splits), ["other"])
    assert "Fill it in" in failure(project, write_rows(project, form, ["train", None]))


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_a_file_that_holds_only_another_split_adds_nothing(project, form):
    write_rows(project, form, ["train", "train"], name="a")
    write_rows(project, form, ["holdout"], name="b", first=2)
    describe(project, project.data / f"*.{form}", ["train", "holdout"])
    assert "not read" not in project.try_build().err
    assert keys(project) == {"train": "01", "holdout": "2"}


def test_a_subset_column_divides_a_table_only_if_it_names_splits(project):
    build(project, write_rows(project, "parquet", ["coco", "flickr", None], "subset"))
    assert keys(project) == {"train": "012"}
    build(project, write_rows(project, "parquet", ["train", "test"], "subset"))
    assert keys(project) == {"train": "0"}


def test_init_and_convert_find_the_splits_of_a_table(project):
    path = write_rows(project, "parquet", ["test", "train", "train"])
    assert project.run("init", path).status == 0
    project.build()
    assert set(project.release("rows").manifest.splits) == {"train", "test"}
    path = write_rows(project, "parquet", ["test", "train", "tset"])
    told = run_cli("convert", "-d", path, "-o", project.root / "out", "--max-size", "1MB").out
    assert "Wrote 1 sample" in told
    assert "1 row has the split 'tset'" in told


def test_a_tar_that_is_reached_twice_is_refused(project):
    write_tar(project.data / "0.tar", {"a.png": encoded(), "a.cls": b"0"})
    assert build(project, project.data / "{0,*}.tar")["samples"] == 1
    (project.data / "latest.tar").symlink_to("0.tar")
    assert "latest.tar are the same file" in failure(project, project.data)


def test_offline_never_runs_clip_benchmarks_builder(project, monkeypatch):
    """The stand-in does as the real one does for many names: it ignores `download`."""
    calls = []

    class Builder:
        get_dataset_default_task = str

        def build_dataset(name, **options):
            calls.append(name)
            return [(encoded(), 0)]

    monkeypatch.setitem(sys.modules, "clip_benchmark.datasets.builder", Builder)
    describe(project, "clip_benchmark:flickr30k")
    result = project.try_build("--offline")
    assert (result.status, calls) == (1, [])
    assert "Run `shardyard fetch`" in result.err
    assert project.run("fetch").status == 0
    assert project.build("--offline")["samples"] == 1
    assert calls == ["flickr30k"]
