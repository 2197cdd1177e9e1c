from dataclasses import replace

import pytest

from shardyard_assets.inputs import remote_file
from tests.assets.inputs.downloads.server import Server


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(remote_file, "_BUDGET", replace(remote_file._BUDGET, first_pause=0.005))


@pytest.fixture
def server():
    started = Server()
    yield started
    started.close()


@pytest.fixture
def other_server():
    started = Server()
    yield started
    started.close()
