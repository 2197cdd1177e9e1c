"""Keeps tests, and each Python that they start, on loopback, whatever a library's default is."""

import os
import sys

ALLOWED = (None, "localhost", "127.0.0.1", "::1", os.uname().nodename)
# Set only inside the network namespaces of tests/nodes, which have no route out.
ALLOWED += tuple(os.environ.get("SHARDYARD_TEST_HOSTS", "").split())


def refuse_other_hosts(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    if (host.decode() if isinstance(host, bytes) else host) not in ALLOWED:
        raise RuntimeError(f"A test tried to reach {host}.")


sys.addaudithook(refuse_other_hosts)
