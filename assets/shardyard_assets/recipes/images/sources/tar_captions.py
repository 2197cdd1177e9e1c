"""The captions of a tar. A `txt` member is one caption, unless the tar is a retrieval set."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from shardyard_assets.inputs.listing import SourceFile
from shardyard_assets.recipes.images.sources import extraction
from shardyard_assets.recipes.images.sources.class_names import TYPE_FILE
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_assets.spilling.containers import SpillDict

MULTILINE = "multiline"
"""The field of a sample whose one caption keeps its line breaks in the `txt` member."""


def is_retrieval_set(tar: Path, request: SourceRequest) -> bool:
    """Whether CLIP_benchmark's file beside or above a tar says that each line is a caption."""
    stated = next((x / TYPE_FILE for x in tar.parents[:2] if (x / TYPE_FILE).is_file()), None)
    kind = stated and request.text.parsed(stated, lambda x: x.strip().lower(), "dataset type", 1)
    return kind == "retrieval"


def whole_texts(
    files: Iterable[tuple[str, SourceFile]], request: SourceRequest
) -> Mapping[str, str]:
    """The text of each of these caption files that is a tar's member, and so one caption."""
    tar = request.archive
    if not tar or extraction.is_zip(tar.name):
        return {}
    if not (named := SpillDict(files)) or is_retrieval_set(tar, request):
        return {}
    texts = request.text.parsed_many(named, str, "text", 1)
    return SpillDict((name, each.value) for name, each in texts.items())


def with_whole_caption(fields: Mapping[str, Any], text: str) -> dict[str, Any]:
    """Replace a sample's captions by the text of several lines that they were read from."""
    return {**fields, "captions": [text.strip()], MULTILINE: True}
