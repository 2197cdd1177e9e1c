"""Zips and tars that contain another form of source. Each is unpacked into the store once."""

import os
import posixpath
import tarfile
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from shardyard_assets.inputs.listing import SplitSource
from shardyard_assets.inputs.patterns import match_local
from shardyard_assets.inputs.split_names import canonical_split
from shardyard_assets.inputs.walking import normalize_name, source_file, visible_entries
from shardyard_assets.recipes.images.sources import extraction, tars
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_assets.recipes.images.sources.sampled_access import SampledAccess
from shardyard_assets.recipes.source_text import SET_ENCODING
from shardyard_assets.spilling.containers import SpillList
from shardyard_store.errors import SourceError
from shardyard_store.formats.tar.scan import compression, scan_tar
from shardyard_store.io.braces import is_pattern


def divided(source: SplitSource) -> tuple[SplitSource, str]:
    """Divide a source such as `pets.zip/train` into its archive and the path inside, if any."""
    parts = source.source.split("/")
    is_url = "://" in source.source
    for end in range(4 if is_url else 1, len(parts)):
        outer, member = "/".join(parts[:end]), "/".join(parts[end:])
        if not extraction.is_archive(outer) or not member.strip("/"):
            continue
        archive = replace(source, source=outer)
        if is_url:  # a bucket's folder may be named like the files in it
            is_file = "?" not in source.source and not extraction.is_archive(member)
        else:
            path = archive.location
            is_file = os.path.isfile(path) or (is_pattern(outer) and not os.path.isdir(path))
        if is_file:
            return archive, member
    return source, ""


def are_webdataset(request: SourceRequest) -> bool:
    """Whether the archives are WebDataset tars, judged by the first of them."""
    if any(extraction.is_zip(path.name) for path in request.paths):
        return False
    return _inspect(request.path, request).holds_samples


def unpacked(request: SourceRequest) -> SourceRequest:
    """Unpack the request's archives, and return a request for what it names in them."""
    if request.unpacked_to:
        raise SourceError(
            f"{request.source.location} holds another archive, {request.path.name}. "
            "Unpack the outer one yourself."
        )
    budget = extraction.UnpackBudget(request)
    encodings = [_name_encoding(path, request) for path in request.paths]

    def fill(folder: Path) -> None:
        sampled = request.access if isinstance(request.access, SampledAccess) else None
        needs = [sampled.unpacking(request.path, folder)] if sampled else []
        with request.access.progress.stage("unpacking", len(request.paths), "archives") as advance:
            for archive, encoding in zip(request.paths, encodings, strict=True):
                extraction.extract(archive, folder, budget, encoding, *needs)
                advance(1)

    digests = [request.access.cache.digest(source_file(path)) for path in request.paths]
    why = f"a build must unpack {request.path.name} first"
    identity = ["archives", 1, digests, *([encodings] if any(encodings) else [])]
    top = request.access.unpacked.folder(identity, fill, why=why)
    options = request.options.model_copy(update={"max_unpacked": budget.limit})
    inner = replace(request, options=options, unpacked_to=top, archive=request.path, member="")
    if request.member:
        if ".." in request.member.split("/"):
            raise SourceError(f"{request.source.location} leaves its archive. Remove the `..`.")
        with inner.naming_archive():
            return inner.narrowed(
                *match_local(posixpath.join(".", request.member.lstrip("/")), top)
            )
    folder = top  # a single folder often wraps an archive's content
    while (
        len(only := list(map(Path, islice(visible_entries(folder), 2)))) == 1
        and only[0].is_dir()
        and not canonical_split(only[0].name)
    ):
        folder = only[0]
    return replace(inner, root=folder.parent, paths=(folder,), pick_split=True)


class _Inspection(NamedTuple):
    holds_samples: bool
    """Whether the member names follow WebDataset's convention."""
    has_legacy_names: bool
    """Whether any member name is not UTF-8."""
    unclear_name: str
    """A member name that cannot be divided into folders until its encoding is known."""


def _inspect(archive: Path, request: SourceRequest) -> _Inspection:
    """Read an archive's member names, once for each content."""
    alone = len(request.paths) == 1 and not request.unpacked_to
    named = tars.named_members(request.options)

    def read() -> _Inspection:
        names: SpillList[str] = SpillList()
        has_legacy_names, unclear_name = False, ""
        try:
            for member in extraction.members(archive, extraction.UnpackBudget(request)):
                names.append(member.name)
                has_legacy_names |= not member.is_unicode
                if member.has_unclear_backslash:
                    unclear_name = member.stored_name
        except SourceError as error:
            if isinstance(error.__cause__, tarfile.TarError) and not compression(archive):
                scan_tar(archive)  # its error names the key and member at which the tar ends
            raise
        return _Inspection(
            tars.holds_samples(names, alone=alone, named=named), has_legacy_names, unclear_name
        )

    return _Inspection(*request.parsed(archive, read, "member names", 2, alone, named))


def _name_encoding(archive: Path, request: SourceRequest) -> str | None:
    """The `encoding` to read an archive's member names with; None if it is unset or not needed.

    All names decide together, because one short name in a legacy encoding can be valid UTF-8.
    """
    inspection = _inspect(archive, request)
    if not inspection.has_legacy_names:
        return None
    if inspection.unclear_name and not request.text.encoding:
        raise SourceError(
            f"The member name {normalize_name(inspection.unclear_name)} in {archive} is not UTF-8, "
            f"and its backslash may be half of a character. To name its encoding, {SET_ENCODING}."
        )
    assumed = extraction.ZIP_ENCODING if extraction.is_zip(archive.name) else ""
    request.text.note(f"A member name in {archive}", assumed)
    return request.text.encoding
