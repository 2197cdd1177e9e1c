"""Real torchrun, kept to loopback: left to itself, torch's store listens on every interface."""

import os
import socket
import subprocess
import sys
import tempfile

import torch.distributed as dist

from tests.helpers import REPOSITORY

ENVIRONMENT = {"PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1"}


def torchrun(ranks, *script, timeout=300):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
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
