import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from shardyard_loaders import Images, Loader, Samples
from shardyard_store import ShardyardError
from shardyard_store.formats.tar.scan import scan_tar
from shardyard_store.formats.tar.writer import TarWriter
from tests.helpers import wait_for
from tests.loaders import process_scenarios
from tests.loaders.data import keys, write_tars
from tests.loaders.launching import ENVIRONMENT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc")


def start(scenario, folder, prefix=()):
    command = [*prefix, sys.executable, process_scenarios.__file__, scenario, str(folder)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | ENVIRONMENT, process_group=0, **pipes)


def run(scenario, folder, prefix=()):
    with start(scenario, folder, prefix) as job:
        try:
            out, err = job.communicate(timeout=300)
        finally:
            job.kill()
    assert job.returncode == 0, err
    assert all(line.startswith("Indexing") for line in err.splitlines()), err
    return json.loads(out)


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def started_by(action):
    before = set(multiprocessing.active_children())
    action()
    return [child.pid for child in set(multiprocessing.active_children()) - before]


def test_workers_last_across_epochs_and_end_in_three_ways(images):
    loader = Loader(images, 4, workers=2)
    pids = started_by(lambda: list(loader))
    assert len(pids) == 2
    assert started_by(lambda: list(loader)) == []
    assert not any(map(has_ended, pids))
    loader.close()
    assert all(map(has_ended, pids))
    with loader:
        pids = started_by(lambda: next(iter(loader)))
    assert pids
    assert all(map(has_ended, pids))
    holder = [Loader(images, 4, workers=2)]
    pids = started_by(lambda: next(iter(holder[0])))
    holder.clear()
    assert pids
    assert all(map(has_ended, pids))


def test_a_killed_worker_is_an_error_and_the_pass_can_go_on(images):
    options = {"steps_per_epoch": 20, "batch_size": 4}
    with Loader(images, workers=2, **options) as loader:
        batches, seen = iter(loader), []
        pids = started_by(lambda: seen.append(next(batches)))
        os.kill(pids[0], signal.SIGKILL)
        with pytest.raises(ShardyardError, match=f"worker {pids[0]} was killed by SIGKILL.*memory"):
            seen.extend(batches)
        assert all(map(has_ended, pids))
        assert keys([*seen, *batches]) == keys(Loader(images, workers=0, **options))


def test_a_worker_that_exits_or_raises_something_odd_is_reported(tars):
    class Local(Exception):
        """It cannot be pickled."""

    def odd(image):
        raise Local("the cause")

    with pytest.raises(ShardyardError, match="ended with status 3"):
        list(Loader(Images(tars, transform=lambda image: os._exit(3)), 4, workers=1))
    with pytest.raises(RuntimeError, match="Local: the cause"):
        list(Loader(Images(tars, transform=odd), 4, workers=1))


def test_every_start_method_gives_the_same_and_ends_cleanly(tars):
    seen = run("start_methods", tars)
    assert seen["fork"] == seen["spawn"] == seen["forkserver"]
    assert (len(seen["fork"][0]), *seen["fork"][1:]) == (5, 1, 0)


@pytest.mark.parametrize("ending", ["SIGKILL", "Ctrl-C"])
def test_a_job_that_is_ended_leaves_nothing_and_disturbs_no_other(tmp_path, ending):
    folder = write_tars(tmp_path, [8, 13])
    with start("stuck", folder) as job, Loader(Images(folder, size=96), 4, workers=1) as ours:
        try:
            batches = iter(ours)
            first = next(batches)
            pids = json.loads(job.stdout.readline())
            for pid in (job.pid, *pids):
                mapped = [each.path for each in psutil.Process(pid).memory_maps()]
                assert any("shardyard-batch" in path for path in mapped)
                # Memory without a name goes with its last process.
                assert not [p for p in mapped if p.startswith("/dev/shm") and "(deleted)" not in p]
            time.sleep(0.2)
            if ending == "SIGKILL":
                job.kill()
            else:
                os.killpg(job.pid, signal.SIGINT)  # as a terminal does, to all of the job
            _, err = job.communicate(timeout=60)
        finally:
            job.kill()
        wait_for(lambda: all(map(has_ended, pids)), 30)
        assert err.count("Traceback") == err.count("KeyboardInterrupt") == (ending == "Ctrl-C")
        assert keys([first, *batches]) == keys(Loader(Images(folder), 4, workers=0))


def test_64_megabytes_of_shared_memory_are_enough(tars):
    # In a mount namespace of the job's own, as in a container.
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("mount namespaces are not allowed here")
    assert run("large_batches", tars, prefix) == {"sizes": [96 << 20] * 3, "shm": 64 << 20}


def write_texts(folder, shards, each):
    for shard in range(shards):
        with open(folder / f"{shard}.tar", "wb") as file:
            tar = TarWriter(file)
            for number in range(shard * each, (shard + 1) * each):
                tar.add(str(number), {"txt": b"%d" % number})
            tar.finish()


def test_5000_shards_under_a_limit_of_1024_open_files(tmp_path):
    write_texts(tmp_path, 5000, 1)
    write_tars(tmp_path / "images", [3])
    assert run("many_shards", tmp_path) == {"processes": 5000, "threads": 5000, "kept": 1100}


def test_private_memory_stays_flat_over_two_million_keys(tmp_path, monkeypatch):
    # Links to one tar of empty members: each has an index of its own, but they take no room.
    with open(tmp_path / "0.tar", "wb") as file:
        tar = TarWriter(file)
        for number in range(20_000):
            tar.add(f"{number:032d}", {"txt": b""})
        tar.finish()
    for shard in range(1, 100):
        os.link(tmp_path / "0.tar", tmp_path / f"{shard}.tar")
    # They are one file, so one scan of its headers can fill the cache for all.
    scanned = scan_tar(str(tmp_path / "0.tar"))
    monkeypatch.setattr("shardyard_loaders.storage.tars.in_place.scan_tar", lambda path: scanned)
    Samples(tmp_path)
    seen = run("private_memory", tmp_path)
    assert seen["samples"] == 2_000_000
    # A list of the keys alone would take 180 MB, and each worker would come to copy it.
    assert max(seen["sizes"]) - seen["sizes"][0] < 10 << 20
