"""The `params` of the `images` recipe."""

from collections import Counter
from typing import Annotated

from pydantic import BeforeValidator, TypeAdapter, field_validator

from shardyard_assets.recipes.decoding.params import DecodeParams, Size, frame_of
from shardyard_assets.recipes.images.encoding import ImageFormat
from shardyard_assets.recipes.images.sources import SourceOptions
from shardyard_assets.recipes.images.sources.class_names import template_problem
from shardyard_assets.settings import ByteCount, Count

_TEXTS = TypeAdapter(list[str])


def _list_or_file(value: object) -> object:
    """Pick one type of the union before validating, so that an error mentions only that type."""
    return value if isinstance(value, str) else _TEXTS.validate_python(value)


class ImagesParams(SourceOptions, DecodeParams):
    image_format: ImageFormat = "keep"
    size: Size | None = None
    max_count: Count = 10_000
    max_size: ByteCount = 1_000_000_000
    classes: Annotated[list[str] | str, BeforeValidator(_list_or_file)] | None = None
    templates: Annotated[list[str] | str, BeforeValidator(_list_or_file)] | None = None
    keep_metadata: bool = True
    captions_per_line: bool = False
    """Whether each line of a tar's text is a caption, even if the tar is no retrieval set."""

    # These affect shards and the release only through the inputs or the summary, which are hashed.
    not_in_version = frozenset(
        {"max_count", "max_size", "classes", "templates", *SourceOptions.model_fields}
        | {"keep_metadata", "captions_per_line"}
    )

    @property
    def frame(self) -> tuple[int, int] | None:
        return frame_of(self.size)

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: list[str] | str) -> list[str] | str:
        names = classes if isinstance(classes, list) else []
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"it names the class '{twice[0]}' twice")
        if not all(map(str.strip, names)):
            raise ValueError("one of its names is empty")
        return classes

    @field_validator("templates")
    @classmethod
    def _usable(cls, templates: list[str] | str) -> list[str] | str:
        for template in templates if isinstance(templates, list) else ():
            if problem := template_problem(template):
                raise ValueError(problem)
        return templates
