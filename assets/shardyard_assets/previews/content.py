"""What a preview holds. All text is plain: the terminal and Dagster each escape it themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from PIL import Image


@dataclass(frozen=True)
class Section:
    """A titled table, some lines of notes, or both."""

    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    text_columns: int = 1
    """How many leading columns hold text and align left. The others hold numbers."""
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Drawing:
    """A picture of some samples of one split, and how to load such samples."""

    picture: Image.Image | None
    table: Section
    """The picture's content as text."""
    dataset_class: str | None = None
    """The name of the class in `shardyard_loaders` that reads the release, if there is one."""
    arguments: Mapping[str, object] = field(default_factory=dict)
    """Keyword arguments that `dataset_class` needs for this release."""


@dataclass(frozen=True)
class Preview:
    drawing: Drawing | None
    facts: Sequence[Section]
    code: str | None
    """Python code that loads the release."""
    problems: Sequence[str]
    """For each part that is missing, the reason."""
