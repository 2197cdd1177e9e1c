"""Reading the images of an `images` or a `tars` release as input for the encoder."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from shardyard_assets.inputs.listing import Listing, ParentShard, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.recipes.images.encoding import framed_pixels
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.posteriors.params import PosteriorsParams
from shardyard_assets.recipes.posteriors.samples import EncoderInput, SampleSource
from shardyard_store.errors import ChecksumError, SampleError, SourceError, UsageError
from shardyard_store.formats.posteriors.record import Caption
from shardyard_store.formats.tar.captions import decode_captions
from shardyard_store.formats.tar.members import decode_label
from shardyard_store.formats.tar.reader import TarSample
from shardyard_store.releases.checked_files import WrongBytesError
from shardyard_store.releases.tar_shards import TarContents, TarShard, holds_tars

_ORIGIN_COLUMNS = [field.name for field in fields(SampleSource)]


def list_images(source: SplitSource, access: SourceAccess) -> Listing:
    """List the parent's shards. The listing's facts name the label and caption members to keep."""
    listing = access.parent_shards(source)
    shards = [each.parent.shard for each in listing.inputs if each.parent]
    if not holds_tars(shards):
        raise UsageError(
            f"'{source.parent}' is made by the recipe '{listing.facts['recipe']}', and holds no "
            "images. In `from`, name a dataset of the recipe `images` or `tars`."
        )
    contents = TarContents.of(listing.facts["tables"], shards)
    annotations = {"members": list(contents.roles.values()), "by_line": contents.captions_by_line}
    return replace(listing, facts={"annotations": annotations, "classes": contents.classes})


def read_images(job: ShardJob, params: PosteriorsParams) -> Iterator[EncoderInput]:
    """Yield the decoded images of the job's parent shards, and reject unusable samples."""
    shape = None
    for parent in (each.parent for each in job.inputs() if each.parent):
        for origin, sample in _parent_samples(parent):
            try:
                decoded = _decode(origin, sample, params, job.summary["annotations"])
            except SampleError as error:
                job.reject(origin.key, origin.source, f"key '{origin.key}': {error}")
                continue
            shape = shape or decoded.values.shape
            if decoded.values.shape != shape:
                raise SourceError("The images differ in size. Set `size` in `params`.")
            yield decoded


def _parent_samples(parent: ParentShard) -> Iterator[tuple[SampleSource, TarSample]]:
    try:
        with TarShard(parent.stored, parent.source, parent.shard).on_disk() as (tar, table):
            table = table.select([name for name in _ORIGIN_COLUMNS if name in table.schema.names])
            for row, origin in enumerate(table.to_pylist()):
                yield SampleSource(**origin), tar.sample(row)
    except WrongBytesError as error:
        raise ChecksumError(
            f"{error.problem}, so it is not what the release in `from` recorded. Put it back, or "
            "verify and build that dataset again."
        ) from None


def _decode(
    origin: SampleSource,
    sample: TarSample,
    params: PosteriorsParams,
    annotations: Mapping[str, Any],
) -> EncoderInput:
    image = sample.get(sample.image_name()) or b""
    captions, label = None, None
    for suffix in annotations["members"]:
        member = sample.get(suffix) or b""
        try:
            if suffix == "txt":
                captions = _captions(member, annotations["by_line"])
            else:
                label = decode_label(member)
        except ValueError:
            raise SampleError(f"its '{suffix}' is missing, empty or malformed") from None
    pixels = framed_pixels(image, params.frame, sample.decode_options)
    values = pixels.transpose(2, 0, 1).astype(np.float32, order="C") / 127.5 - 1
    return EncoderInput(origin, values, captions, label)


def _captions(member: bytes, by_line: bool) -> tuple[Caption, ...]:
    texts = decode_captions(member, by_line)
    if not "".join(texts).strip():
        raise ValueError("there is no caption")
    return tuple(map(Caption, texts))
