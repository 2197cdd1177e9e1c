"""`hf://datasets/ID[@REVISION]/PATH`: the files of one commit of a Hugging Face dataset.

huggingface_hub finds the token, the commit and the checksums. The files go through our own download
cache, since the library's would keep a second copy.

The Hub allows as few as 500 calls of its API in five minutes, and a call lists 1,000 names. So only
the folders that a URL needs are listed, and the node's cache keeps them until the next commit.
"""

import queue
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from shardyard_assets.inputs.downloads.http import READ_TIMEOUT, HttpTransport
from shardyard_assets.inputs.patterns import fixed_folder, select_names
from shardyard_assets.inputs.remote_file import DeniedError, RemoteFile, RemoteListing, retry_source
from shardyard_store.errors import SourceError, StoreError, UsageError, needs_extra
from shardyard_store.hashing import hash_json
from shardyard_store.io.local import LocalFolder
from shardyard_store.io.locate import cache_folder
from shardyard_store.io.retry import TransientError, is_transient
from shardyard_store.releases.documents import Document

_URL = re.compile(
    r"hf://datasets/(?P<id>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?"
)
_PATHS_PER_CALL = 200
_READ_TIMEOUT = 300 + READ_TIMEOUT
"""The read timeout, in seconds. huggingface_hub may wait out a rate limit of five minutes."""
_MAX_HTTP_SIZE = 50 * 10**9
"""The Hub's CDN refuses to send a larger file, so it comes through the Xet protocol."""

_Entries = dict[str, tuple[str, int] | None]
"""The checksum and size of each file, by its path. A folder has None."""


class _SavedEntries(Document):
    commit: str
    entries: _Entries


class _Revision(NamedTuple):
    repo: str
    name: str | None


def list_hub(url: str, options: Mapping[str, Any]) -> RemoteListing:
    revision, pattern = _parse(url)
    return _Commit(revision, options, url).select(pattern, url)


def hub_files(urls: Iterable[str], options: Mapping[str, Any]) -> dict[str, RemoteFile]:
    """Look up URLs that name one file each, many in each call."""
    groups: dict[_Revision, dict[str, str]] = defaultdict(dict)
    for url in urls:
        revision, path = _parse(url)
        groups[revision][url] = path
    files = {}
    for revision, paths in groups.items():
        commit = _Commit(revision, options, next(iter(paths)))
        entries = commit.look_up(list(filter(None, paths.values())))
        for url, path in paths.items():
            if entry := entries.get(path):
                files[url] = commit.file("", path, *entry)
            elif len(found := commit.select(path, url).files) == 1:
                files[url] = found[0]
            else:
                raise SourceError(
                    f"{url} names {len(found)} files, where a file of URLs needs one."
                )
    return files


@dataclass(frozen=True)
class XetTransport(HttpTransport):
    """A file that only huggingface_hub can download."""

    save: Callable[[Path], Path] = field(repr=False)
    """Downloads the whole file into a folder, and returns its path."""


