"""The general HTTP client, on urllib3. Stores, downloads and the webhook all use it.

It adds what urllib3 leaves to its caller: proxies and CA bundles from the environment, logins in
URLs, and redirects that keep credentials on their host. A URL or a header may be a secret, so none
reaches a log or an error message.
"""

import ipaddress
import logging
import os
import re
import ssl
import string
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse, HTTPHeaderDict, exceptions

from shardyard_store.errors import ShardyardError, UsageError
from shardyard_store.io.retry import TransientError

_MAX_REDIRECTS = 30
_MAX_HOSTS = 64
_MAX_IDLE_CONNECTIONS = 256
_DEFAULT_HEADERS = {"User-Agent": "shardyard", "Accept": "*/*"}
# Only these follow a redirect to another origin, since any other header may hold a token.
_PUBLIC_HEADERS = ("range", "accept-encoding", "cache-control", "user-agent")
_DEFAULT_PORTS = {"http": 80, "https": 443}

# urllib3 logs whole URLs, signatures included. Mute it during our requests, and only during those.
_in_request = ContextVar("in_request", default=False)
for _module in ("connection", "connectionpool", "poolmanager", "response", "util.retry"):
    logging.getLogger(f"urllib3.{_module}").addFilter(lambda record: not _in_request.get())


class RefusedError(Exception):
    """An error status that a retry would not change."""

    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(status)
        self.status = status
        found = re.search(rb"<Code>(\w+)</Code>", body)
        self.code = found[1].decode() if found else ""
        """S3's or Azure's error code. The body is dropped, as it may quote the signature."""
        if b"The specified bucket does not exist" in body:  # Google sends no code
            self.code = "NoSuchBucket"


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, url: str) -> "Origin":
        """Raises ValueError unless `url` is a valid HTTP or HTTPS URL."""
        parts = urlsplit(url)
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
            raise ValueError
        return cls(parts.scheme, parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme])

    def shares_credentials_with(self, other: "Origin") -> bool:
        """True for the same origin, and for an upgrade to HTTPS on the standard ports."""
        upgrade = ("http", self.host, 80), ("https", self.host, 443)
        return self == other or (self, other) == upgrade


class Client:
    """Sends requests over pooled connections. Subclasses hold the settings of one use."""

    error: type[ShardyardError] = ShardyardError
    """Raised for a failure that a retry would not fix."""
    ca_variables: tuple[str, ...] = ()
    """Environment variables that may name a CA bundle. The first one that is set counts."""
    follows_redirects = True

    @contextmanager
    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        *,
        shown: str,
        timeout: float | urllib3.Timeout,
        body: bytes | None = None,
    ) -> Iterator[tuple[BaseHTTPResponse, bool]]:
        """Make one attempt. Yield the response, its body unread, and whether it was redirected.

        Any status is yielded. A network failure, here or while the body is read, raises
        TransientError or `error`, in a message that calls the server `shown`.
        """
        token = _in_request.set(True)
        try:
            response, redirected = self._follow(method, url, headers, body, timeout, shown)
            try:
                yield response, redirected
            finally:
                _release(response)
        except exceptions.HTTPError as error:
            raise self.explain(error, shown) from None
        finally:
            _in_request.reset(token)

    def send(
        self, method: str, url: str, headers: HTTPHeaderDict, **options: Any
    ) -> BaseHTTPResponse:
        """Send one request. Each redirect calls this again, with its own copy of the headers."""
        pool = _pool(os.getpid(), self.proxy(Origin.of(url)), self.ca_bundle())
        return pool.urlopen(
            method,
            url,
            headers=headers,
            redirect=False,
            retries=False,
            preload_content=False,
            **options,
        )

    def proxy(self, origin: Origin) -> str | None:
        return find_proxy(origin)

    def ca_bundle(self) -> str | None:
        """A file or folder of trusted certificates. None selects OpenSSL's, or SSL_CERT_FILE."""
        return next(filter(None, map(os.environ.get, self.ca_variables)), None)

    def explain(self, error: Exception, shown: str) -> Exception:
        """Translate an error of urllib3 or of a socket, whose own message may quote the URL."""
        cause = _root_cause(error)
        if isinstance(cause, ssl.SSLCertVerificationError):
            variable = (*self.ca_variables, "SSL_CERT_FILE")[0]
            return self.error(
                f"{shown} has a certificate that is not trusted. "
                f"Set {variable} to use your own CA bundle."
            )
        if isinstance(cause, FileNotFoundError):
            return self.error(f"{shown} needs the CA bundle {self.ca_bundle()}, which is missing.")
        if isinstance(cause, TimeoutError):
            return TransientError(f"{shown} does not answer in time")
        if isinstance(cause, ssl.SSLError):
            detail = f"TLS: {cause.reason}"
        else:
            detail = getattr(cause, "strerror", None) or type(cause).__name__
        route = " through the proxy" if isinstance(error, exceptions.ProxyError) else ""
        return TransientError(f"the connection to {shown}{route} failed ({detail})")

    def _follow(
        self,
        method: str,
        url: str,
        given: Mapping[str, str],
        body: bytes | None,
        timeout: float | urllib3.Timeout,
        shown: str,
    ) -> tuple[BaseHTTPResponse, bool]:
        """urllib3 can follow redirects, but would keep the first proxy and any custom header."""
        try:
            url, login = split_login(url)
            given = {**login, **given}
            for redirects in range(_MAX_REDIRECTS + 1):
                headers = HTTPHeaderDict(_DEFAULT_HEADERS)
                headers.update(given)
                response = self.send(method, url, headers, body=body, timeout=timeout)
                if not (location := self.follows_redirects and response.get_redirect_location()):
                    response.url = url
                    return response, redirects > 0
                response.drain_conn()
                _release(response)
                # http.client decodes headers as Latin-1, so this restores the server's bytes.
                location = quote(location, string.punctuation, "latin-1")
                previous, url = url, split_login(urljoin(url, location))[0]
                if not Origin.of(previous).shares_credentials_with(Origin.of(url)):
                    given = {k: v for k, v in given.items() if k.lower() in _PUBLIC_HEADERS}
        except UsageError:
            raise
        except ValueError:
            raise self.error(
                f"{shown} cannot be requested: its URL, a header or a redirect is invalid."
            ) from None
        raise self.error(f"{shown} redirects more than {_MAX_REDIRECTS} times.")


