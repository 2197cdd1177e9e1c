"""Telling a file's format from its first bytes."""

import re

from shardyard_store.io import lfs

HEAD_SIZE = 1024
"""The number of bytes that the functions here need."""

_CONVERT = "which cannot be read; convert it to PNG or JPEG"
_UNREADABLE = {
    rb"....ftyp(?:hei[cxms]|hev[cxms]|mif[12]|msf1)": f"HEIC or HEIF, {_CONVERT}",
    rb"....ftypcrx |II\*\0....CR\x02|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD": f"camera raw, {_CONVERT}",
    rb"....(?:ftyp|moov|mdat)|\x1aE\xdf\xa3|RIFF....AVI ": "a video, not a picture",
    rb"v/1\x01": f"OpenEXR, {_CONVERT}",
    rb"#\?(?:RADIANCE|RGBE)": f"Radiance HDR, {_CONVERT}",
    rb"II\xbc": f"JPEG XR, {_CONVERT}",
    rb"\xff\x10\xff\x50|\0\0\0\x0cJXS ": f"JPEG XS, {_CONVERT}",
    rb"BPG\xfb": f"BPG, {_CONVERT}",
    rb"FLIF": f"FLIF, {_CONVERT}",
    rb"gimp xcf": f"GIMP's XCF, {_CONVERT}",
    rb"SIMPLE  =": f"FITS, {_CONVERT}",
    rb"\xabKTX ": f"a KTX texture, {_CONVERT}",
    rb".{128}DICM": f"DICOM, {_CONVERT}",
    rb"%PDF-": f"a PDF, {_CONVERT}",
    rb"%!PS|\xc5\xd0\xd3\xc6": f"PostScript, {_CONVERT}",
    rb"\x89PNG\r\n\x1a\n....CgBI": f"Apple's CgBI variant of PNG, {_CONVERT}",
    rb"(?i:(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*)?<(?:!doctype html|html|head|body))": (
        "an HTML page, as a failed download leaves; download it again"
    ),
    rb"(?:\xef\xbb\xbf)?\s*(?=<).*?<svg[\s>]": f"SVG, {_CONVERT}",
    rb"PK\x03\x04": "a zip archive, not a picture",
    rb"\x1f\x8b\x08": "compressed with gzip; unpack it",
}
RAW_IN_TIFF = f"the image is camera raw, such as DNG or NEF, {_CONVERT}"


def image_format(data: bytes) -> str | None:
    """Detect `jpg`, `png` or `webp` from the first bytes. Returns None for anything else."""
    if data[:3] == b"\xff\xd8\xff":
        return "jpg"
    if data[:8] == b"\x89PNG\r\n\x1a\n":
        return "png"
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "webp"
    return None


def is_tiff(data: bytes) -> bool:
    return data.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))


def is_avif(data: bytes) -> bool:
    brands = data[8 : min(int.from_bytes(data[:4]), HEAD_SIZE)]
    return data[4:8] == b"ftyp" and (b"avif" in brands or b"avis" in brands)


def is_jpeg_xl(data: bytes) -> bool:
    return data.startswith((b"\xff\x0a", b"\0\0\0\x0cJXL "))


def is_jpeg_2000(data: bytes) -> bool:
    return data.startswith((b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  "))


def is_netpbm(data: bytes) -> bool:
    return data.startswith((b"P2", b"P3", b"P5", b"P6", b"Pf"))


def is_16_bit_png(data: bytes) -> bool:
    return image_format(data) == "png" and data[24:25] == b"\x10"


def may_be_deep(data: bytes) -> bool:
    """Whether the format lets these first bytes start an image of more than 8 bits."""
    return is_16_bit_png(data) or is_tiff(data) or is_jpeg_2000(data) or is_netpbm(data)


def unreadable_reason(data: bytes) -> str | None:
    """Name what the file is, if its first bytes show a format that cannot be decoded."""
    if lfs.is_pointer(head := data[:HEAD_SIZE]):
        return f"the image is {lfs.POINTER}"
    if is_avif(head):  # it names HEIF's brands too
        return None
    for pattern, what in _UNREADABLE.items():
        if re.match(pattern, head, re.DOTALL):
            return f"the image is {what}"
    return None
