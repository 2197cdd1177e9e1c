"""The examples, and a user's own class on the bare interface."""

import runpy
import shutil

import numpy as np

from shardyard_loaders import Records
from tests.helpers import REPOSITORY

BARE = """
import pyarrow as pa
from shardyard_assets.recipes import Params, Recipe
from shardyard_store import ShardyardError
from wording import SUFFIX

class Shout(Recipe):
    def list_inputs(self, source, access):
        return access.files(source, [".txt"])

    def build(self, job):
        [item] = job.inputs()
        (job.folder / item.key).write_bytes(job.read(item).upper() + SUFFIX)
        row = {"key": item.key, "source": item.source, "content_hash": job.digest(item)}
        return pa.Table.from_pylist([row | {"size": item.size}])

    def schema(self, summary):
        from pandera.pyarrow import Check, Column, DataFrameSchema
        return DataFrameSchema({"size": Column(pa.int64(), Check.gt(0))})

    def read_back(self, job):
        return [path.name for path in job.folder.iterdir()]

    def check(self, tables):
        if len(tables["train"]) > 10:
            raise ShardyardError("Too loud.")
        return ["A little loud."]
"""


def start_example(name, project, monkeypatch):
    shutil.copytree(REPOSITORY / "examples" / name, project.root, dirs_exist_ok=True)
    monkeypatch.chdir(project.root)
    runpy.run_path("make_source.py")


def test_the_example_of_a_function(project, monkeypatch, capsys):
    start_example("records_function", project, monkeypatch)
    assert project.build()["rejected"] == 1
    runpy.run_path("read.py", run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "['page0-line0', 'page0-line1', 'page0-line2'] [5, 5, 6] [5, 5, 5]",
        "['page1-line0', 'page1-line2'] [4, 4] [4, 4]",
    ]


def test_the_example_of_a_recipe(project, monkeypatch, capsys):
    start_example("own_recipe", project, monkeypatch)
    assert project.build("--engine", "local", "--workers", "1")["samples"] == 12
    runpy.run_path("read.py", run_name="__main__")
    assert capsys.readouterr().out == "(4, 16, 3)\n" * 2
    rows = np.loadtxt("data/test/wednesday.csv", np.float32, delimiter=",")
    np.testing.assert_array_equal(Records("readings", "test")[1]["readings"], rows[16:32])

    project.catalog.write_text(project.catalog.read_text().replace("length:", "lenght:"))
    result = project.try_build()
    assert (result.status, "Did you mean 'length'?" in " ".join(result.err.split())) == (2, True)


def test_a_bare_recipe_is_rebuilt_when_its_code_or_an_input_changes(project):
    def build():
        return project.build()["built"]

    project.data.mkdir()
    for number in range(10):
        (project.data / f"{number}.txt").write_text("hi")
    (project.root / "shout.py").write_text(BARE)
    (project.root / "wording.py").write_text("SUFFIX = b'!'")
    project.write_catalog(loud={"recipe": "shout:Shout", "source": "data"})
    assert build() == 10
    (project.root / "wording.py").write_text("SUFFIX = b'?'")
    assert build() == 10
    [first, *_] = project.release("loud").split("train").shards
    assert project.release("loud").dataset.shard_path(first, "0.txt").read_text() == "HI?"
    (project.data / "4.txt").write_text("ho")
    assert build() == 1
    assert "A little loud." in project.try_build().err

    (project.data / "10.txt").write_text("hi")
    result = project.try_build()
    assert (result.status, "Too loud." in result.err) == (1, True)
