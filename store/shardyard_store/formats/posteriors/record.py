"""One sample's posterior, and the record that holds it.

Every record has `latent` (the stored draw), `mean` and `logvar`; the last two are empty if only a
draw is known. Sequences, (T, C), add `length` and `frames`; images, (C, H, W), do not. Captions go
into `captions` and `tokens`, the latter as a JSON text for each caption. A class goes into `label`.
"""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from shardyard_store.hashing import hash_bytes

Floats = npt.NDArray[np.floating[Any]]


class Caption(NamedTuple):
    text: str
    tokens: Any = None
    """As the source has them, in JSON values."""


class Moments(NamedTuple):
    mean: Floats
    logvar: Floats

    def draw(self, key: str) -> Floats:
        """In float32, with noise that follows from the sample's key alone."""
        generator = np.random.default_rng(int(hash_bytes(key.encode())[:16], 16))
        noise = generator.standard_normal(self.mean.shape, np.float32)
        with np.errstate(over="ignore", invalid="ignore"):  # the checks tell of it, by sample
            draw: Floats = self.mean + np.exp(self.logvar.astype(np.float32) / 2) * noise
        return draw


@dataclass(frozen=True)
class Posterior:
    latent: Floats
    moments: Moments | None
    length: int | None = None
    """How many of a sequence's stored steps are valid."""
    frames: int | None = None
    """A sequence's length before it was encoded."""
    captions: tuple[Caption, ...] | None = None
    label: Any = None
    """A class's number, or a 0/1 vector."""
    clamped: bool = False
    """Whether its file claimed more steps than it has. No record keeps this."""

    def to_record(self) -> dict[str, Any]:
        mean, logvar = self.moments or (self.latent[:0], self.latent[:0])
        record: dict[str, Any] = {"latent": self.latent, "mean": mean, "logvar": logvar}
        if self.length is not None:
            record |= {"length": self.length, "frames": self.frames}
        if self.captions is not None:
            record["captions"] = [each.text for each in self.captions]
            record["tokens"] = [json.dumps(each.tokens) for each in self.captions]
        if self.label is not None:
            record["label"] = self.label
        return record

    @classmethod
    def from_record(cls, names: Collection[str], get: Callable[[str], Any]) -> Self:
        """`get` gives the value of each field in `names`."""
        mean, is_sequence = get("mean"), "length" in names
        captions = None
        if "captions" in names:
            captions = tuple(map(Caption, get("captions"), map(json.loads, get("tokens"))))
        return cls(
            get("latent"),
            Moments(mean, get("logvar")) if len(mean) else None,
            int(get("length")) if is_sequence else None,
            int(get("frames")) if is_sequence else None,
            captions,
            get("label") if "label" in names else None,
        )
