"""A short run of the crash harness, and proof that it detects writes in the wrong order."""

import pytest

from shardyard_assets.building import publish
from shardyard_assets.releases import gc as collection
from shardyard_store.io.local import LocalFolder
from shardyard_store.releases.store import StoredDataset
from tests.crash.judge import Broken
from tests.crash.rounds import crash_rounds
from tests.crash.sources import NAMES, Sources
from tests.crash.victims import Blow

MOVES = ("gc", "tag", "rollback", "copy")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return Sources(tmp_path_factory.mktemp("sources"))


def test_on_a_disk(sources, tmp_path):
    with crash_rounds(sources, tmp_path, seed=0) as rounds:
        for name in NAMES:
            rounds.strike("build", name)
        for command in (*MOVES, "dagster", "local", "local"):
            rounds.strike(command, "words")
        for command in ("gc", "copy"):
            rounds.strike(command, "kept")
        for command in ("build", "tag", "copy"):
            rounds.strike(command, "fetched", fill=True)


def test_on_s3(sources, tmp_path, s3_endpoint):
    with crash_rounds(sources, tmp_path, seed=1, endpoint=s3_endpoint) as rounds:
        for name in ("fetched", "ocean"):
            rounds.strike("build", name)
        for command in MOVES:
            rounds.strike(command, "fetched")
        rounds.strike("build", "fetched", fill=True)


def test_with_an_injected_full_disk(sources, tmp_path):
    with crash_rounds(sources, tmp_path, seed=2, real_disk=False) as rounds:
        for command in ("build", "rollback"):
            rounds.strike(command, "words", fill=True)


def record_before_files(monkeypatch):
    add_shard = StoredDataset.add_shard

    def wrong(stored, record, drafts):
        stored.add_record(record)
        add_shard(stored, record, drafts)

    monkeypatch.setattr(StoredDataset, "add_shard", wrong)


def latest_before_manifest(monkeypatch):
    add_release = publish._add_release

    def wrong(stored, manifest, rejects):
        stored.pointers.move_latest(manifest.version, expected=stored.pointers.read().latest)
        add_release(stored, manifest, rejects)

    monkeypatch.setattr(publish, "_add_release", wrong)


def files_before_their_manifest(monkeypatch):
    garbage = collection.dataset_garbage
    monkeypatch.setattr(collection, "dataset_garbage", lambda *given: garbage(*given)[::-1])


def pointers_in_place(monkeypatch):
    def wrong(folder, name, data):
        folder.path(name).parent.mkdir(parents=True, exist_ok=True)
        return bool(folder.path(name).write_bytes(data))

    monkeypatch.setattr(LocalFolder, "create", wrong)


@pytest.mark.parametrize(
    ("sabotage", "command", "complaint"),
    [
        (record_before_files, "build", "the record .* lacks"),
        (latest_before_manifest, "build", "latest names no manifest"),
        (files_before_their_manifest, "gc", "words@.* lacks"),
        (pointers_in_place, "tag", "pointers/.* is half written"),
    ],
)
def test_it_can_fail(sources, tmp_path, monkeypatch, sabotage, command, complaint):
    def kill_at_every_other_step():
        for step in range(1, 30, 2):
            with crash_rounds(sources, tmp_path / str(step), seed=0, names=["words"]) as rounds:
                rounds.strike(command, blow=Blow("kill", "commits", step, late=True))

    sabotage(monkeypatch)
    with pytest.raises(Broken, match=complaint):
        kill_at_every_other_step()
