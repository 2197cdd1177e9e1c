"""A sample on its way to a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Values = dict[str, Any]
"""One sample's inputs, or its results, by name."""


@dataclass(frozen=True)
class SampleSource:
    """Where a sample came from, as the sample table records it."""

    key: str
    source: str
    content_hash: str
    media_hash: str = ""
    """A hash of the content alone, for sources where equal content has different bytes."""


@dataclass(frozen=True)
class ModelInput:
    origin: SampleSource
    digest: str
    """A hash of all that the model gets of this sample, besides its key."""
    fetch: Callable[[], Callable[[], Values]]
    """Reads the stored bytes, and returns a thread-safe function that decodes them.

    Either step may raise SampleError. Neither is taken if the result is carried over.
    """
