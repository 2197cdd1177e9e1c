"""Starting a server's program so that it ends with the tests, even if those are killed."""

import shutil
import subprocess


def start_program(command, log, **options):
    """On Linux, the program is killed when the thread that calls this ends."""
    setpriv = shutil.which("setpriv")
    tied = [setpriv, "--pdeathsig", "KILL"] if setpriv else []
    with open(log, "wb") as output:
        return subprocess.Popen([*tied, *command], stdout=output, stderr=output, **options)
