"""Reading the images of an `images` or a `tars` release, or of a view of one, for the encoder."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shardyard_assets.inputs.listing import Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.recipes.decoding.pixels import crop_corner, framed
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.model_step.batches import reject
from shardyard_assets.recipes.model_step.earlier import EarlierShard
from shardyard_assets.recipes.model_step.samples import SampleSource, Values
from shardyard_assets.recipes.model_step.stored_members import MemberDigests, fetch_image
from shardyard_assets.recipes.posteriors.params import PosteriorsParams
from shardyard_assets.recipes.posteriors.samples import EncoderInput
from shardyard_assets.recipes.sample_hashes import MEDIA_HASH
from shardyard_assets.recipes.tar_inputs import parent_tars
from shardyard_store.errors import SampleError
from shardyard_store.formats.images.buckets import nearest_buckets
from shardyard_store.formats.images.decoding import Pixels
from shardyard_store.formats.posteriors.record import Caption
from shardyard_store.formats.tar.captions import decode_captions
from shardyard_store.formats.tar.members import decode_label
from shardyard_store.releases.released_shards import Sample, read_verified
from shardyard_store.releases.tar_shards import TarContents
from shardyard_store.releases.views import ROLE_MEMBERS


def list_images(source: SplitSource, access: SourceAccess) -> Listing:
    """List the parent's shards. The listing's facts name the label and caption members to keep."""
    listing = parent_tars(source, access)
    shards = [each.parent.base.shard for each in listing.inputs if each.parent]
    contents = TarContents.of(listing.facts["tables"], shards)
    replaced = access.release(str(source.parent)).manifest.view_columns
    roles = contents.roles | {role: each for role, each in ROLE_MEMBERS.items() if role in replaced}
    annotations = {"members": list(roles.values()), "by_line": contents.captions_by_line}
    return replace(listing, facts={"annotations": annotations, "classes": contents.classes})


def read_images(job: ShardJob, params: PosteriorsParams, reading: bool) -> Iterator[EncoderInput]:
    """Yield the images of the job's parent shards, and reject those with unusable annotations."""
    for item in job.inputs():
        assert item.parent
        samples = job.samples(item) if reading else None
        digests = MemberDigests(item.parent)
        for row, key in enumerate(digests.keys):
            if samples is None:
                yield EncoderInput(SampleSource(key, "", ""), digests.image(row), lambda: dict)
                continue
            sample = samples[row]
            try:
                captions, label = _annotations(sample, job.summary["annotations"])
            except SampleError as error:
                reject(job, key, sample.source, error)
                continue
            media = sample.columns.get(MEDIA_HASH) or ""
            origin = SampleSource(key, sample.source, sample.content_hash, media)
            fetch = partial(_fetch, sample, params)
            yield EncoderInput(origin, digests.image(row), fetch, captions, label)


def earlier_digests(shard: EarlierShard) -> list[str]:
    """The digests of the images of an earlier shard. Only its parent knows how they were stored."""
    keys = shard.own.stored_table(read_verified)["key"].to_pylist()
    assert shard.parent
    digests = MemberDigests(shard.parent)
    rows = {key: row for row, key in enumerate(digests.keys)}
    return [digests.image(rows[key]) for key in keys]


def _fetch(sample: Sample, params: PosteriorsParams) -> Callable[[], Values]:
    decode = fetch_image(sample)
    return lambda: _encoder_input(decode(), params)


def _encoder_input(pixels: Pixels, params: PosteriorsParams) -> Values:
    frame, placement = params.frame, {}
    if params.buckets:
        bucket = int(nearest_buckets(pixels.shape[0], pixels.shape[1], params.buckets))
        frame = params.buckets[bucket]
        placement = {
            "bucket": bucket,
            "original_size": np.array(pixels.shape[:2], np.int64),
            "crop_top_left": np.array(crop_corner(pixels, *frame), np.int64),
        }
    values = framed(pixels, frame).transpose(2, 0, 1).astype(np.float32, order="C") / 127.5 - 1
    return {"values": values, **placement}


def _annotations(
    sample: Sample, annotations: Mapping[str, Any]
) -> tuple[tuple[Caption, ...] | None, Any]:
    captions, label = None, None
    for suffix in annotations["members"]:
        member = sample.members.get(suffix) or b""
        try:
            if suffix == "txt":
                by_line = annotations["by_line"] and "text" not in sample.replaced
                captions = _captions(member, by_line)
            else:
                label = decode_label(member)
        except ValueError:
            raise SampleError(f"its '{suffix}' is missing, empty or malformed") from None
    return captions, label


def _captions(member: bytes, by_line: bool) -> tuple[Caption, ...]:
    texts = decode_captions(member, by_line)
    if not "".join(texts).strip():
        raise ValueError("there is no caption")
    return tuple(map(Caption, texts))
