"""The Dagster instance that `shardyard build` and `shardyard ui` share."""

import errno
import fcntl
import logging
import os
import shlex
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import dagster as dg

from shardyard_assets.orchestration.home import dagster_home
from shardyard_assets.orchestration.internals import NO_LOG_CAPTURE
from shardyard_assets.orchestration.permissions import LOCK_FILE, share_databases
from shardyard_assets.orchestration.runs import fail_killed_runs
from shardyard_store.errors import StoreError
from shardyard_store.errors.messages import one_line
from shardyard_store.io.secrets import without_secrets

_DAGSTER_YAML = """\
telemetry:
  enabled: false
nux:
  enabled: false
# Each run already uses every CPU of its engine.
concurrency:
  runs:
    max_concurrent_runs: 4
  pools:
    granularity: run
    default_limit: 1
"""
_SQLITE_DENIED = ("SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_PERM")


def _is_no_interrupt(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, KeyboardInterrupt | dg.DagsterExecutionInterruptedError)


# If Ctrl-C comes as a connection closes, SQLAlchemy logs its traceback before it passes it on.
logging.getLogger("sqlalchemy.pool.impl.NullPool").addFilter(_is_no_interrupt)


@contextmanager
def open_instance(catalog: Path) -> Iterator[dg.DagsterInstance]:
    home = dagster_home(catalog)
    with _as_store_error(home, Exception):
        home.mkdir(parents=True, exist_ok=True)
        with open(home / LOCK_FILE, "w") as lock:
            # The lock keeps two first builds from both creating Dagster's tables. It is optional:
            # the store never relies on it.
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            draft = home / "dagster.yaml.draft"  # an empty dagster.yaml would turn telemetry on
            if set(os.listdir(home)) <= {LOCK_FILE, draft.name}:
                draft.write_text(_DAGSTER_YAML)
                draft.replace(home / "dagster.yaml")
            # Capturing a step's output would take the terminal away from the progress bar.
            instance = dg.DagsterInstance.local_temp(str(home), NO_LOG_CAPTURE)
            share_databases(home)
            fail_killed_runs(instance)
    try:
        with _as_store_error(home, sqlite3.Error), instance:
            yield instance
    finally:
        share_databases(home)


@contextmanager
def _as_store_error(home: Path, kind: type[Exception]) -> Iterator[None]:
    """Raise a `StoreError` for any error that was caused by one of `kind`.

    Dagster and SQLAlchemy wrap errors in their own, so the deepest such cause is reported.
    """
    try:
        yield
    except Exception as error:
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        found = next((each for each in reversed(causes) if isinstance(each, kind)), None)
        if found is None:
            raise
        problem = getattr(found, "strerror", None) or " ".join(str(found).split())
        raise StoreError(
            f"Cannot keep Dagster's history in {home}: "
            f"{one_line(without_secrets(problem), 400).rstrip('.')}. {_fix(found, home)}, "
            "set DAGSTER_HOME to another folder, or build with --no-dagster."
        ) from error


def _fix(cause: Exception, home: Path) -> str:
    code = getattr(cause, "sqlite_errorname", None) or getattr(cause, "errno", None)
    if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, "SQLITE_FULL"):
        return "Free some space"
    if code in (errno.EACCES, errno.EPERM) or str(code).startswith(_SQLITE_DENIED):
        return f"Ask its owner to run `chmod -R g+w {shlex.quote(str(home))}`"
    if str(code).startswith("SQLITE_IOERR"):
        return "Check that its disk has space"
    return "Check its dagster.yaml" if code is None else "Check that folder"
