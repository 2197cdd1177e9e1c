"""Text files as editors and spreadsheets save them."""

import codecs
import re

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_UTF8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")


def decode_text(data: bytes) -> str:
    """Decode by the byte-order mark, else as UTF-8, else as Windows-1252.

    Raises ValueError, with a cause fit to follow a file's name, where that would be a guess.
    """
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            try:
                return data.decode(encoding)
            except UnicodeDecodeError as error:
                raise ValueError(f"it is damaged at byte {error.start}") from error
    if b"\0" in data:
        raise ValueError("it is not text, or is UTF-16 with no byte-order mark; save it as UTF-8")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    # Western text has a lone accent here and there. Long runs of them are some other alphabet.
    if not _UTF8_LETTER.search(data) and not re.search(rb"[\xc0-\xff]{4}", data):
        try:
            return data.decode("cp1252")
        except UnicodeDecodeError:
            pass
    raise ValueError(f"line {line} is not UTF-8, and its encoding is unclear; save it as UTF-8")
