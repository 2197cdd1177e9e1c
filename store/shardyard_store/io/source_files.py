"""Reading files and folders that are the user's, so that a failure is a SourceError."""

import os
from pathlib import Path

from shardyard_store.errors import SourceError


def unreadable_error(path: str | Path, error: OSError) -> SourceError:
    return SourceError(f"Cannot read {path}: {error.strerror or error}.")


def list_folder(folder: Path) -> list[str]:
    """The names that are not hidden, sorted. Nothing, if there is no such folder."""
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise unreadable_error(folder, error) from error
