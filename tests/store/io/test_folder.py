import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardyard_store.errors import StoreError
from shardyard_store.io.local import LocalFolder
from tests.helpers import wait_for

WRITER = """
import sys, itertools
from pathlib import Path
from shardyard_store.io.local import LocalFolder
folder = LocalFolder(Path(sys.argv[1]))
for letter in itertools.islice(itertools.cycle([b"a", b"b"]), 5000):
    folder.write("file", letter * 2_000_000)
"""


def test_a_killed_writer_leaves_a_whole_file_and_its_drafts_are_swept(tmp_path):
    folder = LocalFolder(tmp_path)
    for _ in range(4):
        before = set(folder.names("scratch"))
        writer = subprocess.Popen([sys.executable, "-c", WRITER, tmp_path])
        wait_for(lambda: folder.size("file") and set(folder.names("scratch")) - before)  # noqa: B023
        writer.kill()
        writer.wait()
        assert folder.read("file") in (b"a" * 2_000_000, b"b" * 2_000_000)
    with folder.scratch() as in_use:
        (tmp_path / "scratch/another-host.1.abc").mkdir()
        folder.sweep_scratch()
        assert set(folder.names("scratch")) == {in_use.name, "another-host.1.abc"}


def test_one_of_many_creators_wins(tmp_path):
    folder = LocalFolder(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: folder.create("a/b", b"%d" % n), range(32)))
    assert won.count(True) == 1
    assert folder.read("a/b") == b"%d" % won.index(True)


def test_create_works_without_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    folder = LocalFolder(tmp_path)
    assert (folder.create("a", b"1"), folder.create("a", b"2")) == (True, False)
    assert folder.read("a") == b"1"


def test_the_umask_decides_who_may_write(tmp_path):
    old = os.umask(0o002)
    try:
        LocalFolder(tmp_path).write("team/file", b"")
    finally:
        os.umask(old)
    assert (tmp_path / "team").stat().st_mode & 0o777 == 0o775
    assert (tmp_path / "team/file").stat().st_mode & 0o777 == 0o664


def test_only_its_own_failures_are_blamed_on_the_folder(tmp_path):
    folder = LocalFolder(tmp_path / "store")
    with pytest.raises(FileNotFoundError), folder.scratch():
        (tmp_path / "elsewhere").read_bytes()
    (tmp_path / "store/taken").write_text("")
    with pytest.raises(StoreError, match=r"Cannot write to .*store"):
        folder.write("taken/file", b"")
