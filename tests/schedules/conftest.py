import pytest

from shardyard_schedules import surveys
from shardyard_schedules.surveys import Surveyor
from tests.instances import new_instance


@pytest.fixture
def instance(project, tmp_path_factory):
    with new_instance(project, tmp_path_factory) as opened:
        yield opened


@pytest.fixture
def plans_here(monkeypatch):
    """Plan in this process, however slow the machine is, which saves a second a tick."""
    monkeypatch.setattr(Surveyor, "_start", lambda self, lock, is_quick: self.write(lock))
    monkeypatch.setattr(surveys, "_REST", 0)
    monkeypatch.setenv("DAGSTER_GRPC_TIMEOUT_SECONDS", "3600")
