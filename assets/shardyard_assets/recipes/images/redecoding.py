"""Finding the images that Shardyard 0.1.0 decoded wrongly or refused, for `Recipe.correction`.

Only two kinds of image need decoding again: those that were rejected, and those whose first bytes
allow more than 8 bits. Each function returns the reason that a plan shows, or ''.
"""

import io
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from PIL import Image

from shardyard_assets.inputs.listing import Input
from shardyard_assets.recipes.images.encoding import encode_image
from shardyard_assets.recipes.images.params import ImagesParams
from shardyard_store.errors import SampleError
from shardyard_store.formats.images.any_format import DEFAULT_OPTIONS, Pixels, decode_any
from shardyard_store.formats.images.signatures import HEAD_SIZE, is_tiff, may_be_deep
from shardyard_store.formats.images.stored_values import Tiff
from shardyard_store.io.source_files import unreadable_error
from shardyard_store.releases.shards import ShardRecord

_DAMAGED = "the image is truncated or corrupt"


def corrected_image(inputs: Sequence[Input], record: ShardRecord, params: ImagesParams) -> str:
    """Check one shard of the `images` recipe."""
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


def changed_verdict(name: str, reason: str, check: Callable[[], object]) -> str:
    """Run `check` on an image that was rejected for `reason`."""
    try:
        check()
    except SampleError as error:
        is_same = str(error) == reason or str(error).startswith(_DAMAGED)
        return "" if is_same else f"the reason for rejecting {name} is corrected"
    return f"{name} was rejected, and can be read"


def changed_pixels(name: str, data: bytes) -> str:
    """Decode an image that was accepted, and may be deep."""
    with suppress(Exception):  # `decode_any` deals with it
        if is_tiff(data) and not Tiff.of(data).is_deep:
            return ""
    try:
        decoded = decode_any(data, DEFAULT_OPTIONS, exif=False)
    except SampleError:
        return f"{name} was misread, and is rejected"
    is_rescaled = decoded.assumed_max not in (None, 0xFFFF)
    if is_rescaled or not np.array_equal(decoded.pixels, _top_byte(data)):
        return f"the pixels of {name} are corrected"
    return ""


def _top_byte(data: bytes) -> Pixels:
    """The pixels that version 0.1.0 gave: it took every integer for one of 16 bits."""
    image: Image.Image = Image.open(io.BytesIO(data))
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    image.info.pop("transparency", None)
    return np.asarray(image.convert("RGB"))


def _read(item: Input, limit: int | None = None) -> bytes:
    assert item.file
    offset, size = item.span or (0, item.file.size)
    try:
        with open(item.file.path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), min(size, limit or size), offset)
    except OSError as error:
        raise unreadable_error(item.file.path, error) from error
