"""Let the users of a shared folder write to each other's Dagster databases.

SQLite creates a database with mode 0644 at most, whatever the umask or the folder's ACL allows.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

LOCK_FILE = "shardyard.lock"
"""A file that Shardyard creates in Dagster's home. Its mode is that of an ordinary file there."""

_SQLITE_MODE = 0o644


def share_databases(home: Path, name: str = "*") -> None:
    """Give this user's databases the lock file's mode. One whose mode was set by hand keeps it."""
    try:
        wanted = stat.S_IMODE((home / LOCK_FILE).stat().st_mode)
    except OSError:
        return  # Shardyard has never opened this home
    if wanted & _SQLITE_MODE == wanted:
        return
    for folder in ("history", "history/runs", "schedules"):
        for path in (home / folder).glob(f"{name}.db*"):
            with suppress(OSError):  # it is another user's, or a journal that has just gone
                if stat.S_IMODE(path.stat().st_mode) == wanted & _SQLITE_MODE:
                    os.chmod(path, wanted)
