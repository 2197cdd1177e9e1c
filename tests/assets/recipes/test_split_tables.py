"""Linux allows a process 65,530 mappings, so nothing may keep one for each shard."""

from pathlib import Path

import pytest

from shardyard_assets.recipes import split_tables
from shardyard_store.releases import released_shards
from tests.tar_samples import write_samples

MAPS = Path("/proc/self/maps")
SHARDS = 12


@pytest.mark.skipif(not MAPS.exists(), reason="needs Linux")
def test_few_tables_are_mapped_at_once(project, monkeypatch):
    most = []
    real = released_shards.CheckedFile.of_shard

    def counting(*arguments):
        most.append(MAPS.read_text().count(f"{project.store}/datasets/"))
        return real(*arguments)

    monkeypatch.setattr(released_shards.CheckedFile, "of_shard", counting)
    monkeypatch.setattr(split_tables, "_MAX_MAPPED", 2)
    (project.root / "own.py").write_text(f"def check(table):\n    return len(table) == {SHARDS}\n")
    web = {"recipe": "tars", "source": "data", "checks": {"custom": "own:check"}}
    view = {"recipe": "view", "from": "web", "params": {"dedupe": {"by": "content_hash"}}}
    for number in range(SHARDS):
        write_samples(project.data / f"{number}.tar", {number: {"cls": b"%d" % number}})
    project.write_catalog(web=web, view=view)
    for command in (
        ["build", "--no-dagster", "--engine", "inline"],
        ["diff", "web", "view"],
        ["query", "view", "select count(*) from samples"],
    ):
        most.clear()
        assert project.run(*command).status == 0
        assert len(most) >= SHARDS
        assert max(most) <= 4
