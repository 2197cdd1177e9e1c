import re
import signal
import subprocess
import threading
from contextlib import suppress

import psutil
import pytest

from shardyard.commands.demo import _train
from tests.helpers import REPOSITORY, SHARDYARD, Project, run_cli


def test_the_demo_builds_through_dagster_and_trains_on_two_ranks(tmp_path):
    done = subprocess.run([SHARDYARD, "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # scikit-learn has 1,797 digits, and every fifth is held out.
    assert "published: 1,797 samples" in done.stdout
    assert "on curated_digits joined with digit_latents" in done.stdout
    right = re.search(r"(\d+) of 360 samples, each counted once, on 2 ranks", done.stdout)
    assert int(right[1]) > 0.9 * 360
    assert done.stdout.endswith("shardyard ui --catalog shardyard-demo/shardyard.yaml\n")

    project = Project(tmp_path / "shardyard-demo")
    assert project.catalog.read_text() == (REPOSITORY / "shardyard.yaml").read_text()
    assert list((project.root / ".shardyard/dagster/history/runs").iterdir())
    assert all(plan["stale"] == {} for plan in project.run("plan", "--json").json.values())


def test_the_demo_leaves_another_catalog_alone(project):
    before = project.with_pets().catalog.read_text()
    result = run_cli("demo", project.root)
    assert result.status == 2
    assert "not the demo's catalog" in result.err
    assert (project.catalog.read_text(), (project.root / "demo").exists()) == (before, False)


def test_an_interrupt_ends_the_ranks(tmp_path):
    ranks, over = [], threading.Event()

    def interrupt_once_they_run():
        while len(ranks) < 2 and not over.wait(0.2):
            below = psutil.Process().children(recursive=True)
            ranks[:] = [each for each in below if is_a_rank(each)]
        if not over.wait(0.3):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def is_a_rank(process):
        with suppress(psutil.Error):
            return process.cmdline()[1:4] == ["-u", "-m", "shardyard.demo.train"]

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_once_they_run).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            _train("digits", str(tmp_path))
        assert not list(filter(is_a_rank, ranks))
    finally:
        over.set()
        signal.signal(signal.SIGINT, before)
        for each in filter(is_a_rank, ranks):
            each.kill()
