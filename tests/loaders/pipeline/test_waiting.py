"""A loader never hangs in silence."""

import multiprocessing
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest

from shardyard_loaders import Loader
from shardyard_loaders.datasets.base import Dataset, reader_of
from shardyard_loaders.datasets.reader import Wrapper
from shardyard_loaders.pipeline import waiting
from shardyard_store import ShardyardError
from tests.loaders.data import keys
from tests.loaders.launching import ENVIRONMENT


class Stalled(Wrapper):
    """Storage that gives no answer, for sample 4 or for all ranges, until the file `go` exists."""

    def __init__(self, inner, go, **changes):
        super().__init__(inner, **changes)
        self.go = Path(go)

    def read(self, request, buffers):
        while 4 in request.indices and not self.go.exists():
            time.sleep(0.01)
        return self.inner.read(request, buffers)

    def ranges(self, request):
        while not self.go.exists():
            time.sleep(0.01)
        return ()


@pytest.fixture
def go(tmp_path):
    yield tmp_path / "go"
    (tmp_path / "go").touch()


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("backend", ["processes", "threads"])
def test_a_timeout_names_the_worker_and_the_samples_and_the_pass_can_go_on(
    images, go, backend, remote
):
    dataset, seen = Dataset(Stalled(reader_of(images), go, remote=remote)), []
    with Loader(dataset, 2, shuffle=False, backend=backend, workers=1, timeout=1.5) as loader:
        batches = iter(loader)
        indices = "0, 1" if remote else "4, 5"
        message = rf"(worker \d+|thread) has been silent for 1.5 seconds.*indices {indices}\."
        with pytest.raises(ShardyardError, match=message) as caught:
            seen.extend(batches)
        assert isinstance(caught.value, RuntimeError)
        go.touch()
        assert keys([*seen, *batches]) == keys(Loader(images, 2, shuffle=False, workers=0))


def test_without_a_timeout_a_silent_worker_is_named_and_awaited(images, go, monkeypatch):
    monkeypatch.setattr(waiting, "_SILENT_SECONDS", 0.05)
    shown = []

    def show(message, *_):
        shown.append(str(message))
        if "indices 4, 5" in shown[-1]:
            go.touch()

    before = set(multiprocessing.active_children())
    dataset = Dataset(Stalled(reader_of(images), go))
    with (
        warnings.catch_warnings(action="always"),
        Loader(dataset, 2, shuffle=False, workers=1) as loader,
    ):
        warnings.simplefilter("ignore", DeprecationWarning)  # of `fork`, from Python 3.12
        warnings.showwarning = show
        assert len(list(loader)) == 11
        [worker] = set(multiprocessing.active_children()) - before
    assert all(f"worker {worker.pid} has been silent" in each for each in shown)


def test_a_timeout_without_workers_is_warned_of(images):
    with pytest.warns(UserWarning, match="workers=0, timeout cannot"):
        Loader(images, 2, workers=0, timeout=5)


@pytest.mark.parametrize("backend", ["processes", "threads"])
def test_a_forked_child_needs_an_iterator_of_its_own(images, backend):
    def child():
        try:
            next(batches)
        except ShardyardError as error:
            loader.load_state_dict(loader.state_dict())
            sending.send((str(error), keys(loader)))
            loader.close()

    receiving, sending = multiprocessing.Pipe()
    with Loader(images, 4, workers=1, backend=backend) as loader:
        next(batches := iter(loader))
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        try:
            assert receiving.poll(60)
            message, in_child = receiving.recv()
        finally:
            process.kill()
        assert f"belongs to the process {os.getpid()}" in message
        assert keys(batches) == in_child == keys(Loader(images, 4, workers=0))[1:]


SCRIPT = """
import dataclasses, time, torch
from shardyard_loaders import Loader
from shardyard_loaders.workers.threads import Threads
from shardyard_store import ShardyardError

@dataclasses.dataclass
class Batch:
    values: torch.Tensor

def first():
    data = list(range(100_000))  # more than a pipe holds
    options = dict(shuffle=False, workers=1, collate_fn=lambda items: Batch(torch.tensor(items)))
    return next(iter(Loader(data, 2, multiprocessing_context="spawn", **options)))

import os
if __name__ == "__main__":
    batch = first()
    print(type(batch) is Batch, batch.values.tolist())
    os.environ["UNGUARDED"] = "1"
if "UNGUARDED" in os.environ:
    try:
        first()
    except ShardyardError as error:
        print(error)
    threads = Threads(lambda task, buffers: time.sleep(600), 1)
    threads.submit(None).wait(0.01)
"""


def test_spawn_needs_a_guard_and_says_so_and_a_stalled_thread_lets_the_job_end(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "train.py"]
    done = subprocess.run(
        command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    guarded, unguarded = done.stdout.splitlines()
    assert guarded == "True [0, 1]"
    assert 'under `if __name__ == "__main__":`' in unguarded
