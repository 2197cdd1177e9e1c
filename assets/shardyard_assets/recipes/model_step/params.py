"""The `params` that every recipe with a model has."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, JsonValue, TypeAdapter, ValidationError, model_validator

from shardyard_assets.recipes.decoding.params import Size, frame_of
from shardyard_assets.recipes.interface import Params
from shardyard_assets.settings import Count
from shardyard_assets.user_code.references import Reference

ModelKind = Literal["callable", "pt2", "diffusers", "transformers", "phash"]


class ModelParams(Params):
    weights: str | None = None
    args: dict[str, JsonValue] = {}
    batch_size: Count = 32
    device: Annotated[str, Field(pattern=r"^(cpu|mps|cuda(:\d+)?)$")] | None = None
    size: Size | None = None

    noun: ClassVar[str]
    """The parameter that names the model. Messages call the model by this word."""
    not_in_version = frozenset({"weights", "batch_size", "device"})

    @property
    @abstractmethod
    def kind(self) -> ModelKind | None:
        """How the model is loaded; None if there is no model."""

    @property
    def reference(self) -> str:
        return str(getattr(self, self.noun))

    @property
    def frame(self) -> tuple[int, int] | None:
        return frame_of(self.size)

    @model_validator(mode="after")
    def _weights_need_a_callable(self) -> Self:
        if self.weights and self.kind not in (None, "callable"):
            raise ValueError(
                f"`weights` is for `module:callable`; other {self.noun}s hold their own"
            )
        return self

    def for_version(self) -> dict[str, Any]:
        # A model stored in files is identified by their content, so its path is left out.
        in_files = self.kind in ("pt2", "diffusers", "transformers")
        return super().for_version() | ({self.noun: self.kind} if in_files else {})


def is_reference(text: str) -> bool:
    """Whether the text has the form `module:callable`."""
    try:
        TypeAdapter(Reference).validate_python(text)
    except ValidationError:
        return False
    return True
