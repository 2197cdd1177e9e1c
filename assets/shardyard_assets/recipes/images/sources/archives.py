"""Zips and tars of any other form. They are unpacked into the store, once for each content."""

import tarfile
from dataclasses import replace
from pathlib import Path

from shardyard_assets.inputs.split_names import usual_split
from shardyard_assets.inputs.walking import source_file, visible
from shardyard_assets.recipes.images.sources import extraction, tars
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_store.errors import SourceError
from shardyard_store.formats.tar.scan import compression, scan_tar


def are_webdataset(request: SourceRequest) -> bool:
    """The first tar speaks for all."""
    first, alone = request.path, len(request.paths) == 1 and not request.unpacked_to
    if any(extraction.is_zip(path.name) for path in request.paths):
        return False

    def look() -> bool:
        try:
            names = [each.name for each in extraction.members(first, extraction.Budget(request))]
        except SourceError as error:
            if isinstance(error.__cause__, tarfile.TarError) and not compression(first):
                scan_tar(first)  # it names the key and the member at which the tar breaks off
            raise
        return tars.holds_samples(names, alone=alone)

    return bool(request.parsed(first, look, "is webdataset", 1, alone))


def unpacked(request: SourceRequest) -> SourceRequest:
    """The same request, for the folder that the archives unpack to."""
    if request.unpacked_to:
        raise SourceError(
            f"{request.source.location} holds another archive, {request.path.name}. "
            "Unpack the outer one yourself."
        )
    budget = extraction.Budget(request)

    def fill(folder: Path) -> None:
        with request.access.progress.stage("unpacking", len(request.paths), "archives") as advance:
            for archive in request.paths:
                extraction.extract(archive, folder, budget)
                advance(1)

    digests = [request.access.cache.digest(source_file(path)) for path in request.paths]
    why = f"a build must unpack {request.path.name} first"
    top = request.access.unpacked.folder(["archives", 1, digests], fill, why=why)
    options = request.options.model_copy(update={"max_unpacked": budget.limit})
    return inside(replace(request, options=options), top)


def inside(request: SourceRequest, top: Path) -> SourceRequest:
    """Look past the one folder that most archives wrap their content in."""
    folder = top
    while len(only := visible(folder)) == 1 and only[0].is_dir() and not usual_split(only[0].name):
        folder = only[0]
    return replace(request, root=folder.parent, paths=(folder,), pick_split=True, unpacked_to=top)
