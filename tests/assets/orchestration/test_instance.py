"""Dagster's home, when several people use it and when it cannot be used."""

import os
import shutil
import stat
import subprocess
from contextlib import suppress

import dagster as dg
import pytest
from sqlalchemy.engine.default import DefaultDialect

from shardyard_assets.orchestration.instance import dagster_home, open_instance
from shardyard_assets.orchestration.permissions import LOCK_FILE, share_databases
from tests.assets.counting import on_sample, set_words, write_tars
from tests.helpers import SHARDYARD, wait_for
from tests.instances import new_instance


def give_away(folder):
    for path in (folder, *folder.rglob("*")):
        os.chown(path, 4321, -1)


def build_as_a_colleague(project):
    """Without its capabilities, root is an ordinary member of the files' group."""
    command = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", SHARDYARD, "build"]
    return subprocess.run(command, cwd=project.root, umask=0o002, capture_output=True, text=True)


def test_a_second_user_builds_in_a_shared_folder_after_the_first_was_killed(project):
    if os.geteuid() or not shutil.which("setpriv"):
        pytest.skip("it takes root and setpriv to act as two users")
    write_tars(project.data, 2)
    order = on_sample(set_words(project, engine={"kind": "inline"}), "1a", "time.sleep(300)")
    project.root.chmod(0o2775)
    with project.spawn("build", umask=0o002) as first:
        wait_for(lambda: list(project.root.glob("started-*")))
        first.kill()
    order.unlink()
    give_away(project.root)
    second = build_as_a_colleague(project)
    assert (second.returncode, project.release("words").split("train").samples) == (0, 4), second
    with open_instance(project.catalog) as instance:
        assert [run.status.name for run in instance.get_runs()] == ["SUCCESS", "FAILURE"]
        assert instance.get_latest_materialization_event(dg.AssetKey(["words", "release"]))

    home = dagster_home(project.catalog)
    (home / "history/runs.db").chmod(0o644)  # as a build with the usual umask leaves it
    refused = build_as_a_colleague(project)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert f"chmod -R g+w {home}" in refused.stderr
    assert "space" not in refused.stderr


@pytest.mark.parametrize(
    ("lock", "before", "after"),
    [(0o664, 0o644, 0o664), (0o660, 0o640, 0o660), (0o644, 0o644, 0o644), (0o664, 0o600, 0o600)],
)
def test_a_database_is_opened_no_wider_than_the_umask_allows(tmp_path, lock, before, after):
    (tmp_path / "history").mkdir()
    for name, mode in ((LOCK_FILE, lock), ("history/runs.db", before)):
        (tmp_path / name).touch()
        (tmp_path / name).chmod(mode)
    share_databases(tmp_path)
    assert stat.S_IMODE((tmp_path / "history/runs.db").stat().st_mode) == after


@pytest.mark.parametrize(
    ("file", "content", "told"),
    [
        ("dagster.yaml", "telemetry: {enabled: false}\nstorag: {}", "Check its dagster.yaml"),
        ("history/runs.db", "no database " * 100, "is not a database. Check that folder"),
    ],
)
def test_a_home_that_cannot_be_opened_gives_one_message(project, file, content, told):
    home = dagster_home(project.with_pets(each=1).catalog)
    (home / "history").mkdir(parents=True)
    (home / file).write_text(content)
    result = project.run("build")
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert told in result.err


@pytest.mark.parametrize("kind", [KeyboardInterrupt, dg.DagsterExecutionInterruptedError, OSError])
def test_the_database_logs_a_traceback_for_a_fault_and_none_for_ctrl_c(
    project, tmp_path_factory, caplog, kind
):
    def fail(*_):
        patch.undo()
        raise kind

    with new_instance(project, tmp_path_factory) as instance, pytest.MonkeyPatch.context() as patch:
        patch.setattr(DefaultDialect, "do_close", fail)
        with suppress(OSError) if kind is OSError else pytest.raises(kind):
            instance.get_runs()
    assert ("Traceback" in caplog.text) == (kind is OSError)
