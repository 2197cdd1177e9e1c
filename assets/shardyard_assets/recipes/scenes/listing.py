"""Which files a split of scenes is made from: tars, or legacy shards."""

import re
from dataclasses import replace
from pathlib import Path

from shardyard_assets.files import file_input
from shardyard_assets.inputs import Listing, SplitSource
from shardyard_assets.patterns import match_local
from shardyard_assets.recipes.scenes.params import ScenesParams
from shardyard_assets.source_access import SourceAccess
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.formats.hoho import discovery
from shardyard_store.formats.hoho.legacy import stated_count
from shardyard_store.formats.hoho.names import parse_shard_name, split_spellings
from shardyard_store.formats.tar_samples import TAR_SUFFIXES


def list_scenes(source: SplitSource, access: SourceAccess, params: ScenesParams) -> Listing:
    """Its facts say whether the inputs are legacy shards."""
    if "://" in source.source:
        if params.legacy:
            raise UsageError(f"`legacy` needs a local folder for the split '{source.split}'.")
        return access.files(_as_on_the_hub(source), TAR_SUFFIXES)
    folder = Path(source.location)
    if not folder.is_dir():
        _, paths = match_local(source.source, source.base)
        if params.legacy or all(path.suffix in (".pkl", ".count") for path in paths):
            return _legacy_shards(source, paths, params, whole=False)
        return access.files(source, TAR_SUFFIXES)
    paths = [folder / name for name in discovery.list_folder(folder)]
    if not params.legacy:
        tars = _tars_in(folder, source, access)
        if tars.inputs or not any(parse_shard_name(path.name) for path in paths):
            return tars
    return _legacy_shards(source, paths, params, whole=True)


def _as_on_the_hub(source: SplitSource) -> SplitSource:
    if not source.source.startswith("hf://"):
        return source
    name = split_spellings(source.split)[0]
    return replace(source, source=source.source.replace(f"/data/{source.split}/", f"/data/{name}/"))


def _tars_in(folder: Path, source: SplitSource, access: SourceAccess) -> Listing:
    if downloaded := discovery.downloaded_tars(folder, source.split):
        found = (file_input(name, path.parent, path.name, {}) for name, path in downloaded.items())
        return Listing([each._replace(source=each.key) for each in found])
    if own := discovery.split_folder(folder, source.split):
        source = replace(source, source=str(own))
    listing = access.files(source, TAR_SUFFIXES)
    for each in listing.inputs:
        if other := re.search(r"(?:^|/)(train|validation|val|test)/", each.source):
            raise SourceError(
                f"{folder} has no folder for the split '{source.split}', and {each.source} "
                f"belongs to '{other[1]}'. Correct `source` or `splits` in the catalog."
            )
    return listing


def _legacy_shards(
    source: SplitSource, paths: list[Path], params: ScenesParams, *, whole: bool
) -> Listing:
    split, version = source.split, params.cache_version
    shards = discovery.select_shards(paths, split, version, whole=whole)
    if not shards:
        raise discovery.no_shards_error(source.location, paths, split, version)
    inputs = [
        file_input(f"{number:09d}", path.parent, path.name, {"count": stated_count(path)})
        for number, path in shards.items()
    ]
    return Listing(inputs, facts={"legacy": True})
