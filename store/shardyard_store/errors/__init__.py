"""The errors that a user can cause. Each message says what failed, why, and how to fix it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from shardyard_store.errors.messages import displayed


class ShardyardError(Exception):
    """The base of all errors that a user can cause."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(displayed(each) if isinstance(each, str) else each for each in args))


class UsageError(ShardyardError, ValueError):
    """A wrong call, argument or catalog. The command line exits with status 2."""


class SourceError(ShardyardError):
    """A source is missing, unreadable or not what its recipe needs."""


class ChecksumError(SourceError):
    """A source file does not match its expected checksum."""


class StoreError(ShardyardError):
    """A store cannot be read or written, or holds something damaged."""


class MissingError(StoreError):
    """A required file is missing from a store. The argument is the file's path or URL."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} is gone. If its release was collected by `shardyard gc`, use one that "
            "`shardyard status` lists; else `shardyard build` makes it again."
        )


class SampleError(ShardyardError):
    """One sample's bytes were read, but cannot be decoded."""


def nearest_hint(name: str, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the valid name closest to `name`, or lists the valid ones."""
    names = list(valid)
    if close := get_close_matches(name.lower(), [each.lower() for each in names], n=1):
        return f"Did you mean '{next(each for each in names if each.lower() == close[0])}'?"
    if not names:
        return "There are none."
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import inside the block into an error that says which extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("shardyard"):
            raise
        raise UsageError(
            f"{purpose} needs the package '{error.name}', which the extra '{extra}' brings. "
            f"In a clone of Shardyard, run: pip install '.[{extra}]'"
        ) from error
