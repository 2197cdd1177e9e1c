"""The checks that a sample of an existing tar must pass to enter a release."""

from collections import Counter
from collections.abc import Collection, Mapping

from shardyard_store.errors import SampleError
from shardyard_store.formats.images.decoding import decode_image
from shardyard_store.formats.npy import decode_npy
from shardyard_store.formats.tar.index import IMAGE_SUFFIXES, TarIndex, explain_no_image
from shardyard_store.formats.tar.members import find_image

ANY_IMAGE = "image"


def usual_members(index: TarIndex) -> list[str]:
    """Which of image, `cls` and `txt` are present in at least half of the tar's samples."""
    counts: Counter[str] = Counter()
    for row in range(len(index)):
        counts.update({ANY_IMAGE if s in IMAGE_SUFFIXES else s for s in index.members(row)})
    return [name for name in (ANY_IMAGE, "cls", "txt") if 2 * counts[name] >= len(index)]


def check_sample(
    members: Mapping[str, bytes], required: Collection[str], *, decode: bool
) -> tuple[int, ...]:
    """Raise SampleError if a required member is missing, or `Images` could not decode one.

    Returns the shape of the image, or () if none was decoded.
    """
    image = find_image(members)
    for name in required:
        if name == ANY_IMAGE and not image and name not in members:
            raise SampleError(f"it has {explain_no_image(members)}")
        if name != ANY_IMAGE and name not in members:
            raise SampleError(f"its '{name}' is missing (`members` in `params` says what must be)")
    if not decode:
        return ()
    shape: tuple[int, ...] = ()
    if image:
        shape = (decode_npy if image.endswith("npy") else decode_image)(members[image]).shape
    try:
        int(members.get("cls", b"0"))
    except ValueError:
        raise SampleError(f"its 'cls' is no whole number: {members['cls'][:40]!r}") from None
    try:
        members.get("txt", b"").decode()
    except ValueError as error:
        raise SampleError(f"its 'txt' is not UTF-8 ({error})") from None
    return shape
