"""What a source module is asked to list."""

from dataclasses import dataclass
from pathlib import Path

from shardyard_assets.source_access import SourceAccess


@dataclass(frozen=True)
class Request:
    split: str
    path: Path
    access: SourceAccess
    image_folder: Path | None = None
    """Where the files that a caption file names lie, if the user has said."""
