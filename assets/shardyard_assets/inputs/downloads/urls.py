"""Listing the files that a source's URL, or its file of URLs, names. Nothing is downloaded."""

import posixpath
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from shardyard_assets.inputs.downloads.filesystems import (
    FsspecTransport,
    list_filesystem,
    open_filesystem,
)
from shardyard_assets.inputs.downloads.http import HttpTransport
from shardyard_assets.inputs.downloads.hub import hub_files, list_hub
from shardyard_assets.inputs.patterns import fixed_folder
from shardyard_assets.inputs.remote_file import RemoteFile, RemoteListing
from shardyard_store.errors import UsageError, nearest_hint
from shardyard_store.hashing import hash_json
from shardyard_store.io.braces import expand_braces
from shardyard_store.io.opening import is_web
from shardyard_store.io.secrets import without_secrets

_HTTP_OPTIONS = ("headers", "token")


def list_url(url: str, options: Mapping[str, Any]) -> RemoteListing:
    if url.startswith("hf://"):
        return list_hub(url, options)
    if not is_web(url):
        return list_filesystem(url, options)
    path = _split(url).path
    if "*" in path or path.endswith("/"):
        raise UsageError(
            f"HTTP cannot list files, as {without_secrets(url)} asks. "
            "Write a range such as {000..127}, or name a text file of URLs."
        )
    root = fixed_folder(path)
    files = [_file(each, "", options) for each in expand_braces(url)]
    return RemoteListing(
        _with_names(files, [_path(each.shown).removeprefix(unquote(root)) for each in files])
    )


def list_urls(urls: Mapping[str, str], options: Mapping[str, Any]) -> RemoteListing:
    """Name each URL's file by its base name, or by its whole path if base names collide."""
    hosts = {_split(url).netloc.rpartition("@")[2] for url in urls if is_web(url)}
    if len(hosts) > 1 and any(name in options for name in _HTTP_OPTIONS):
        raise UsageError(
            f"The token or headers would go to several hosts: {', '.join(sorted(hosts))}. "
            "List one host's URLs only."
        )
    on_hub = hub_files((url for url in urls if url.startswith("hf://")), options)
    files = [
        _with_checksum(on_hub[url], checksum) if url in on_hub else _file(url, checksum, options)
        for url, checksum in urls.items()
    ]
    base_names = [posixpath.basename(_path(each.shown)) for each in files]
    counts = Counter(base_names)
    names = [
        n if counts[n] == 1 else _path(each.shown)
        for n, each in zip(base_names, files, strict=True)
    ]
    return RemoteListing(_with_names(files, names))


def _file(url: str, checksum: str, options: Mapping[str, Any]) -> RemoteFile:
    shown, identity = without_secrets(url), hash_json(checksum or url)
    if not is_web(url):
        transport = FsspecTransport(*open_filesystem(url, options), shown)
        return RemoteFile("", shown, identity, checksum, None, transport)
    for name in options.keys() - set(_HTTP_OPTIONS):
        hint = nearest_hint(name, _HTTP_OPTIONS)
        raise UsageError(f"HTTP has no use for '{name}' in `storage_options`. {hint}")
    return RemoteFile(
        "", shown, identity, checksum, None, HttpTransport(url, http_headers(options))
    )


def _with_checksum(file: RemoteFile, checksum: str) -> RemoteFile:
    return replace(file, checksum=checksum, identity=hash_json(checksum)) if checksum else file


def _with_names(files: list[RemoteFile], names: list[str]) -> list[RemoteFile]:
    """Give the files names that cannot escape their folder, and that are all different.

    URLs that differ only in their queries get a folder each.
    """
    names = [posixpath.normpath(f"/{name}").lstrip("/") or "download" for name in names]
    counts = Counter(names)
    return [
        replace(file, name=name if counts[name] == 1 else f"{file.identity[:12]}/{name}")
        for file, name in zip(files, names, strict=True)
    ]


def _split(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        if "{" not in parts.netloc:
            _ = parts.port
    except ValueError:
        raise UsageError(
            f"{without_secrets(url)} is not a valid URL. If it has a password, percent-encode it."
        ) from None
    return parts


def http_headers(options: Mapping[str, Any]) -> dict[str, str]:
    given = options.get("headers", {})
    if not isinstance(given, Mapping):
        raise UsageError("`headers` in `storage_options` should be a block of `name: value` lines.")
    headers = {str(name): str(value).strip() for name, value in given.items()}
    if token := options.get("token"):
        headers["Authorization"] = f"Bearer {str(token).strip()}"
    if not all(text.isascii() and text.isprintable() for pair in headers.items() for text in pair):
        raise UsageError("A token or header holds a hidden or non-ASCII character. Copy it again.")
    return headers


def _path(url: str) -> str:
    return unquote(urlsplit(url).path)
