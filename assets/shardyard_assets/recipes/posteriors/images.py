"""The images of a shard of an `images` or a `tars` release."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from inspect import signature
from typing import Any

import numpy as np

from shardyard_assets.inputs.listing import Listing, ParentShard, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.recipes.images.encoding import framed_pixels
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.posteriors.params import PosteriorsParams
from shardyard_assets.recipes.posteriors.samples import SampleSource, Unencoded
from shardyard_store.errors import ChecksumError, SampleError, SourceError, UsageError
from shardyard_store.formats.npy import decode_npy
from shardyard_store.formats.posteriors.record import Caption
from shardyard_store.formats.tar.captions import decode_captions
from shardyard_store.formats.tar.index import IMAGE_SUFFIXES, INDEX_FILE, TarIndex, explain_no_image
from shardyard_store.io.arrow import map_table
from shardyard_store.releases.checked_files import WrongBytesError
from shardyard_store.releases.shards import SAMPLE_TABLE
from shardyard_store.releases.tar_location import find_tar

_ORIGIN = list(signature(SampleSource).parameters)
_MEMBERS_OF_TASK = {"classification": ["cls"], "multilabel": ["npy"], "retrieval": ["txt"]}


def list_pictures(source: SplitSource, access: SourceAccess) -> Listing:
    """The facts say which members beside the image are kept."""
    listing = access.parent_shards(source)
    shards = [each.parent.shard for each in listing.inputs if each.parent]
    if not all(INDEX_FILE in shard.files for shard in shards):
        raise UsageError(
            f"'{source.parent}' is made by the recipe '{listing.facts['recipe']}', and holds no "
            "images. In `from`, name a dataset of the recipe `images` or `tars`."
        )
    tables = listing.facts["tables"]
    if "task" in tables:
        members = _MEMBERS_OF_TASK.get(tables["task"], [])
    else:
        found = {suffix for shard in shards for suffix in shard.details.get("suffixes", ())}
        members = [suffix for suffix in ("cls", "txt") if suffix in found]
    kept = {"members": members, "by_line": "task" in tables}
    return replace(listing, facts={"annotations": kept, "classes": tables.get("classes", [])})


def read_pictures(job: ShardJob, params: PosteriorsParams) -> Iterator[Unencoded]:
    first = None
    for parent in (each.parent for each in job.inputs() if each.parent):
        for origin, members in _samples(parent):
            try:
                sample = _unencoded(origin, members, params, job.summary["annotations"])
            except SampleError as error:
                job.reject(origin.key, origin.source, f"key '{origin.key}': {error}")
                continue
            first = first or sample
            if sample.values.shape != first.values.shape:
                raise SourceError("The images differ in size. Set `size` in `params`.")
            yield sample


def _samples(parent: ParentShard) -> Iterator[tuple[SampleSource, dict[str, bytes]]]:
    try:
        with (
            parent.on_disk(INDEX_FILE) as index_file,
            parent.on_disk(SAMPLE_TABLE) as table_file,
            find_tar(parent.stored, parent.source, parent.shard).on_disk() as tar_file,
            open(tar_file, "rb") as tar,
        ):
            index, table = TarIndex(map_table(index_file)), map_table(table_file)
            table = table.select([name for name in _ORIGIN if name in table.schema.names])
            for row, origin in enumerate(table.to_pylist()):
                members = {}
                for suffix, member in index.members(row).items():
                    offset, size = index.span(member)
                    tar.seek(offset)
                    members[suffix] = tar.read(size)
                yield SampleSource(**origin), members
    except WrongBytesError as error:
        raise ChecksumError(
            f"{error.fault}, so it is not what the release in `from` recorded. Put it back, or "
            "verify and build that dataset again."
        ) from None


def _unencoded(
    origin: SampleSource,
    members: Mapping[str, bytes],
    params: PosteriorsParams,
    kept: Mapping[str, Any],
) -> Unencoded:
    image = next((suffix for suffix in IMAGE_SUFFIXES if suffix in members), None)
    if image is None:
        raise SampleError(f"it has {explain_no_image(members)}")
    captions, label = None, None
    for suffix in kept["members"]:
        try:
            if suffix == "txt":
                captions = _captions(members[suffix], kept["by_line"])
            else:
                label = int(members[suffix]) if suffix == "cls" else decode_npy(members[suffix])
        except (KeyError, ValueError):
            raise SampleError(f"its '{suffix}' is missing, empty or malformed") from None
    pixels = framed_pixels(members[image], params.frame)
    values = pixels.transpose(2, 0, 1).astype(np.float32, order="C") / 127.5 - 1
    return Unencoded(origin, values, captions, label)


def _captions(member: bytes, by_line: bool) -> tuple[Caption, ...]:
    """In somebody else's tar, the lines may be paragraphs of one caption."""
    texts = decode_captions(member) if by_line else [member.decode("utf-8-sig").rstrip("\r\n")]
    if not "".join(texts).strip():
        raise ValueError("there is no caption")
    return tuple(map(Caption, texts))
