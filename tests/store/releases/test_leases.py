"""Waiting for a lease of another machine, whose clock was ahead or whose `gc` does not end."""

import os
import time

import pytest

from shardyard_store.errors import StoreError
from shardyard_store.io.local import LocalFolder
from shardyard_store.releases import leases
from shardyard_store.releases.leases import Lease, gc_lease
from tests.helpers import wait_for


@pytest.fixture
def lease_ahead(tmp_path, monkeypatch):
    """Leave a lease that is dated a year ahead."""
    monkeypatch.setattr(leases, "LIFETIMES", {"use": 0.5, "gc": 0.5})
    monkeypatch.setattr(leases, "_QUIET_WAIT", 0)
    monkeypatch.setattr(leases, "_MAX_WAIT", 30)

    def leave(kind):
        path = tmp_path / f"leases/{kind}.web.node-7-4026531836.41.{'a' * 20}"
        path.parent.mkdir()
        path.touch()
        os.utime(path, (time.time() + 365 * 86400,) * 2)
        return path

    return leave


def test_a_writer_says_what_it_waits_for_and_outlasts_a_dead_gc(tmp_path, lease_ahead, caplog):
    path = lease_ahead("gc")
    with Lease(LocalFolder(tmp_path), "web"):
        [message] = caplog.messages
    assert "Waiting for `gc` of 'web' (process 41 on node-7)" in message
    assert str(path) in message


def test_gc_skips_a_dead_writers_dataset_for_one_lifetime_only(tmp_path, lease_ahead):
    def users():
        with gc_lease(LocalFolder(tmp_path), "web") as lease:
            return lease.users

    lease_ahead("use")
    assert len(users()) == 1
    wait_for(lambda: not users(), 30)


def test_a_writer_gives_up_on_a_gc_that_does_not_end(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "_MAX_WAIT", 0.1)
    folder = LocalFolder(tmp_path)
    with gc_lease(folder, "web"), pytest.raises(StoreError, match=r"hour for `gc`.*leases/gc\.web"):
        Lease(folder, "web").__enter__()
    assert folder.names("leases") == []
