"""What a dataset's URLs gave, kept in its store so that a rebuild fetches nothing twice.

A pack is an unpacked folder with many downloads in one file, and an index of them and of the URLs
that failed. Packs are numbered and never change. A killed build loses only the pack it was writing.
"""

import json
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import astuple
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from shardyard_assets.inputs.downloads.many_urls import Outcome, UrlFailure, download_all
from shardyard_assets.inputs.downloads.public_web import PublicWebClient, UrlPolicy
from shardyard_assets.inputs.listing import SourceFile
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.unpacking import PendingError
from shardyard_assets.inputs.walking import source_file
from shardyard_assets.spilling.containers import SpillDict, SpillList, batches, distinct
from shardyard_store.errors import SourceError
from shardyard_store.hashing import hash_bytes, hash_json

_DATA, _INDEX = "data.bin", "index.jsonl"
_MAX_PACK_BYTES = 1 << 30
_MAX_PACK_SECONDS = 60
_URLS_AT_ONCE = 100_000
"""The URLs in one round of downloads. A large round hides the wait for its slowest host."""


class Packed(NamedTuple):
    file: SourceFile
    span: tuple[int, int]
    digest: str


class UrlPacks:
    def __init__(self, access: SourceAccess, split: str, policy: UrlPolicy) -> None:
        self._access = access
        self._split = split
        self._policy = policy
        self._policy_hash = hash_json(astuple(policy))[:12]
        self._known: SpillDict[Packed | UrlFailure] = SpillDict()
        """Each URL's outcome. The key is the URL's hash, since a URL may hold a secret."""
        self._numbers = count()
        self._next = self._load_existing()

    def __getitem__(self, url: str) -> Packed | UrlFailure:
        return self._known[_name(url)]

    def fetch(self, urls: Iterable[str], timeout: float, connections: int, per_host: int) -> None:
        """Download the URLs that are new or failed transiently. A plan only requires the new."""
        may_download, known = self._access.may_download, self._known

        def is_wanted(url: str) -> bool:
            return (found := known.get(_name(url))) is None or (
                may_download and _failed_transiently(found)
            )

        if not (wanted := distinct(SpillList(filter(is_wanted, urls)))):
            return
        if not may_download:
            error = SourceError if self._access.may_fetch else PendingError
            raise error(f"{len(wanted):,} of its URLs must be downloaded first, by a build online.")

        def download() -> Generator[tuple[str, Outcome], None, None]:
            for batch in batches(wanted, _URLS_AT_ONCE):
                client = PublicWebClient(self._policy, timeout, per_host)
                yield from download_all(batch, client, connections, per_host)

        with (
            self._access.progress.stage("downloading", len(wanted), "URLs") as advance,
            closing(download()) as outcomes,
        ):

            def changes() -> Iterator[tuple[str, Outcome]]:
                for url, outcome in outcomes:
                    advance(1)
                    # Keep the first cause of a transient failure, or its shard would be rebuilt.
                    if not (_failed_transiently(outcome) and _name(url) in known):
                        yield url, outcome

            pending = changes()
            for first in pending:
                fill = partial(self._write, chain([first], pending))
                # `again`, so that the outcomes are written even if another build took the number.
                self._load(self._access.unpacked.folder(self._next, fill, why="", again=True))
                self._next = self._load_existing()

    def _load_existing(self) -> object:
        """Load packs up to the first that is missing, and return that one's identity."""
        while folder := self._access.unpacked.existing(
            identity := ["urls", self._split, next(self._numbers)]
        ):
            self._load(folder)
        return identity

    def _load(self, folder: Path) -> None:
        file = source_file(folder / _DATA)
        with open(folder / _INDEX, "rb") as index:
            for row in map(json.loads, index):
                if "sha256" in row:
                    if self._allows(row):
                        self._known[row["url"]] = Packed(file, tuple(row["span"]), row["sha256"])
                elif row["policy"] == self._policy_hash and not isinstance(
                    self._known.get(row["url"]), Packed
                ):
                    self._known[row["url"]] = UrlFailure(row["reason"], row["transient"])

    def _allows(self, row: Mapping[str, Any]) -> bool:
        """Whether a download is known to meet the policy. It may come from under a looser one."""
        waived = set(row.get("waived", ()))
        return row["span"][1] <= self._policy.max_size and waived <= set(self._policy.waived)

    def _write(self, outcomes: Iterator[tuple[str, Outcome]], folder: Path) -> str:
        """Write outcomes until the pack is full, and return a value that is unique to it."""
        end = time.monotonic() + _MAX_PACK_SECONDS
        with open(folder / _DATA, "wb") as data, open(folder / _INDEX, "w") as index:
            for url, outcome in outcomes:
                row: dict[str, object] = {"url": _name(url)}
                if isinstance(outcome, UrlFailure):
                    row |= outcome._asdict() | {"policy": self._policy_hash}
                else:
                    span = data.tell(), data.write(outcome)
                    row |= {"span": span, "sha256": hash_bytes(outcome)}
                    row |= {"waived": self._policy.waived}
                print(json.dumps(row), file=index)
                if data.tell() > _MAX_PACK_BYTES or time.monotonic() > end:
                    break
        return folder.name


def _failed_transiently(outcome: object) -> bool:
    return isinstance(outcome, UrlFailure) and outcome.transient


def _name(url: str) -> str:
    return hash_bytes(url.encode(errors="surrogatepass"))[:32]
