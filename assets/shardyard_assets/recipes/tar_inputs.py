"""Tars as a source of samples, one shard for each tar."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardyard_assets.inputs.listing import Input, Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.walking import require_distinct
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.sample_hashes import hash_members
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.formats.tar.stream import samples_in
from shardyard_store.releases.tar_shards import holds_tars


@dataclass(frozen=True)
class SourceSample:
    key: str
    source: str
    members: Mapping[str, bytes]

    def content_hash(self) -> str:
        return hash_members(self.members)[0]


def checked_listing(listing: Listing) -> Listing:
    """Return `listing`, after checking that every file exists and none is listed twice."""
    for each in listing.inputs:
        if each.problem:  # a tar holds many samples, so it must not count as a single reject
            raise SourceError(f"Cannot read {each.source}: {each.problem}. Restore or remove it.")
    # Resolving links is slow on a shared file system, so do it only where size and time match.
    files = [each.file for each in listing.inputs if each.file]
    alike = Counter((file.size, file.changed) for file in files)
    require_distinct(Path(file.path) for file in files if alike[file.size, file.changed] > 1)
    return listing


def parent_tars(source: SplitSource, access: SourceAccess) -> Listing:
    """An input for each shard of the parent, which must hold tars or be a view of tars."""
    listing = access.parent_shards(source)
    if not holds_tars([each.parent.base.shard for each in listing.inputs if each.parent]):
        raise UsageError(
            f"'{source.parent}' holds no tars, since its recipe is `{listing.facts['recipe']}`. In "
            "`from`, name a release of `images` or `tars`, or a view of one."
        )
    return listing


def samples_of(tar: Input, job: ShardJob) -> Iterator[SourceSample]:
    """The samples of a tar, or of a parent's shard."""
    if tar.parent:
        for each in job.samples(tar):
            yield SourceSample(each.key, each.source, dict(each.members))
        return
    with job.open(tar) as file, samples_in(file, tar.source, job.folder) as samples:
        if samples.passed_over:
            job.details["passed_over"] = samples.passed_over
        for key, members in samples:
            yield SourceSample(key, tar.source, members)


def seeded_generator(key: str) -> np.random.Generator:
    """A random generator seeded with the first 8 bytes, big-endian, of the key's SHA-1."""
    digest = hashlib.sha1(key.encode(), usedforsecurity=False).digest()
    return np.random.default_rng(int.from_bytes(digest[:8], "big"))
