"""The `params` of the `images` recipe."""

from collections import Counter
from typing import Literal

from pydantic import field_validator

from shardyard_assets.recipes import Params
from shardyard_assets.settings import ByteCount, Count

Task = Literal["classification", "multilabel", "retrieval", "none"]


class ImagesParams(Params):
    task: Task | None = None
    image_format: Literal["keep"] = "keep"
    max_count: Count = 10_000
    max_size: ByteCount = 1_000_000_000
    classes: list[str] | None = None
    templates: list[str] | None = None
    image_folder: str | None = None

    # Each of these reaches the shards and the release through the inputs or the summary.
    not_in_version = frozenset(
        {"task", "max_count", "max_size", "classes", "templates", "image_folder"}
    )

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: list[str]) -> list[str]:
        if twice := [name for name, count in Counter(classes).items() if count > 1]:
            raise ValueError(f"it names the class '{twice[0]}' twice")
        return classes
