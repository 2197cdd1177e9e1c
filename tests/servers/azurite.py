"""Microsoft's emulator of Azure Blob Storage on loopback, with a dummy key and no telemetry."""

import base64
import os
import shutil
import socket
import time
from contextlib import contextmanager, suppress

from tests.servers.ports import free_port
from tests.servers.programs import start_program

ACCOUNT, KEY = "dummy", base64.b64encode(b"dummy-secret-7c1f").decode()


def find_azurite():
    return shutil.which("azurite-blob")


def connection_string(endpoint, login=f"AccountName={ACCOUNT};AccountKey={KEY}"):
    return f"DefaultEndpointsProtocol=http;{login};BlobEndpoint={endpoint}/{ACCOUNT}"


def azure_client(endpoint):
    """Azure's own SDK, to see a container apart from the code under test."""
    from azure.storage.blob import BlobServiceClient

    return BlobServiceClient.from_connection_string(connection_string(endpoint))


@contextmanager
def running_azurite(folder):
    """Yields the endpoint of a server that has no container."""
    port = free_port()
    options = "--disableTelemetry --inMemoryPersistence --skipApiVersionCheck --silent"
    command = [find_azurite(), "--blobHost", "127.0.0.1", "--blobPort", str(port), *options.split()]
    environment = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    server = start_program(command, folder / "log", cwd=folder, env=environment)
    try:
        _wait_until_ready(port, server, folder / "log")
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


def _wait_until_ready(port, server, log):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    raise RuntimeError(f"Azurite did not start: {log.read_text()}")
