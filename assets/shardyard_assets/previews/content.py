"""What a preview holds. All text is plain; the terminal and Dagster each escape it their way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from PIL import Image


@dataclass(frozen=True)
class Section:
    """A table, lines of text after it, or both."""

    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    left: int = 1
    """How many of its first columns hold words. The others hold numbers."""
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Drawn:
    """What a recipe's `draw(sampler)` makes of one split."""

    picture: Image.Image | None
    shown: Section
    """What is in the picture, as text."""
    reader: str | None = None
    """The loaders' dataset class that reads it."""
    arguments: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Preview:
    drawn: Drawn | None
    facts: Sequence[Section]
    code: str | None
    """The Python that loads the release."""
    problems: Sequence[str]
    """Why a part is missing."""
