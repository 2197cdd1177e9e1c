"""Listing the files of one split of scenes: tars, or legacy shards."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from shardyard_assets.inputs.listing import Listing, SplitSource
from shardyard_assets.inputs.patterns import match_local
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.walking import file_input
from shardyard_assets.recipes.scenes.params import ScenesParams
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.formats.hoho.discovery import downloaded_tars, split_folder
from shardyard_store.formats.hoho.legacy import no_shards_error, select_shards, stated_count
from shardyard_store.formats.hoho.names import parse_shard_name, split_spellings
from shardyard_store.formats.tar.stream import TAR_SUFFIXES
from shardyard_store.io.braces import is_pattern
from shardyard_store.io.source_files import list_folder

_SPLITS = ("train", "test", *split_spellings("validation"))


def list_scenes(source: SplitSource, access: SourceAccess, params: ScenesParams) -> Listing:
    """List one split. The listing has the fact `legacy` if its inputs are legacy shards."""
    if "://" in source.source:
        if params.legacy:
            raise UsageError(f"`legacy` needs a local folder for the split '{source.split}'.")
        listing = _remote_tars(source, access)
        return listing if is_pattern(source.source) else _select_split(listing, source)
    if (other := _with_hoho_split_name(source)) and not _exists(source) and _exists(other):
        source = other
    folder = Path(source.location)
    if not folder.is_dir():
        _, paths = match_local(source.source, source.base)
        if params.legacy or all(path.suffix in (".pkl", ".count") for path in paths):
            return _legacy_shards(source, paths, params, complete=False)
        return access.files(source, TAR_SUFFIXES)
    paths = [folder / name for name in list_folder(folder)]
    if not params.legacy:
        tars = _tars_in(folder, source, access)
        if tars.inputs or not any(parse_shard_name(path.name) for path in paths):
            return tars
    return _legacy_shards(source, paths, params, complete=True)


def _with_hoho_split_name(source: SplitSource) -> SplitSource | None:
    """The source with HoHo's own name for the split's folder; None if that changes nothing."""
    name = split_spellings(source.split)[0]
    text = re.sub(rf"(?<![^/]){re.escape(source.split)}(?![^/])", name, source.source)
    return None if text == source.source else replace(source, source=text)


def _exists(source: SplitSource) -> bool:
    with suppress(SourceError):
        return bool(match_local(source.source, source.base))
    return False


def _remote_tars(source: SplitSource, access: SourceAccess) -> Listing:
    try:
        return access.files(source, TAR_SUFFIXES)
    except SourceError as error:
        # A subclass reports a server failure or a missing token, which another name cannot fix.
        if type(error) is SourceError and (other := _with_hoho_split_name(source)):
            with suppress(SourceError):
                return access.files(other, TAR_SUFFIXES)
        raise


def _tars_in(folder: Path, source: SplitSource, access: SourceAccess) -> Listing:
    if downloaded := downloaded_tars(folder, source.split):
        found = (file_input(name, path.parent, path.name, {}) for name, path in downloaded.items())
        return Listing([each._replace(source=each.key) for each in found])
    if subfolder := split_folder(folder, source.split):
        source = replace(source, source=str(subfolder))
    return _select_split(access.files(source, TAR_SUFFIXES), source)


def _select_split(listing: Listing, source: SplitSource) -> Listing:
    """If the listing has split folders, keep this split's tars, keyed relative to its folder."""
    spellings, known = (
        split_spellings(source.split),
        "|".join(map(re.escape, (*_SPLITS, source.split))),
    )
    match_by_key = {
        each.key: re.match(rf"(?:.*?/)??({known})/", each.key) for each in listing.inputs
    }
    if not (matches := [match for match in match_by_key.values() if match]):
        return listing
    folders = sorted({match[0] for match in matches if match[1] in spellings})
    if not folders:
        cause = (
            f"no folder for the split '{source.split}', and {matches[0].string} "
            f"belongs to '{matches[0][1]}'"
        )
    elif len(folders) > 1:
        cause = f"both {folders[0]} and {folders[1]} for the split '{source.split}'"
    elif outside := [key for key, match in match_by_key.items() if not match]:
        cause = f"{folders[0]} for the split '{source.split}', but also {outside[0]}"
    else:
        start = len(folders[0])
        inside = (each for each in listing.inputs if each.key.startswith(folders[0]))
        return Listing([e._replace(key=e.key[start:], source=e.source[start:]) for e in inside])
    raise SourceError(
        f"{source.location} has {cause}. Correct `source` or `splits` in the catalog."
    )


def _legacy_shards(
    source: SplitSource, paths: list[Path], params: ScenesParams, *, complete: bool
) -> Listing:
    split, version = source.split, params.cache_version
    shards = select_shards(paths, split, version, complete=complete)
    if not shards:
        raise no_shards_error(source.location, paths, split, version)
    inputs = [
        file_input(f"{number:09d}", path.parent, path.name, {"count": stated_count(path)})
        for number, path in shards.items()
    ]
    return Listing(inputs, facts={"legacy": True})
