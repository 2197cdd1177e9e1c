"""A build reads no sample table if nothing has changed, and never skips what has."""

import pytest

from shardyard_assets.recipes import split_tables
from tests.tar_samples import write_samples

OWN_RECIPE = """
from pathlib import Path
from shardyard_assets.recipes.records.recipe import RecordsRecipe

def size(sample, rng):
    return {"n": len(sample)}

class Own(RecordsRecipe):
    def check(self, tables):
        super().check(tables)
        return [f"{(self.base / 'note').read_text()} {tables.copy()['train']['key'].to_pylist()}"]

    def finish(self, summary, tables):
        return super().finish(summary, tables) | {"note": (self.base / "note").read_text()}
"""
CHECK = """
from pathlib import Path

def check(table):
    return len(table) <= int(Path(__file__).with_name("limit").read_text())
"""


@pytest.fixture
def reads(monkeypatch):
    """The sample tables that checks and `finish` have opened."""
    paths, real = [], split_tables.map_table
    monkeypatch.setattr(split_tables, "map_table", lambda path: paths.append(path) or real(path))
    return paths


def with_tars(project, **keys):
    """Three tars of two samples. The first and the last sample are equal."""
    if not project.data.exists() or not any(project.data.iterdir()):
        for tar in range(3):
            samples = {n: {"cls": b"%d" % (n % 5)} for n in (2 * tar, 2 * tar + 1)}
            write_samples(project.data / f"{tar}.tar", samples)
    project.write_catalog(pets={"recipe": "tars", "source": "data"} | keys)
    return project


def warnings_of(project):
    project.build()
    return [each.message for each in project.release().manifest.checks if each.outcome == "warned"]


def test_nothing_is_read_again_until_a_shard_changes(project, reads):
    with_tars(project).build()
    manifest = project.release().manifest
    assert reads
    assert manifest.tables["class_counts"] == {"train": [2, 1, 1, 1, 1]}
    for _ in range(2):
        reads.clear()
        assert "1 sample repeats" in project.try_build().err
        assert (reads, project.release().manifest) == ([], manifest)

    write_samples(project.data / "3.tar", {"0": {"cls": b"4"}})
    assert "'0' is in 0.tar and 3.tar" in project.try_build().err
    write_samples(project.data / "3.tar", {"6": {"cls": b"4"}})
    assert "2 samples repeat" in warnings_of(project)[0]
    assert project.release().manifest.tables["class_counts"] == {"train": [2, 1, 1, 1, 2]}


def test_a_changed_setting_is_applied(project):
    with_tars(project).build()
    assert with_tars(project, checks={"duplicates": "error"}).try_build().status == 1
    assert warnings_of(with_tars(project, checks={"duplicates": "off"})) == []
    assert "1 sample repeats" in warnings_of(with_tars(project))[0]
    assert with_tars(project, params={"classes": list("abcde")}).build()["built"] == 0
    assert project.release().manifest.tables["classes"] == list("abcde")


def test_a_view_follows_its_parent_even_if_its_shards_stay(project):
    with_tars(project)
    for classes in ("abcde", "vwxyz"):
        parent = {"recipe": "tars", "source": "data", "params": {"classes": list(classes)}}
        project.write_catalog(web=parent, pets={"recipe": "view", "from": "web"})
        assert project.try_build().status == 0
        assert project.release().manifest.tables["classes"] == list(classes)


@pytest.mark.parametrize("max_mapped", [1, 1000])
def test_a_users_code_always_runs_and_gets_whole_tables(project, monkeypatch, max_mapped):
    monkeypatch.setattr(split_tables, "_MAX_MAPPED", max_mapped)
    (project.root / "own.py").write_text(OWN_RECIPE)
    (project.root / "limits.py").write_text(CHECK)
    (project.root / "limit").write_text("6")
    checks = {"custom": "limits:check", "duplicates": "off"}
    with_tars(project, recipe="own:Own", params={"function": "own:size"}, checks=checks)
    for note in ("first", "second"):
        (project.root / "note").write_text(note)
        assert warnings_of(project) == [f"{note} {list('012345')}"]
        assert project.release().manifest.tables["note"] == note
    (project.root / "limit").write_text("5")
    assert "limits:check returned False" in project.try_build().err


def test_no_result_comes_from_a_damaged_table(project):
    version = with_tars(project).build()["version"]
    table = project.shard_files(name="samples.arrow")[0]
    table.write_bytes(table.read_bytes().replace(b"0.tar", b"9.tar"))
    write_samples(project.data / "3.tar", {"6": {"cls": b"7"}})
    assert f"{table} does not match its checksum" in project.try_build().err
    assert project.release().manifest.version == version
    table.unlink()
    assert project.build()["built"] == 1
