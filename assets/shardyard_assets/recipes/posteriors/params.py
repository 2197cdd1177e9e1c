"""The `params` of the `posteriors` recipe."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from shardyard_assets.recipes.model_step.params import ModelKind, ModelParams, is_reference
from shardyard_assets.recipes.source_text import Encoding
from shardyard_assets.settings import ByteCount, Count
from shardyard_store.formats.images.buckets import Bucket, parse_buckets

MOTION_PARAMS = frozenset({"min_frames", "max_frames", "fps", "normalize", "encoding"})
IMAGE_PARAMS = frozenset({"size", "buckets"})

_DIFFUSERS = "diffusers:"
_ENCODER_PARAMS = {*ModelParams.model_fields, *IMAGE_PARAMS, *MOTION_PARAMS}


class PosteriorsParams(ModelParams):
    encoder: str | None = None
    dtype: Literal["float32", "float16"] = "float32"
    buckets: Annotated[list[Bucket], BeforeValidator(parse_buckets)] | None = None
    min_frames: Count | None = None
    max_frames: Count = 199
    fps: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 20.0
    normalize: bool = True
    encoding: Encoding | None = None
    logvar_range: tuple[float, float] = (-30.0, 20.0)
    max_count: Count = 2_000
    max_size: ByteCount = 500_000_000

    noun = "encoder"
    # `encoding` reaches the fingerprints through the fields of the clips that it affects.
    not_in_version = ModelParams.not_in_version | {
        "encoding",
        "logvar_range",
        "max_count",
        "max_size",
    }

    @property
    def kind(self) -> ModelKind | None:
        return None if self.encoder is None else _kind(self.encoder)

    @field_validator("encoder")
    @classmethod
    def _known_form(cls, encoder: str | None) -> str | None:
        if encoder is not None and _kind(encoder) == "callable" and not is_reference(encoder):
            raise ValueError(
                "it should be `module:callable`, a .pt2 file, or `diffusers:NAME_OR_FOLDER`"
            )
        return encoder

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.encoder is None and (unused := sorted(self.model_fields_set & _ENCODER_PARAMS)):
            raise ValueError(
                f"`{unused[0]}` needs an `encoder`; without one, a dump is only packed"
            )
        if self.args and self.kind != "callable":
            raise ValueError("`args` is for `module:callable`")
        if self.size and self.buckets:
            raise ValueError("`buckets` takes the place of `size`; give only one of them")
        if (self.min_frames or 0) > self.max_frames:
            raise ValueError("`min_frames` is above `max_frames`")
        if not self.logvar_range[0] < self.logvar_range[1]:
            raise ValueError("`logvar_range` should be [lowest, highest]")
        return self


def _kind(encoder: str) -> ModelKind:
    if encoder.startswith(_DIFFUSERS) and encoder != _DIFFUSERS:
        return "diffusers"
    return "pt2" if encoder.endswith(".pt2") else "callable"
