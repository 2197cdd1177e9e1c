"""Jobs of several ranks, kept to loopback: by itself, torch's store listens on all interfaces."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

from tests.helpers import REPOSITORY
from tests.loaders import forking

ENVIRONMENT = {"PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1"}


def loopback_store():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def forked(ranks, scripts, *, imports, timeout=300):
    """Each script in turn, as torchrun would run it, for the cost of importing `imports` once."""
    stores = [loopback_store() for _ in scripts]
    with tempfile.TemporaryDirectory() as folder:
        jobs = []
        for script, store in zip(scripts, stores, strict=True):
            logs = {name: f"{folder}/{store.port}.{name}" for name in ("out", "err")}
            for log in logs.values():
                Path(log).touch()
            jobs.append({"ranks": ranks, "port": store.port, "script": [*map(str, script)], **logs})
        command = [sys.executable, forking.__file__, json.dumps([imports, jobs])]
        options = {"env": os.environ | ENVIRONMENT, "stdout": subprocess.PIPE, "process_group": 0}
        with subprocess.Popen(command, **options) as process:
            try:
                statuses = json.loads(process.communicate(timeout=timeout)[0])
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        return [
            subprocess.CompletedProcess(
                job["script"], status, Path(job["out"]).read_text(), Path(job["err"]).read_text()
            )
            for job, status in zip(jobs, statuses, strict=True)
        ]


def torchrun(ranks, *script, timeout=300):
    store = loopback_store()
    with tempfile.TemporaryDirectory() as meeting:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
        command += [f"--rdzv-endpoint={meeting}/agent", "--no-python", "env"]
        # The ranks take the test's store for the one that torchrun usually shares with them.
        command += [f"MASTER_PORT={store.port}", "TORCHELASTIC_USE_AGENT_STORE=True"]
        command += [sys.executable, *map(str, script)]
        environment = os.environ | ENVIRONMENT | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, **pipes) as process:
            try:
                out, err = process.communicate(timeout=timeout)
            finally:
                process.terminate()  # unlike SIGKILL, this has torchrun end its ranks
    return subprocess.CompletedProcess(command, process.returncode, out, err)
