"""A real PostgreSQL server on loopback, in a time zone of the test's choice."""

import glob
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.servers.ports import free_port


def find_postgres():
    """The path of `pg_ctl`, which Debian keeps off the PATH."""
    return shutil.which("pg_ctl") or max(
        glob.glob("/usr/lib/postgresql/*/bin/pg_ctl"), default=None
    )


@contextmanager
def running_postgres(timezone):
    """Yields the URL of an empty database."""
    port = free_port()
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    with tempfile.TemporaryDirectory() as folder:  # pytest's folders are closed to other users
        if user:
            shutil.chown(folder, user)

        def control(*arguments):
            command = [find_postgres(), "--pgdata", Path(folder, "data"), *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        control("initdb", "-o", "--username=test --auth=trust --no-sync --no-locale -E UTF8")
        options = f"-h 127.0.0.1 -p {port} -k '' -F -c timezone={timezone} -c shared_buffers=8MB"
        control("start", "--wait", "--log", "log", "-o", options)
        try:
            yield f"postgresql+psycopg2://test@127.0.0.1:{port}/postgres"
        finally:
            control("stop", "--mode", "immediate")
