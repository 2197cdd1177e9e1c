"""Keeping credentials out of messages, logs and manifests."""

import re


def without_secrets(text: str) -> str:
    """Remove the user, password and query from every URL or path in `text`."""
    return re.sub(
        r"(?<=\S)\?[^\s'\"]+", "", re.sub(r"://([^/\s]*|[^/\s:@]+:(?!\d+/)[^\s@]*)@", "://", text)
    )
