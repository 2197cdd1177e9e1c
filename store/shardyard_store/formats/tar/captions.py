"""A sample's captions as one `txt` member: a line each, as CLIP_benchmark reads them."""

from collections.abc import Iterable


def encode_captions(captions: Iterable[str]) -> bytes:
    """A line break inside a caption becomes a backslash and `n`, so that it stays one caption."""
    return "\n".join(map(one_line, captions)).encode()


def one_line(caption: str) -> str:
    """The caption as it is stored. Line breaks at its ends are dropped; spaces stay."""
    lines = caption.splitlines()
    while lines and not lines[-1].strip():
        lines.pop()
    while lines and not lines[0].strip():
        del lines[0]
    return "\\n".join(lines)


def decode_captions(member: bytes) -> list[str]:
    return member.decode().splitlines()
