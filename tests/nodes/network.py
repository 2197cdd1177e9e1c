"""Several hosts on one machine: network namespaces on a bridge, with no route out.

All of it lies inside a network, mount and PID namespace of its own. The kernel removes that, with
every process in it, when its first process ends, which happens when the test's pipe to it closes.
"""

import os
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from tests.helpers import REPOSITORY, wait_for

NODES = ("node1", "node2", "node3")
ADDRESSES = {"head": "10.77.0.254"} | {name: f"10.77.0.{name[-1]}" for name in NODES}

_SET_UP = """
mount -t tmpfs none /run
printf '%s\\n' '127.0.0.1 localhost' "$@" >/run/hosts
mount --bind /run/hosts /etc/hosts
ip link add bridge type bridge
ip link set bridge up
for line; do
  read -r address host <<<"$line"
  ip netns add $host
  ip link add $host type veth peer name eth0 netns $host
  ip link set $host master bridge up
  ip -n $host address add $address/24 dev eth0
  ip -n $host link set eth0 up
  ip -n $host link set lo up
done
echo ready
read -r
"""


@contextmanager
def running_network(folder):
    unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    hosts = [f"{address} {name}" for name, address in ADDRESSES.items()]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    try:
        first = subprocess.Popen([*unshare, "bash", "-ec", _SET_UP, "-", *hosts], **pipes)
    except FileNotFoundError:
        pytest.skip("it needs Linux's `unshare`")
    with first:
        if not first.stdout.readline():
            pytest.skip(f"it needs `ip` and the right to make namespaces: {first.stderr.read()}")
        network = Network(psutil.Process(first.pid).children()[0].pid, folder)
        try:
            yield network
        finally:
            first.stdin.close()
            for process in network.processes:
                process.wait()


class Network:
    def __init__(self, pid, folder):
        self._enter = ["nsenter", f"--target={pid}", "--net", "--mount", "--pid"]
        self.folder, self.processes = folder, []
        self.variables = {
            "SHARDYARD_TEST_HOSTS": " ".join([*ADDRESSES, *ADDRESSES.values()]),
            "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{REPOSITORY}",
            "GLOO_SOCKET_IFNAME": "eth0",
        }

    def start(self, host, *command):
        """Run a command on a host, which has its own name, cache and temporary folder."""
        (home := self.folder / host).mkdir(exist_ok=True)
        own = {"SHARDYARD_CACHE": str(home / "cache"), "TMPDIR": str(home)}
        named = ["unshare", "--uts", "sh", "-ec", 'hostname "$0"; cd "$TMPDIR"; exec "$@"', host]
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        with open(home / "log", "a") as log:
            process = subprocess.Popen(
                [*self._enter, "ip", "netns", "exec", host, *named, *map(str, command)],
                env=inherited | self.variables | own,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.processes.append(process)
        return process

    def run(self, host, *command):
        assert self.start(host, *command).wait() == 0, self.log(host)

    def wait_for(self, condition):
        """Fails at once if a process has."""

        def checked():
            if any(process.poll() for process in self.processes):
                pytest.fail("\n".join(log.read_text() for log in self.folder.glob("*/log")))
            return condition()

        return wait_for(checked, 200)

    def log(self, host):
        return (self.folder / host / "log").read_text()

    def cut_off(self, host):
        """Take a host off the bridge. Its processes live on, and no peer is told."""
        subprocess.run([*self._enter, "ip", "link", "set", host, "nomaster"], check=True)
