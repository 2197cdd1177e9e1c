"""Captions in a `txt` member: one for each line, which is how CLIP_benchmark reads them."""

from collections.abc import Iterable


def encode_captions(captions: Iterable[str]) -> bytes:
    """Join captions into the content of a `txt` member."""
    return "\n".join(map(one_line, captions)).encode()


def one_line(caption: str) -> str:
    """Return a caption as it is stored, so that it reads back as a single caption.

    Blank lines at its start and end are dropped, but spaces are kept. Every other line break
    becomes a backslash and `n`.
    """
    lines = caption.splitlines()
    while lines and not lines[-1].strip():
        lines.pop()
    while lines and not lines[0].strip():
        del lines[0]
    return "\\n".join(lines)


def decode_captions(member: bytes, by_line: bool = True) -> list[str]:
    """Return the captions in a `txt` member. Raises ValueError if it is not UTF-8.

    In a tar written by another tool, the lines may be paragraphs of one caption. Without
    `by_line`, the whole text is therefore returned as a single caption.
    """
    text = member.decode().removeprefix("\ufeff")
    return text.splitlines() if by_line else [text.rstrip("\r\n")]
