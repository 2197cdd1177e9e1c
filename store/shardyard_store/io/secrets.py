"""Keeping credentials out of messages, logs and manifests."""

import re


def without_secrets(text: str) -> str:
    """`text` with no user, password or query in any URL or path."""
    return re.sub(
        r"(?<=\S)\?[^\s'\"]+", "", re.sub(r"://([^/\s]*|[^/\s:@]+:(?!\d+/)[^\s@]*)@", "://", text)
    )
