"""`reads_back` and `verify` have the `webdataset` library read the tars that a recipe wrote."""

import gzip
from collections import Counter
from unittest import mock

import pytest

from shardyard_assets.checks import shard_checks
from tests.assets.releases.history import done, flip, set_web
from tests.helpers import Project
from tests.loaders.data import write_tar

RECIPE = """
import io, tarfile
import pyarrow as pa
from shardyard_assets.recipes import Recipe

class Pack(Recipe):
    def list_inputs(self, source, access):
        return access.files(source, [".txt"])

    def build(self, job):
        [item] = job.inputs()
        key, data = item.key.removesuffix(".txt").replace("%2E", "."), job.read(item)
        with tarfile.open(job.folder / "data.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            info = tarfile.TarInfo(key + ".txt")
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
        members = [dict(suffix="txt", offset=512, size=len(data))]
        index = pa.table(dict(key=[key], members=[members]))
        {write_index}
        return pa.table(dict(key=[item.key], source=[item.source], content_hash=[job.digest(item)]))

    def schema(self, summary):
        from pandera.pyarrow import DataFrameSchema
        return DataFrameSchema()

    def read_back(self, job):
        return [item.key for item in job.inputs()]

def save(job, table):
    with pa.ipc.new_file(job.folder / "index.arrow", table.schema) as file:
        file.write(table)
"""
MISREAD = "webdataset finds the key 'v1', which is not in the index"


def pack(project, name, write_index="save(job, index)"):
    """A user's recipe, which ignores that WebDataset ends a key at its first dot."""
    project.data.mkdir()
    (project.data / f"{name}.txt").write_text("hello")
    (project.root / "pack.py").write_text(RECIPE.format(write_index=write_index))
    project.write_catalog(web={"recipe": "pack:Pack", "source": "data"})
    return project


def test_a_users_indexed_tar_passes_if_webdataset_reads_it(project):
    assert pack(project, "v1").build()["samples"] == 1
    assert done(project, "verify", "web")["datasets"]["web"]["ok"]


def test_a_tar_that_webdataset_misreads_is_never_released(project):
    result = pack(project, "v1.2").try_build()
    assert (result.status, MISREAD in " ".join(result.err.split())) == (1, True), result.err
    assert not (project.store / "datasets/web/releases").exists()


@pytest.mark.parametrize(
    "write_index",
    [
        "pass",
        "save(job, pa.table(dict(key=[key], members=[['ann', 'bob']])))",
        "(job.folder / 'index.arrow').write_text('a format of my own')",
    ],
)
def test_a_users_tar_without_our_index_may_hold_anything(project, write_index):
    assert pack(project, "v1.2", write_index).build()["samples"] == 1
    assert done(project, "verify", "web")["datasets"]["web"]["ok"]


def test_verify_reports_a_misread_tar_but_marks_no_damage(project):
    with mock.patch.object(shard_checks, "_check_webdataset"):  # as an earlier Shardyard built it
        pack(project, "v1.2").build()
    [tar] = project.shard_files("web")
    result = project.run("verify", "web", "--json")
    [problem] = result.json["web"]["problems"]
    assert (result.status, problem["file"], problem["cause"]) == (1, str(tar), MISREAD)
    assert "Fix the recipe" in " ".join(result.err.split())
    assert project.stale() == {}

    flip(tar, at=0)
    [problem] = project.run("verify", "web", "--json").json["web"]["problems"]
    assert problem["cause"] == "its checksum does not match"
    assert len(project.stale()) == 1


def test_verify_does_not_blame_a_tar_for_its_damaged_index(project):
    pack(project, "v1").build()
    [index] = project.shard_files("web", name="index.arrow")
    index.write_bytes(index.read_bytes().replace(b"v1", b"v2"))
    [problem] = project.run("verify", "web", "--json").json["web"]["problems"]
    assert (problem["file"], problem["cause"]) == (str(index), "its checksum does not match")


def test_an_unpacked_tar_of_another_tool_may_scatter_its_members(project, tmp_path):
    members = {"a.txt": b"one", "b.txt": b"two", "a.json": b"1", "b.json": b"2"}
    write_tar(tmp_path / "0.tar", members)
    project.data.mkdir()
    (project.data / "0.tar").write_bytes(gzip.compress((tmp_path / "0.tar").read_bytes()))
    assert set_web(project).build()["samples"] == 2
    assert done(project, "verify", "web")["datasets"]["web"]["ok"]


def test_verify_fetches_each_remote_file_once(tmp_path, bucket):
    project = Project(tmp_path / "project", store=bucket.url).with_pets(each=4)
    project.build()
    bucket.proxy.requests.clear()
    done(project, "verify", "pets")
    gets = Counter(seen.path for seen in bucket.proxy.requests if "/shards/" in seen.path)
    assert list(gets.values()) == [1] * 3 * len(project.release().split("train").shards)
