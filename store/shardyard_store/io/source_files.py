"""Reading the user's source files and folders, with failures reported as SourceError."""

import os
from pathlib import Path

from shardyard_store.errors import SourceError


def unreadable_error(path: str | Path, error: OSError) -> SourceError:
    return SourceError(f"Cannot read {path}: {error.strerror or error}.")


def list_folder(folder: Path) -> list[str]:
    """List a folder's names in order, without hidden ones. A missing folder counts as empty."""
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise unreadable_error(folder, error) from error
