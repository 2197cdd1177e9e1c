"""Start Dagster's web server and daemon, and stop all their processes on exit."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from shardyard_assets.orchestration.home import dagster_home
from shardyard_assets.orchestration.instance import open_instance
from shardyard_assets.orchestration.internals import create_pools
from shardyard_store.errors import ShardyardError, UsageError
from shardyard_store.errors.messages import as_lines, quoted

_HOST = "127.0.0.1"
_GRACE_SECONDS = 8


def serve(
    catalog: Path, module: str, pools: Iterable[str], port: int, on_ready: Callable[[str], object]
) -> None:
    """Serve the definitions in `module` until SIGINT, SIGTERM or SIGHUP."""
    if _is_listening(port):
        raise UsageError(f"Port {port} is taken, perhaps by another UI. Choose one with --port.")
    home = dagster_home(catalog)
    with open_instance(catalog) as instance:
        create_pools(instance, pools)
        workspace = home / "shardyard-workspace.yaml"
        workspace.write_text(workspace_text(module, str(catalog.parent)))
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    options = ["--host", _HOST, "--port", str(port), "--workspace", str(workspace)]
    log = home / "shardyard-ui.log"
    with open(log, "w") as output:
        # A new session lets us find all of Dagster's processes later.
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "dagster", "dev", *options],
            env=os.environ | {"DAGSTER_HOME": str(home), "SHARDYARD_CATALOG": str(catalog)},
            cwd=catalog.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        ready = False
        while not stop.wait(0.3):
            if server.poll() is not None:
                tail = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
                raise ShardyardError(as_lines(f"Dagster stopped. The end of {log}:", quoted(tail)))
            if not ready and (ready := _is_listening(port)):
                on_ready(f"http://{_HOST}:{port}")
    finally:
        end_session(server)
        with open_instance(catalog):  # marks interrupted runs as failed
            pass


def workspace_text(module: str, folder: str) -> str:
    target = {"module_name": module, "location_name": "shardyard", "working_directory": folder}
    return yaml.safe_dump({"load_from": [{"python_module": target}]}, sort_keys=False)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


def end_session(leader: subprocess.Popen[bytes]) -> None:
    """Stop every process in the leader's session. Signalling `dagster dev` leaves its children."""
    members = _session_processes(leader.pid)
    with suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGINT)
    psutil.wait_procs(members, timeout=_GRACE_SECONDS)
    while members := [
        each for each in {*members, *_session_processes(leader.pid)} if _is_alive(each)
    ]:
        for member in members:
            with suppress(psutil.Error):
                member.kill()
        psutil.wait_procs(members, timeout=0.2)


def _session_processes(session: int) -> list[psutil.Process]:
    members = set()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session:
                members.add(process)
    with suppress(psutil.Error):
        members.update(psutil.Process(session).children(recursive=True))
    return list(members)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
