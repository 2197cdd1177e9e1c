"""The words by which people name splits."""

import re

_USUAL = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "eval": "val",
    "test": "test",
    "testing": "test",
}


def usual_split(name: str) -> str | None:
    """`train`, `val` or `test`, if `name` is a word for one, perhaps with a year."""
    return _USUAL.get(re.sub(r"[-_]?\d+$", "", name.lower()))
