"""Finding the images of a tar that Shardyard 0.1.0 decoded wrongly or refused."""

from functools import partial

from shardyard_assets.inputs.listing import Input
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.unpacking import PendingError
from shardyard_assets.recipes.decoding.corrections import changed_pixels, changed_verdict
from shardyard_store.formats.images.decoding import decode_image
from shardyard_store.formats.images.signatures import HEAD_SIZE, may_be_deep
from shardyard_store.formats.tar.members import find_image
from shardyard_store.formats.tar.stream import open_tar
from shardyard_store.releases.shards import ShardRecord

_MAY_BE_DEEP = frozenset({"png", "tif", "tiff", "ppm", "jp2"})
_OF_THE_IMAGE = ("the image ", "it has no image member")


def corrected_member(
    tar: Input, record: ShardRecord, access: SourceAccess, *, prefixed: bool
) -> str:
    """Why a shard of the `tars` recipe comes out differently, or '' if it does not.

    The loader decodes the tar's own bytes, so it is right either way. But the shard must change, so
    that the build warns of guesses, and datasets that are made from it follow.
    """
    reasons = {r.key: r.reason.partition("': ")[2] for r in record.rejects}
    has_deep = _MAY_BE_DEEP.intersection(record.shard.details["suffixes"])
    if not has_deep and not any(each.startswith(_OF_THE_IMAGE) for each in reasons.values()):
        return ""
    if not (file := tar.file or access.downloads.local(tar.digest)):
        raise PendingError("it must be downloaded, to check that its images were decoded rightly")
    with open_tar(file.path, shown_as=tar.source) as samples:
        for sample in map(samples.sample, range(len(samples))):
            if (suffix := find_image(sample.names())) is None or suffix.endswith("npy"):
                continue
            name, found = f"{sample.key}.{suffix}", ""
            reason = reasons.get(f"{tar.source}/{sample.key}" if prefixed else sample.key)
            if reason is None:
                if has_deep and may_be_deep(sample.head(suffix, HEAD_SIZE)):
                    found = changed_pixels(name, sample.get(suffix) or b"")
            elif reason.startswith(_OF_THE_IMAGE):
                decode = partial(decode_image, sample.get(suffix) or b"")
                found = changed_verdict(name, reason, decode)
            if found:
                return found
    return ""
