"""A server on loopback that answers with given bytes, over TLS if it is given a context."""

import shutil
import socketserver
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest

PARTIAL = b"HTTP/1.1 206 Partial\r\nContent-Range: bytes 2-5/10\r\n"
PLAIN = PARTIAL + b"content-LENGTH: 4\r\n\r\n2345"


@contextmanager
def answering(answer, *, once=False, context=None):
    """Yields the URL of a file, and the connections that were made. `/moved` is always plain."""
    connections = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            connections.append(self.client_address)
            with suppress(OSError):
                end = context.wrap_socket(self.request, True) if context else self.request
                with end:
                    while request := end.recv(1 << 16):
                        for byte in PLAIN if b"/moved" in request else answer:
                            end.sendall(bytes([byte]))
                        if once:
                            return

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            scheme = "https" if context else "http"
            yield f"{scheme}://127.0.0.1:{server.server_address[1]}/file", connections
        finally:
            server.shutdown()


def self_signed(folder, name):
    """A server's TLS context, and the file of its certificate, which is valid for `name`."""
    if not shutil.which("openssl"):
        pytest.skip("it needs openssl")
    key, certificate = folder / "key", folder / "certificate"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    options = ["-addext", f"subjectAltName={name}", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, certificate
