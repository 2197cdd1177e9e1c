"""Run as a script: jobs one after another, whose ranks are forks of this process.

Importing torch and a trainer takes many times as long as these jobs do, and so it is done once.
"""

import gc
import json
import os
import runpy
import signal
import sys
from importlib import import_module


def become_rank(rank, job):
    """With the variables that torchrun sets."""
    size = str(job["ranks"])
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(GROUP_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(job["port"]))
    os.environ.update(TORCHELASTIC_RUN_ID="test", TORCHELASTIC_RESTART_COUNT="0")
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True")
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(job[name], os.O_WRONLY | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(line_buffering=True, write_through=False)  # ranks share the file
    sys.argv = job["script"]
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()


def run(job):
    """The first failure's status. As under torchrun, it ends the other ranks."""
    pids, failure = set(), 0
    for rank in range(job["ranks"]):
        pids.add(os.fork() or become_rank(rank, job))
    while pids:
        pid, status = os.wait()
        pids.discard(pid)
        if status and not failure:
            failure = os.waitstatus_to_exitcode(status)
            for other in pids:
                os.kill(other, signal.SIGKILL)
    return failure


if __name__ == "__main__":
    modules, jobs = json.loads(sys.argv[1])
    for module in modules:
        import_module(module)
    gc.freeze()  # else each rank would copy all of these modules as it ends
    print(json.dumps([run(job) for job in jobs]))
