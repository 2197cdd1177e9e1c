"""Downloading one small file from a URL that a stranger may have written.

Such a request carries no credentials of ours, reaches only public addresses, and is bounded in size
and in time.
"""

import ipaddress
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import certifi
import urllib3
from urllib3 import BaseHTTPResponse, HTTPHeaderDict
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import NewConnectionError

from shardyard_store.errors import SampleError, UsageError
from shardyard_store.io.http import Client, Origin
from shardyard_store.io.retry import TransientError, is_transient

_OPT_OUTS = {"noai", "noimageai", "noindex", "noimageindex"}
_MAX_IDLE_CONNECTIONS = 512  # with the busy ones, below the usual limit of 1,024 open files
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_SERVER = "its server"


@dataclass(frozen=True)
class UrlPolicy:
    """The settings that decide whether a URL is refused."""

    allow_private: bool
    max_size: int
    respect_robots_tag: bool

    @property
    def waived(self) -> list[str]:
        """The checks that this policy turns off, and that cannot be made later from the bytes."""
        return ["address"] * self.allow_private + ["robots"] * (not self.respect_robots_tag)


class PublicWebClient(Client):
    """Downloads untrusted URLs. It raises SampleError, or TransientError if a retry may succeed."""

    error = SampleError
    ca_variables = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")

    def __init__(self, policy: UrlPolicy, timeout: float, per_host: int) -> None:
        self.policy = policy
        self.timeout = timeout
        self._per_host = per_host
        self._deadlines: dict[int, float] = {}
        self._sockets: dict[int, socket.socket] = {}
        """The socket that each thread is using."""
        self._pools = self._direct_pools()

    def download(self, url: str) -> bytes:
        """Make one attempt. Another thread must keep calling `cut_off_overdue`."""
        with (
            self._within_timeout(),
            self.request("GET", url, {}, shown=_SERVER, timeout=self.timeout) as (response, _),
        ):
            self._require_usable(response)
            data = response.read(self.policy.max_size + 1)
            if len(data) > self.policy.max_size:
                raise self._too_large()
            return data + response.read(1)  # this raises if the body ended early

    def cut_off_overdue(self) -> None:
        """End the downloads that are past their deadline. A socket's timeout bounds one read."""
        now = time.monotonic()
        for thread, deadline in self._deadlines.copy().items():
            if deadline < now and (connection := self._sockets.get(thread)):
                with suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def close(self) -> None:
        self._deadlines.update(dict.fromkeys(self._deadlines.copy(), 0))
        self.cut_off_overdue()
        self._pools.clear()

    def send(
        self, method: str, url: str, headers: HTTPHeaderDict, **options: Any
    ) -> BaseHTTPResponse:
        origin = Origin.of(url)
        if self.proxy(origin):
            try:
                self._addresses(origin.host, origin.port)
            except OSError as error:
                raise self.explain(error, _SERVER) from None
            response = super().send(method, url, headers, **options)
            self._watch(getattr(getattr(response, "connection", None), "sock", None))
            return response
        flags = {"redirect": False, "retries": False, "preload_content": False}
        return self._pools.urlopen(method, url, headers=headers, **flags, **options)

    def ca_bundle(self) -> str:
        return super().ca_bundle() or certifi.where()

    def explain(self, error: Exception, shown: str) -> Exception:
        """Treat every failed connection as transient, since even a certificate may be renewed."""
        return TransientError(str(super().explain(error, shown)).rstrip("."))

    @contextmanager
    def _within_timeout(self) -> Iterator[None]:
        thread = threading.get_ident()
        self._deadlines[thread] = time.monotonic() + self.timeout
        try:
            yield
        finally:
            self._sockets.pop(thread, None)
            # A body of no stated length looks complete when it is cut off.
            if self._deadlines.pop(thread) < time.monotonic():
                raise TransientError("it takes longer than `url_timeout`")

    def _watch(self, connection: socket.socket | None) -> None:
        if connection:
            self._sockets[threading.get_ident()] = connection

    def _require_usable(self, response: BaseHTTPResponse) -> None:
        if is_transient(response.status):
            raise TransientError.from_status(_SERVER, response.status, response.headers)
        if response.status != 200:
            raise SampleError(f"{_SERVER} answers {response.status}")
        if (response.length_remaining or 0) > self.policy.max_size:
            raise self._too_large()
        if self.policy.respect_robots_tag and (opt_out := _opt_out(response.headers)):
            raise SampleError(f"its owner opts out with 'X-Robots-Tag: {opt_out}'")

    def _too_large(self) -> SampleError:
        return SampleError(f"it is larger than `max_url_size`, {self.policy.max_size:,} bytes")

    def _addresses(self, host: str, port: int) -> list[str]:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = [str(each[4][0]) for each in found]
        if not self.policy.allow_private and not all(map(is_public, addresses)):
            raise SampleError(
                "it leads to an address that is not public. Set `allow_private_urls` to allow that"
            )
        return addresses

    def _tls_context(self) -> ssl.SSLContext:
        """Make the context that all connections share, as loading certificates is slow."""
        bundle = self.ca_bundle()
        try:
            if Path(bundle).is_dir():
                return ssl.create_default_context(capath=bundle)
            return ssl.create_default_context(cafile=bundle)
        except OSError as error:
            raise UsageError(f"Cannot read the CA bundle {bundle}: {error}.") from None

    def _direct_pools(self) -> urllib3.PoolManager:
        client = self

        class Guarded(HTTPConnection):
            def _new_conn(self) -> socket.socket:
                """Connect to the very address that was checked, as a second lookup might differ."""
                try:
                    *others, last = client._addresses(self.host, self.port)
                    for address in others:
                        with suppress(OSError):
                            return self._connect_to(address)
                    return self._connect_to(last)
                except OSError as error:
                    raise NewConnectionError(self, "") from error

            def _connect_to(self, address: str) -> socket.socket:
                connection = socket.create_connection((address, self.port), client.timeout)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return connection

            def getresponse(self) -> urllib3.HTTPResponse:  # type: ignore[override]
                client._watch(self.sock)
                return super().getresponse()

        class GuardedTls(Guarded, HTTPSConnection):
            pass

        class Pool(urllib3.HTTPConnectionPool):
            ConnectionCls = Guarded

        class TlsPool(urllib3.HTTPSConnectionPool):
            ConnectionCls = GuardedTls

        pools = urllib3.PoolManager(
            num_pools=max(1, _MAX_IDLE_CONNECTIONS // self._per_host),
            maxsize=self._per_host,
            ssl_context=self._tls_context(),
        )
        pools.pool_classes_by_scheme = {"http": Pool, "https": TlsPool}
        return pools


def is_public(address: str) -> bool:
    """Whether an IP address, and any IPv4 address that it embeds, is on the public internet."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        embedded = ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 else None
        if embedded := embedded or ip.ipv4_mapped or ip.sixtofour:
            return is_public(str(embedded))
        if ip.is_site_local:
            return False
    return ip.is_global and not ip.is_multicast and not ip.is_reserved


def _opt_out(headers: HTTPHeaderDict) -> str | None:
    """The directive by which a server bars all crawlers, or ours, from using an image."""
    for value in headers.getlist("X-Robots-Tag"):
        agent, colon, directives = value.lower().partition(":")
        if not colon or "," in agent:  # the colon belongs to a later directive
            agent, directives = "shardyard", value.lower()
        if agent.strip() == "shardyard":
            for directive in map(str.strip, directives.split(",")):
                if directive in _OPT_OUTS:
                    return directive
    return None
