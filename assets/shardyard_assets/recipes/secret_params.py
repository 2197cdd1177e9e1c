"""Keeping credentials in a recipe's `params` out of the store and the UI.

Secrets are recognised by name and value, not by whether they came from a `${VAR}`. Equal parameters
then give equal versions, however they were written.
"""

import re
from typing import Any

from shardyard_store.hashing import hash_json
from shardyard_store.io.secrets import without_secrets

_SECRET_NAME = re.compile(
    r"(token|secret|password|passwd|credentials?|auth|authorization"
    r"|(api|access|account|private|secret)[-_]?key)$",
    re.IGNORECASE,
)
_BEFORE_HOST = re.compile(r"://[^/\s]*@")


def with_secrets_hashed(value: Any, is_secret: bool = False) -> Any:
    """Replace each secret string by its hash, so that changing it still makes shards stale."""
    if isinstance(value, dict):
        return {
            name: with_secrets_hashed(each, is_secret or bool(_SECRET_NAME.search(name)))
            for name, each in value.items()
        }
    if isinstance(value, list):
        return [with_secrets_hashed(each, is_secret) for each in value]
    if isinstance(value, str) and (is_secret or _is_url_with_login(value)):
        return f"(hidden, {hash_json(value)[:16]})"
    return value


def _is_url_with_login(text: str) -> bool:
    """Whether a URL has a login. Azure's `CONTAINER@` counts, as stored versions depend on it."""
    return "://" in text and (without_secrets(text) != text or bool(_BEFORE_HOST.search(text)))
