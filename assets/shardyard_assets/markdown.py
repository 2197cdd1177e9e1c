"""Users' text in the Markdown that Dagster shows."""

import re


def as_markdown(text: str) -> str:
    """Markdown that shows `text` as it is, whatever the file names in it hold."""
    escaped = re.sub(r"[\\`*_\[\]<>&|~#!$]", r"\\\g<0>", text)
    return "  \n".join(line.strip() for line in escaped.splitlines())
