"""Finding the images that Shardyard 0.1.0 decoded wrongly or refused, for `Recipe.correction`.

Only two kinds of image need decoding again: those that were rejected, and those whose first bytes
allow more than 8 bits.
"""

import os
from collections.abc import Sequence
from functools import partial

from shardyard_assets.inputs.listing import Input
from shardyard_assets.recipes.decoding.corrections import changed_pixels, changed_verdict
from shardyard_assets.recipes.images.encoding import encode_image
from shardyard_assets.recipes.images.params import ImagesParams
from shardyard_store.formats.images.signatures import HEAD_SIZE, may_be_deep
from shardyard_store.io.source_files import unreadable_error
from shardyard_store.releases.shards import ShardRecord


def corrected_image(inputs: Sequence[Input], record: ShardRecord, params: ImagesParams) -> str:
    """Why a shard of the `images` recipe comes out differently, or '' if it does not."""
    reasons = {reject.key: reject.reason for reject in record.rejects}
    # `keep` stores every deep image as a PNG.
    has_deep = params.image_format != "keep" or "png" in record.shard.details["suffixes"]
    for each in (each for each in inputs if not each.problem):
        found = ""
        if reasons.get(each.key, "").startswith(("the image ", "its array ")):
            encode = partial(encode_image, _read(each), params.image_format, params.frame)
            found = changed_verdict(each.source, reasons[each.key], encode)
        elif each.key not in reasons and has_deep and may_be_deep(_read(each, HEAD_SIZE)):
            found = changed_pixels(each.source, _read(each))
        if found:
            return found
    return ""


def _read(item: Input, limit: int | None = None) -> bytes:
    assert item.file
    offset, size = item.span or (0, item.file.size)
    try:
        with open(item.file.path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), min(size, limit or size), offset)
    except OSError as error:
        raise unreadable_error(item.file.path, error) from error
