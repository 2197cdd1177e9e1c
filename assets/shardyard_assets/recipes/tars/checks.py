"""The checks that a sample of an existing tar must pass to enter a release."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from shardyard_store.errors import SampleError
from shardyard_store.formats.images.any_format import Decoded, DecodeOptions, decode_any
from shardyard_store.formats.images.decoding import EncodedImage
from shardyard_store.formats.npy import decode_npy
from shardyard_store.formats.tar.index import IMAGE_SUFFIXES, TarIndex, explain_no_image
from shardyard_store.formats.tar.members import find_image

ANY_IMAGE = "image"


class CheckedImage(NamedTuple):
    shape: tuple[int, ...] = ()
    """The decoded image's shape; empty if no image was decoded."""
    assumed_max: int | None = None


def usual_members(index: TarIndex) -> list[str]:
    """Which of image, `cls` and `txt` are present in at least half of the tar's samples."""
    counts: Counter[str] = Counter()
    for row in range(len(index)):
        counts.update({ANY_IMAGE if s in IMAGE_SUFFIXES else s for s in index.members(row)})
    return [name for name in (ANY_IMAGE, "cls", "txt") if 2 * counts[name] >= len(index)]


def check_sample(
    members: Mapping[str, bytes], required: Collection[str], decoding: DecodeOptions | None
) -> CheckedImage:
    """Raise SampleError if a required member is missing, or `Images` could not decode one.

    With `decoding` None, nothing is decoded.
    """
    image = find_image(members)
    for name in required:
        if name == ANY_IMAGE and not image and name not in members:
            raise SampleError(f"it has {explain_no_image(members)}")
        if name != ANY_IMAGE and name not in members:
            raise SampleError(f"its '{name}' is missing (`members` in `params` says what must be)")
    checked = CheckedImage()
    if not decoding:
        return checked
    if image and image.endswith("npy"):
        checked = CheckedImage(decode_npy(members[image]).shape)
    elif image:
        pixels = EncodedImage(members[image]).decode_ordinary()
        decoded = decode_any(members[image], decoding) if pixels is None else Decoded(pixels)
        checked = CheckedImage(decoded.pixels.shape, decoded.assumed_max)
    try:
        int(members.get("cls", b"0"))
    except ValueError:
        raise SampleError(f"its 'cls' is no whole number: {members['cls'][:40]!r}") from None
    try:
        members.get("txt", b"").decode()
    except ValueError as error:
        raise SampleError(f"its 'txt' is not UTF-8 ({error})") from None
    return checked