def split_login(url: str) -> tuple[str, dict[str, str]]:
    """Return `url` without its `user:password@`, and the header that carries that login."""
    login, at, _ = urlsplit(url).netloc.rpartition("@")
    if not login:
        return url, {}
    user, _, password = login.partition(":")
    header = basic_auth(unquote_to_bytes(user), unquote_to_bytes(password))
    return url.replace(login + at, "", 1), {"Authorization": header}


def basic_auth(user: bytes, password: bytes) -> str:
    return f"Basic {b64encode(user + b':' + password).decode()}"


def find_proxy(origin: Origin, *, use_all_proxy: bool = False) -> str | None:
    """The proxy that `http_proxy` or `https_proxy` names, unless `no_proxy` exempts the host."""
    proxies = getproxies()
    proxy = proxies.get(origin.scheme) or (proxies.get("all") if use_all_proxy else None)
    if not proxy or proxy_bypass(origin.host) or proxy_bypass(f"{origin.host}:{origin.port}"):
        return None
    # The standard library does not know networks, such as 10.0.0.0/8.
    for entry in proxies.get("no", "").split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(origin.host) in ipaddress.ip_network(entry.strip(), False):
                return None
    return proxy if "://" in proxy else f"http://{proxy}"


@lru_cache(64)
def _pool(process: int, proxy: str | None, bundle: str | None) -> urllib3.PoolManager:
    """Cached by process id, because a forked worker must not use its parent's connections."""
    options: dict[str, Any] = {"num_pools": _MAX_HOSTS, "maxsize": _MAX_IDLE_CONNECTIONS}
    options["ca_cert_dir" if bundle and os.path.isdir(bundle) else "ca_certs"] = bundle
    if not proxy:
        return urllib3.PoolManager(**options)
    try:
        url, login = split_login(proxy)
        if url.startswith("socks"):
            from urllib3.contrib.socks import SOCKSProxyManager

            parts = urlsplit(proxy)
            user, password = (each and unquote(each) for each in (parts.username, parts.password))
            return SOCKSProxyManager(url, user, password, **options)
        headers = {f"Proxy-{name}": value for name, value in login.items()}
        return urllib3.ProxyManager(url, proxy_headers=headers, **options)
    except ImportError:
        raise UsageError("A SOCKS proxy needs the package PySocks. Install it.") from None
    except ValueError:
        raise UsageError(
            "The proxy's URL is invalid. Check http_proxy, https_proxy and all_proxy."
        ) from None


def _release(response: BaseHTTPResponse) -> None:
    """Return the connection to its pool, closed if an unread body would spoil the next response."""
    if response.length_remaining == 0:
        response.drain_conn()
    response.close()
    response.release_conn()


def _root_cause(error: BaseException) -> BaseException:
    """The error of the socket or of TLS that urllib3 has wrapped, else the innermost error."""
    while isinstance(error, exceptions.HTTPError):
        wrapped = [each for each in (*error.args, error.__cause__) if isinstance(each, Exception)]
        if not wrapped:
            break
        error = wrapped[0]
    return error
