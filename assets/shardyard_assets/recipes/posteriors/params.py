"""The `params` of the `posteriors` recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError, field_validator, model_validator

from shardyard_assets.recipes.images.params import Size, frame_of
from shardyard_assets.recipes.interface import Params
from shardyard_assets.recipes.source_text import Encoding
from shardyard_assets.settings import ByteCount, Count
from shardyard_assets.user_code.references import Reference

EncoderKind = Literal["callable", "pt2", "diffusers"]
DIFFUSERS = "diffusers:"
MOTION_PARAMS = frozenset({"min_frames", "max_frames", "fps", "normalize", "encoding"})

_ENCODER_PARAMS = {"weights", "batch_size", "device", "size", *MOTION_PARAMS}


class PosteriorsParams(Params):
    encoder: str | None = None
    weights: str | None = None
    batch_size: Count = 32
    device: Annotated[str, Field(pattern=r"^(cpu|mps|cuda(:\d+)?)$")] | None = None
    dtype: Literal["float32", "float16"] = "float32"
    size: Size | None = None
    min_frames: Count | None = None
    max_frames: Count = 199
    fps: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 20.0
    normalize: bool = True
    encoding: Encoding | None = None
    logvar_range: tuple[float, float] = (-30.0, 20.0)
    max_count: Count = 2_000
    max_size: ByteCount = 500_000_000

    # `encoding` reaches the fingerprints through the fields of the clips that it affects.
    not_in_version = frozenset(
        {"weights", "batch_size", "device", "encoding", "logvar_range", "max_count", "max_size"}
    )

    @property
    def encoder_kind(self) -> EncoderKind | None:
        return None if self.encoder is None else _kind(self.encoder)

    @property
    def frame(self) -> tuple[int, int] | None:
        return frame_of(self.size)

    def for_version(self) -> dict[str, Any]:
        # An encoder stored in files is identified by their content, so its path is left out.
        in_files = self.encoder_kind in ("pt2", "diffusers")
        return super().for_version() | ({"encoder": self.encoder_kind} if in_files else {})

    @field_validator("encoder")
    @classmethod
    def _known_form(cls, encoder: str | None) -> str | None:
        if encoder is not None and _kind(encoder) == "callable":
            try:
                TypeAdapter(Reference).validate_python(encoder)
            except ValidationError:
                raise ValueError(
                    "it should be `module:callable`, a .pt2 file, or `diffusers:NAME_OR_FOLDER`"
                ) from None
        return encoder

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.encoder is None and (unused := sorted(self.model_fields_set & _ENCODER_PARAMS)):
            raise ValueError(
                f"`{unused[0]}` needs an `encoder`; without one, a dump is only packed"
            )
        if self.weights and self.encoder_kind != "callable":
            raise ValueError("`weights` is for `module:callable`; other encoders hold their own")
        if (self.min_frames or 0) > self.max_frames:
            raise ValueError("`min_frames` is above `max_frames`")
        if not self.logvar_range[0] < self.logvar_range[1]:
            raise ValueError("`logvar_range` should be [lowest, highest]")
        return self


def _kind(encoder: str) -> EncoderKind:
    if encoder.startswith(DIFFUSERS) and encoder != DIFFUSERS:
        return "diffusers"
    return "pt2" if encoder.endswith(".pt2") else "callable"
