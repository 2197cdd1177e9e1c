"""The files that lie beside an image and share its name, such as `a.json` beside `a.jpg`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.inputs.walking import normalize_name, source_file
from shardyard_assets.messages import some_of
from shardyard_assets.recipes.images.sources.columns import annotation_in, role_of
from shardyard_assets.recipes.images.sources.metadata import INLINE, with_metadata_file
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_assets.spilling.containers import SpillDict, SpillList
from shardyard_store.errors import SampleError
from shardyard_store.io.nesting import parse_json


def files_beside(request: SourceRequest, suffix: str) -> Sequence[str]:
    """For each of `request.images`, its file with this suffix: `a.jpg.txt`, or else `a.txt`, or ''.

    The result is empty if no file has the suffix.
    """
    if suffix in request.sidecars:
        return request.sidecars[suffix]
    texts = SpillDict(
        (normalize_name(name[: -len(suffix)]), name)
        for name in request.contents[0]
        if name[-len(suffix) :].lower() == suffix
    )
    stems = map(spellings, request.images if texts else ())
    found = SpillList(texts.get(first) or texts.get(second, "") for first, second in stems)
    return request.sidecars.setdefault(suffix, found)


def spellings(image: str) -> tuple[str, str]:
    """What a sidecar's name may be without its suffix, the preferred one first."""
    return normalize_name(image), stem_of(image)


def stem_of(name: str) -> str:
    return normalize_name(name[: name.rfind(".")])


def with_json_files(listing: Listing, request: SourceRequest) -> Listing:
    """Give a folder's images their `.json` files as metadata. A malformed one is passed over.

    Images with no other annotation take the field that `label_column` or `caption_column` names.
    """
    beside = zip(files_beside(request, ".json"), request.images, strict=False)
    json_of = SpillDict((normalize_name(image), name) for name, image in beside if name)
    if not json_of:
        return listing
    files = SpillDict((name, source_file(request.folder / name)) for name in json_of.values())
    options = request.options
    named = [name for name in (options.label_column, options.caption_column) if name]
    parsed = request.text.parsed_many(files, partial(_annotations, named), "json files", 1, named)
    has_own = any(each.fields for each in listing.inputs)
    inputs: SpillList[Input] = SpillList()
    for sample in listing.inputs:
        if (name := json_of.get(sample.source)) and (cells := parsed[name].value) is not None:
            file = files[name]
            if named and cells and not has_own:
                sample = _annotated(sample, cells, request, file.path)
            if parsed[name].legacy_encoding:
                value = request.text.parsed(request.folder / name, parse_json, "json", 1)
                sample = sample._replace(fields={**sample.fields, INLINE: value})
            else:
                sample = with_metadata_file(sample, file, request.access.cache.known(file))
        inputs.append(sample)
    kept = SpillDict((normalize_name(n), None) for n, x in parsed.items() if x.value is not None)
    warnings = list(listing.warnings)
    if malformed := SpillDict((x, None) for x in map(normalize_name, files) if x not in kept):
        warnings.append(
            f"Files beside the images in {request.folder} are not valid JSON, and are not kept as "
            f"metadata: {some_of(malformed)}."
        )
    unread = {field for each in parsed.values() for field in each.value or ()}
    if unread and not (named or has_own or options.task):
        warnings.append(
            f"The images in {request.folder} have no labels or captions, but their JSON files have "
            f"{some_of(unread)}. Name one as `label_column` or `caption_column`, or set "
            "`task: none`, in the dataset's `params`."
        )
    passed_over = SpillList(name for name in listing.passed_over if name not in kept)
    return replace(listing, inputs=inputs, passed_over=passed_over, warnings=warnings)


def _annotations(named: Sequence[str], text: str) -> dict[str, Any] | None:
    """The `named` fields, or else those named like labels or captions. None if it is no JSON."""
    try:
        value = parse_json(text)
    except ValueError:
        return None
    return {
        name: cell
        for name, cell in (value.items() if isinstance(value, dict) else ())
        if (name in named if named else role_of(name) in ("label", "caption"))
    }


def _annotated(sample: Input, cells: dict[str, Any], request: SourceRequest, where: str) -> Input:
    try:
        return sample._replace(fields=annotation_in(cells, request.options, where))
    except SampleError as error:
        return sample._replace(problem=sample.problem or str(error))
