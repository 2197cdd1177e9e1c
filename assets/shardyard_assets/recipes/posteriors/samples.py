"""The samples that images and motion clips give the encoder."""

from dataclasses import dataclass
from typing import Any

from shardyard_assets.recipes.model_step.samples import ModelInput
from shardyard_store.formats.posteriors.record import Caption


@dataclass(frozen=True)
class EncoderInput(ModelInput):
    """A sample to encode: a sequence of (frames, features), or an image of (3, H, W) in -1..1."""

    captions: tuple[Caption, ...] | None = None
    label: Any = None
