"""One sample's posterior, and its form as a record.

Every record has `latent` (the stored draw), `mean` and `logvar`; the last two are empty if only a
draw is known. Sequences, (T, C), also have `length` and `frames`; images, (C, H, W), do not.
Captions are stored in `captions`, and each caption's tokens as a JSON string in `tokens`. A class
is stored in `label`. An image that was sized by buckets also has the fields in `PLACEMENT`.
"""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from shardyard_store.hashing import hash_bytes

Floats = npt.NDArray[np.floating[Any]]


ANNOTATION_FIELDS = ("captions", "tokens", "label")
"""The fields that one split of a release may lack, although another has them."""
PLACEMENT = ("bucket", "original_size", "crop_top_left")
"""The number of an image's bucket, its (height, width), and the (top, left) of its crop."""


class Caption(NamedTuple):
    text: str
    tokens: Any = None
    """The tokens as the source gives them, converted to JSON values."""


class Moments(NamedTuple):
    mean: Floats
    logvar: Floats

    def draw(self, key: str) -> Floats:
        """Draw a float32 latent. The noise is seeded by the sample's key alone."""
        generator = np.random.default_rng(int(hash_bytes(key.encode())[:16], 16))
        noise = generator.standard_normal(self.mean.shape, np.float32)
        with np.errstate(
            over="ignore", invalid="ignore"
        ):  # the build's checks report it, by sample
            draw: Floats = self.mean + np.exp(self.logvar.astype(np.float32) / 2) * noise
        return draw


@dataclass(frozen=True)
class Posterior:
    latent: Floats
    moments: Moments | None
    length: int | None = None
    """For a sequence, the number of stored steps that are valid."""
    frames: int | None = None
    """For a sequence, the number of frames before encoding."""
    captions: tuple[Caption, ...] | None = None
    label: Any = None
    """A class index, or a multi-hot vector."""
    clamped: bool = False
    """Whether the dump file claimed more steps than it has. It is not stored in the record."""
    placement: Mapping[str, Any] | None = None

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
        return record | dict(self.placement or {})

    @classmethod
    def from_record(cls, names: Collection[str], get: Callable[[str], Any]) -> Self:
        """Rebuild a posterior from a record that has the fields `names`, which `get` reads."""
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
            placement={name: get(name) for name in PLACEMENT} if "bucket" in names else None,
        )
