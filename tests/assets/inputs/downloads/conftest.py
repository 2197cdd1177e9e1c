import pytest

from shardyard_assets.inputs.downloads import retries
from tests.assets.inputs.downloads.server import Server


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.005)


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
