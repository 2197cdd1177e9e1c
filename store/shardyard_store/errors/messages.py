"""The text of messages, in which a file name or a key must not pass for a line of our own.

A plain string is always one line. Errors, the log and the terminal all pass it through `one_line`,
which escapes its line breaks and terminal codes. Only `Lines` spans several lines.
"""

import logging
import re
from typing import Self

# Control codes, line separators, bidirectional marks and lone surrogates.
_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


class Lines(str):
    """Text whose line breaks are intended. Any other control character is escaped.

    Adding a plain string on either side keeps the lines. An f-string gives a plain string.
    Call the class itself only to restore text that `as_lines` made, such as a stored message.
    """

    def __new__(cls, text: str) -> Self:
        return super().__new__(cls, "\n".join(map(one_line, text.split("\n"))))

    def __str__(self) -> Self:
        return self

    def __add__(self, other: str) -> "Lines":
        return Lines(f"{self}{displayed(other)}")

    def __radd__(self, other: str) -> "Lines":
        return Lines(f"{displayed(other)}{self}")


def one_line(text: str, max_length: int | None = None) -> str:
    """Escape the characters that a terminal or browser would act on, and cut to `max_length`."""
    is_cut = max_length is not None and len(text) > max_length
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text[:max_length]) + "..." * is_cut


def displayed(text: str) -> str:
    """Text as it may be shown: `Lines` as they are, and any other string as one line."""
    return text if isinstance(text, Lines) else one_line(text)


def as_lines(*parts: str, indent: str = "") -> Lines:
    """Start a line for each part. Only a part that is `Lines` itself can take several."""
    lines = (line for part in parts for line in displayed(part).split("\n"))
    return Lines("\n".join(indent + line for line in lines))


def quoted(text: str) -> Lines:
    """Keep the lines of text from elsewhere, such as a traceback, behind a bar that marks them."""
    return as_lines(*text.expandtabs(4).split("\n"), indent="  | ")


def _escape_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (safe := displayed(message)) != message:
        record.msg, record.args = safe, ()
    return True


logging.getLogger("shardyard").addFilter(_escape_record)
