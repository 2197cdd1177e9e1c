"""Recognising Git LFS pointers, which a clone made without Git LFS holds in place of its files."""

import os
import re

from shardyard_store.errors import SourceError

POINTER = "a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"
"""What a pointer is, worded to follow "is"."""

_START = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\noid sha256:")
_SIZES = range(120, 150)
"""A pointer has three lines, and only the digits of the size and the line ends vary in length."""


def is_pointer(data: bytes) -> bool:
    return bool(_START.match(data))


def is_pointer_file(path: str | os.PathLike[str], size: int | None = None) -> bool:
    """Whether a local file is a pointer. It is opened only if it has a pointer's size."""
    try:
        if (os.stat(path).st_size if size is None else size) not in _SIZES:
            return False
        with open(path, "rb") as file:
            return is_pointer(file.read())
    except OSError:
        return False  # whoever reads the file reports this


def refuse_pointer(path: str | os.PathLike[str], size: int | None = None) -> None:
    if is_pointer_file(path, size):
        raise SourceError(f"{path} is {POINTER}.")