class _Commit:
    """The commit that a revision names now. Finding it costs one call."""

    def __init__(self, revision: _Revision, options: Mapping[str, Any], shown: str) -> None:
        with needs_extra("build", "An hf:// source"):
            from huggingface_hub import HfApi
            from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        self._revision, self._repo, self._shown = revision, revision.repo, shown
        self._api = HfApi(endpoint=options.get("endpoint"), token=options.get("token"))
        self._headers = build_hf_headers(token=options.get("token"))

        def find_hash() -> str:
            with _translate_errors(shown):
                # Without `expand`, the answer names every file of the repository.
                info = self._api.dataset_info(
                    self._repo, revision=revision.name, timeout=READ_TIMEOUT, expand=["sha"]
                )
            return str(info.sha)

        self._hash = retry_source(find_hash)
        self._arguments: dict[str, Any] = {"repo_type": "dataset", "revision": self._hash}

    def select(self, pattern: str, shown: str) -> RemoteListing:
        """List a file, a folder, or the matches of a glob or range."""
        pattern = pattern.rstrip("/")
        root = fixed_folder(pattern)
        rest = pattern.removeprefix(root).lstrip("/")
        entries = self._tree(root, recursive=not rest or "/" in rest or "**" in rest)
        if pattern in entries and not entries[pattern] and "/" not in rest:
            entries = self._tree(pattern, recursive=True)
        files = {path: entry for path, entry in entries.items() if entry}
        selection = select_names(pattern, files, shown)
        found = [self.file(name, path, *files[path]) for name, path in selection.names.items()]
        return RemoteListing(found, selection.is_folder)

    def look_up(self, paths: Sequence[str]) -> _Entries:
        entries: _Entries = {}
        for start in range(0, len(paths), _PATHS_PER_CALL):
            some = list(paths[start : start + _PATHS_PER_CALL])
            entries |= self._entries(self._api.get_paths_info, some)
        return entries

    def file(self, name: str, path: str, checksum: str, size: int) -> RemoteFile:
        from huggingface_hub import constants, hf_hub_url

        shown = f"hf://datasets/{self._repo}@{self._hash}/{path}"

        def save(folder: Path) -> Path:
            if constants.HF_HUB_DISABLE_XET or not find_spec("hf_xet"):
                raise SourceError(
                    f"{shown} is over 50 GB, which only Xet can download. "
                    "Install hf_xet, and unset HF_HUB_DISABLE_XET."
                )
            with _translate_errors(shown):
                download = self._api.hf_hub_download
                return Path(download(self._repo, path, local_dir=folder, **self._arguments))

        url = hf_hub_url(self._repo, path, endpoint=self._api.endpoint, **self._arguments)
        transport = HttpTransport(url, self._headers)
        if size > _MAX_HTTP_SIZE:
            transport = XetTransport(url, self._headers, save)
        return RemoteFile(name, shown, hash_json(checksum), checksum, size, transport)

    def _tree(self, folder: str, *, recursive: bool) -> _Entries:
        return self._entries(self._api.list_repo_tree, folder, recursive=recursive)

    def _entries(self, method: Callable[..., Iterable[Any]], what: Any, **options: Any) -> _Entries:
        """Call a method that lists files, unless its answer for this commit is saved."""
        from huggingface_hub.errors import EntryNotFoundError

        def ask() -> _Entries:
            with _translate_errors(self._shown), suppress(EntryNotFoundError):
                found = _unless_silent(
                    lambda: method(self._repo, what, **options, **self._arguments)
                )
                return {each.path: _entry(each) for each in found}
            return {}

        cache = LocalFolder(cache_folder() / "hub")
        name = f"{hash_json([self._api.endpoint, *self._revision, what, options])}.json"
        with suppress(StoreError):
            if (saved := _SavedEntries.read(cache, name)) and saved.commit == self._hash:
                return saved.entries
        entries = retry_source(ask)
        with suppress(StoreError):
            cache.write(name, _SavedEntries(commit=self._hash, entries=entries).to_bytes())
        return entries


def _unless_silent(listing: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """Yield a listing's entries, or raise TimeoutError. huggingface_hub would wait for ever."""
    arrived: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def work() -> None:
        try:
            for each in listing():
                arrived.put(each)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=work, name="shardyard-hub", daemon=True).start()
    try:
        while (each := arrived.get(timeout=_READ_TIMEOUT)) is not None:
            if isinstance(each, Exception):
                raise each
            yield each
    except queue.Empty:
        raise TimeoutError from None


def _parse(url: str) -> tuple[_Revision, str]:
    if not (match := _URL.fullmatch(url)):
        raise UsageError(f"{url} should be hf://datasets/OWNER/NAME[@REVISION]/PATH.")
    revision = match["revision"] and unquote(match["revision"])
    return _Revision(match["id"], revision), match["path"] or ""


def _entry(listed: Any) -> tuple[str, int] | None:
    if not hasattr(listed, "blob_id"):
        return None
    return f"sha256:{listed.lfs.sha256}" if listed.lfs else f"git:{listed.blob_id}", listed.size


@contextmanager
def _translate_errors(url: str) -> Iterator[None]:
    """Translate an error of huggingface_hub, whose own message may quote the request's headers."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise  # of the disk
        response = getattr(error, "response", None)
        if response is None:
            kind = type(error).__name__
            raise TransientError(f"Cannot reach Hugging Face for {url} ({kind})") from None
        status = response.status_code
        if status in (401, 403):
            raise DeniedError.of(url, status) from None
        if is_transient(status):
            raise TransientError.from_status(url, status, response.headers) from None
        if status == 404:
            message = f"{url}: there is no such dataset or revision, or it needs a token."
            raise SourceError(message) from None
        raise SourceError(f"{url} answers {status}.") from None
