"""What the three kinds of source give."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from shardyard_store.formats.posteriors.record import Caption


@dataclass(frozen=True)
class SampleSource:
    key: str
    source: str
    content_hash: str
    media_hash: str = ""
    """Where files with the same content differ in their bytes."""


@dataclass(frozen=True)
class Unencoded:
    origin: SampleSource
    values: npt.NDArray[np.float32]
    """(frames, features), or (3, H, W) in -1..1."""
    captions: tuple[Caption, ...] | None = None
    label: Any = None
