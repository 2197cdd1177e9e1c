from concurrent.futures import ThreadPoolExecutor

import pytest

from shardyard_store.errors import StoreError
from shardyard_store.io.local import LocalFolder
from shardyard_store.releases.pointers import PointerLog


@pytest.fixture
def log(tmp_path):
    return PointerLog(LocalFolder(tmp_path), "p")


def test_latest_moves_only_from_where_it_was_seen(log):
    assert log.move_latest("a", expected=None)
    assert not log.move_latest("b", expected=None)
    assert log.move_latest("a", expected=None)
    assert log.move_latest("b", expected="a")
    assert (log.read().latest, log.read().sequence) == ("b", 2)


def test_one_of_many_racing_moves_wins(log):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: log.move_latest(str(n), expected=None), range(16)))
    assert won.count(True) == 1
    assert log.read().latest == str(won.index(True))


def test_a_kill_before_the_recent_copy_is_written_loses_nothing(log, tmp_path):
    log.move_latest("a", expected=None)
    behind = (tmp_path / "p/recent.json").read_bytes()
    log.move_latest("b", expected="a")
    (tmp_path / "p/recent.json").write_bytes(behind)
    assert log.read().latest == "b"
    (tmp_path / "p/recent.json").unlink()
    assert log.read().latest == "b"


def test_a_damaged_entry_is_an_error_and_not_an_older_release(log, tmp_path):
    log.move_latest("a", expected=None)
    (tmp_path / "p/00000002.json").write_text('{"format": 1, "seq')
    with pytest.raises(StoreError, match=r"00000002\.json is damaged"):
        log.read()
