"""Keeping credentials out of messages, logs and manifests."""

import re

# In Azure's URLs, a plain name before the '@' is the container.
_CONTAINER = r"(?P<container>\b(?:abfss?|az)://[^/\s:@]+@(?![^/\s]*@))"
_LOGIN = re.compile(rf"{_CONTAINER}|://(?:[^/\s]*|[^/\s:@]+:(?!\d+/)[^\s@]*)@")


def without_secrets(text: str) -> str:
    """Remove the user, password and query from every URL or path in `text`."""
    text = _LOGIN.sub(lambda found: found["container"] or "://", text)
    return re.sub(r"(?<=\S)\?[^\s'\"]+", "", text)
