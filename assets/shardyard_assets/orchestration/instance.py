"""The Dagster instance that `shardyard build` and `shardyard ui` share."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import dagster as dg

from shardyard_assets.orchestration.runs import fail_killed_runs
from shardyard_store.errors import StoreError

_DAGSTER_YAML = """\
telemetry:
  enabled: false
nux:
  enabled: false
# Each run already uses every CPU of its engine.
concurrency:
  runs:
    max_concurrent_runs: 4
"""
# Capturing a step's output would take the terminal away from the progress bar.
_NO_CAPTURE = {
    "module": "dagster._core.storage.noop_compute_log_manager",
    "class": "NoOpComputeLogManager",
}


def dagster_home(catalog: Path) -> Path:
    """Return `DAGSTER_HOME` if it is set, else a folder beside the catalog."""
    given = os.environ.get("DAGSTER_HOME")
    return Path(given).expanduser().absolute() if given else catalog.parent / ".shardyard/dagster"


@contextmanager
def open_instance(catalog: Path) -> Iterator[dg.DagsterInstance]:
    home = dagster_home(catalog)
    with _as_store_error(home, OSError):
        home.mkdir(parents=True, exist_ok=True)
        with open(home / "shardyard.lock", "w") as lock:
            # The lock keeps two first builds from both creating Dagster's tables. It is optional:
            # the store never relies on it.
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            draft = home / "dagster.yaml.draft"  # an empty dagster.yaml would turn telemetry on
            if set(os.listdir(home)) <= {"shardyard.lock", draft.name}:
                draft.write_text(_DAGSTER_YAML)
                draft.replace(home / "dagster.yaml")
            instance = dg.DagsterInstance.local_temp(str(home), {"compute_logs": _NO_CAPTURE})
            fail_killed_runs(instance)
    with _as_store_error(home), instance:
        yield instance


@contextmanager
def _as_store_error(home: Path, *kinds: type[Exception]) -> Iterator[None]:
    """Raise a `StoreError` for any error that was caused by SQLite or by one of `kinds`.

    Dagster and SQLAlchemy wrap such errors in their own, so the chain of causes is searched.
    """
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, (sqlite3.Error, *kinds)):
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            raise
        raise StoreError(
            f"Cannot keep Dagster's history in {home}: {getattr(cause, 'strerror', cause)}. "
            "Free some space, set DAGSTER_HOME to another folder, or build with --no-dagster."
        ) from error
