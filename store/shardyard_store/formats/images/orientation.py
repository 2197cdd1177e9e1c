"""The EXIF orientation, which XMP may also give."""

from collections.abc import Mapping

from PIL import ExifTags, Image

UPRIGHT = 1
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def orientation_of(image: Image.Image) -> int:
    """The image's orientation, from 1 to 8."""
    try:
        found = image.getexif().get(ExifTags.Base.Orientation)
        return int(found) if found in _TRANSPOSES else UPRIGHT
    except Exception:  # damaged metadata is no reason to lose good pixels
        return UPRIGHT


def orientation_in(blocks: Mapping[str, bytes | str]) -> int:
    """The orientation in blocks of metadata, which are named as in Pillow's `Image.info`."""
    for name in sorted(blocks, key=lambda name: name == "xmp"):
        holder = Image.new("L", (1, 1))
        holder.info[name] = blocks[name]
        if (found := orientation_of(holder)) != UPRIGHT:
            return found
    return UPRIGHT


def exif_with(orientation: int) -> bytes:
    """An EXIF block that holds only an orientation."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TRANSPOSES[orientation]) if orientation in _TRANSPOSES else image
