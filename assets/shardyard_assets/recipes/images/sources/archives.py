"""Zips and tars that contain another form of source. Each is unpacked into the store once."""

import tarfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from shardyard_assets.inputs.split_names import canonical_split
from shardyard_assets.inputs.walking import source_file, visible
from shardyard_assets.recipes.images.sources import extraction, tars
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_store.errors import SourceError
from shardyard_store.formats.tar.scan import compression, scan_tar


def are_webdataset(request: SourceRequest) -> bool:
    """Whether the archives are WebDataset tars, judged by the first of them."""
    if any(extraction.is_zip(path.name) for path in request.paths):
        return False
    return _inspect(request.path, request).holds_samples


def unpacked(request: SourceRequest) -> SourceRequest:
    """Unpack the request's archives, and return a request for the resulting folder."""
    if request.unpacked_to:
        raise SourceError(
            f"{request.source.location} holds another archive, {request.path.name}. "
            "Unpack the outer one yourself."
        )
    budget = extraction.UnpackBudget(request)
    encodings = [_name_encoding(path, request) for path in request.paths]

    def fill(folder: Path) -> None:
        with request.access.progress.stage("unpacking", len(request.paths), "archives") as advance:
            for archive, encoding in zip(request.paths, encodings, strict=True):
                extraction.extract(archive, folder, budget, encoding)
                advance(1)

    digests = [request.access.cache.digest(source_file(path)) for path in request.paths]
    why = f"a build must unpack {request.path.name} first"
    identity = ["archives", 1, digests, *([encodings] if any(encodings) else [])]
    top = request.access.unpacked.folder(identity, fill, why=why)
    options = request.options.model_copy(update={"max_unpacked": budget.limit})
    return inside(replace(request, options=options), top)


def inside(request: SourceRequest, top: Path) -> SourceRequest:
    """A request for the content of `top`, below the single folder that often wraps an archive."""
    folder = top
    while (
        len(only := visible(folder)) == 1 and only[0].is_dir() and not canonical_split(only[0].name)
    ):
        folder = only[0]
    return replace(request, root=folder.parent, paths=(folder,), pick_split=True, unpacked_to=top)


class _Inspection(NamedTuple):
    holds_samples: bool
    """Whether the member names follow WebDataset's convention."""
    has_legacy_names: bool
    """Whether any member name is not UTF-8."""


def _inspect(archive: Path, request: SourceRequest) -> _Inspection:
    """Read an archive's member names, once for each content."""
    alone = len(request.paths) == 1 and not request.unpacked_to

    def read() -> _Inspection:
        names, has_legacy_names = [], False
        try:
            for member in extraction.members(archive, extraction.UnpackBudget(request)):
                names.append(member.name)
                has_legacy_names |= not member.is_unicode
        except SourceError as error:
            if isinstance(error.__cause__, tarfile.TarError) and not compression(archive):
                scan_tar(archive)  # its error names the key and member at which the tar ends
            raise
        return _Inspection(tars.holds_samples(names, alone=alone), has_legacy_names)

    return _Inspection(*request.parsed(archive, read, "member names", 1, alone))


def _name_encoding(archive: Path, request: SourceRequest) -> str | None:
    """The `encoding` to read an archive's member names with; None if it is unset or not needed.

    All names decide together, because one short name in a legacy encoding can be valid UTF-8.
    """
    if not _inspect(archive, request).has_legacy_names:
        return None
    assumed = extraction.ZIP_ENCODING if extraction.is_zip(archive.name) else ""
    request.text.note(f"A member name in {archive}", assumed)
    return request.text.encoding
