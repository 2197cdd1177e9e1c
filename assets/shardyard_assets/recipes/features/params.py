"""The `params` of the `features` recipe."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from shardyard_assets.recipes.model_step.params import ModelKind, ModelParams, is_reference
from shardyard_assets.settings import OneOrMany

_TRANSFORMERS = "transformers:"


class FeaturesParams(ModelParams):
    model: str
    inputs: Annotated[list[str], Field(min_length=1), OneOrMany] = ["image"]
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    hidden: bool | None = None
    """Whether a `transformers:` model's token states are stored. By default they are for text."""

    noun = "model"

    @property
    def kind(self) -> ModelKind:
        return _kind(self.model)

    @property
    def input_names(self) -> list[str]:
        """The inputs besides `key`, which every batch has."""
        return [name for name in dict.fromkeys(self.inputs) if name != "key"]

    @field_validator("model")
    @classmethod
    def _known_form(cls, model: str) -> str:
        if _kind(model) == "callable" and not is_reference(model):
            raise ValueError(
                "it should be `module:callable`, `transformers:NAME_OR_FOLDER` or `phash`"
            )
        return model

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = self.input_names
        if self.hidden is not None and self.kind != "transformers":
            raise ValueError("`hidden` is for a `transformers:` model")
        if self.size and "image" not in names:
            raise ValueError("`size` is for the input `image`, which is not in `inputs`")
        if self.kind == "phash" and (names != ["image"] or self.size or self.args):
            raise ValueError("`phash` takes no `inputs`, `size` or `args`")
        if self.kind == "transformers" and len(names) != 1:
            raise ValueError("a `transformers:` model has one input: [image], or a text")
        return self


def _kind(model: str) -> ModelKind:
    if model.startswith(_TRANSFORMERS) and model != _TRANSFORMERS:
        return "transformers"
    return "phash" if model == "phash" else "callable"
