"""The limit on an image's size, which keeps a small file from filling the memory."""

from PIL import Image

from shardyard_store.errors import SampleError


def pixel_limit() -> int | None:
    """The maximum number of pixels in an image, which is where Pillow starts to refuse them."""
    return None if Image.MAX_IMAGE_PIXELS is None else 2 * Image.MAX_IMAGE_PIXELS


def require_within_limit(height: int, width: int) -> None:
    half = Image.MAX_IMAGE_PIXELS  # every JPEG passes here, so this saves a call
    if half and height * width > 2 * half:
        raise too_large(f"the image of {width}x{height}")


def too_large(what: str) -> SampleError:
    return SampleError(
        f"{what} has more than the limit of {pixel_limit():,} pixels, "
        "which is twice PIL.Image.MAX_IMAGE_PIXELS"
    )
