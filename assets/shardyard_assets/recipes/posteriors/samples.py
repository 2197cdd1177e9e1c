"""The samples that the recipe's sources (images, motion clips and dumps) produce."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from shardyard_store.formats.posteriors.record import Caption


@dataclass(frozen=True)
class SampleSource:
    """Where a sample came from, as the sample table records it."""

    key: str
    source: str
    content_hash: str
    media_hash: str = ""
    """A hash of the content alone, for sources where equal content has different bytes."""


@dataclass(frozen=True)
class EncoderInput:
    """A sample that is ready for the encoder."""

    origin: SampleSource
    values: npt.NDArray[np.float32]
    """A sequence of (frames, features), or an image of (3, H, W) with values in -1..1."""
    captions: tuple[Caption, ...] | None = None
    label: Any = None
