"""Tables with an image's URL in each row, as img2dataset reads them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from shardyard_assets.inputs.downloads.many_urls import UrlFailure
from shardyard_assets.inputs.downloads.public_web import UrlPolicy
from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.inputs.split_names import choose_rows
from shardyard_assets.inputs.url_packs import UrlPacks
from shardyard_assets.inputs.walking import keys_for
from shardyard_assets.recipes.images.sources import listings, metadata
from shardyard_assets.recipes.images.sources.columns import Columns, normalized_name
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_assets.recipes.images.sources.spool import split_names
from shardyard_assets.spilling.containers import SpillDict, SpillList, repeated
from shardyard_store.errors import SampleError, SourceError, nearest_hint
from shardyard_store.hashing import hash_json
from shardyard_store.io.http import split_login
from shardyard_store.io.lfs import refuse_pointer
from shardyard_store.io.secrets import without_secrets

_SUFFIXES = (*listings.SUFFIXES, ".parquet", ".json")
_Row = tuple[str, Input, tuple[str, str] | None]
"""A row's URL, its sample with the table's own id as the key, and its split."""


def list_samples(request: SourceRequest) -> Listing:
    """List the split's rows, and download those that are new. A failed URL becomes a reject."""
    options = request.options
    tables, others = _tables(request)
    rows = SpillList(row for path in tables for row in _rows(path, request))
    splits = split_names(SpillList(split for _, _, split in rows))
    for (_, sample, cell), split in zip(rows, splits, strict=True):
        if cell and not split and normalized_name(cell[0]) == "split":
            raise SourceError(f"The '{cell[0]}' is blank in {sample.origin}. Fill it in.")
    chosen, facts = choose_rows(request.split, Counter(splits), request.title)
    if chosen:
        rows = SpillList(x for x, split in zip(rows, splits, strict=True) if split in (chosen, ""))
    keys, warnings = _keys(rows, required=bool(options.key_column))

    policy = UrlPolicy(options.allow_private_urls, options.max_url_size, options.respect_robots_tag)
    packs = UrlPacks(request.access, request.split, policy)
    urls = (url for url, sample, _ in rows if not sample.problem)
    packs.fetch(urls, options.url_timeout, options.connections, options.connections_per_host)
    inputs: SpillList[Input] = SpillList()
    may_pass: SpillDict[None] = SpillDict()
    for (url, sample, _), key in zip(rows, keys, strict=True):
        if sample.problem:
            inputs.append(_keyed(sample, key))
        elif isinstance(found := packs[url], UrlFailure):
            inputs.append(_keyed(sample, key)._replace(problem=found.reason))
            if found.transient:
                may_pass[url] = None
        else:
            inputs.append(_keyed(sample, key)._replace(**found._asdict()))
    if failed := len(may_pass):
        warnings.append(
            f"{failed:,} of the URLs in '{request.split}' failed for a cause that may pass. "
            "Each build tries them again."
        )
    return Listing(inputs, others, facts, warnings)


def _tables(request: SourceRequest) -> tuple[list[Path], list[str]]:
    """The source's tables, and the names of its other files."""
    if not request.path.is_dir():
        return list(request.paths), []
    names = request.contents[0]
    if not (tables := [name for name in names if name.lower().endswith(_SUFFIXES)]):
        raise SourceError(f"{request.title} holds no Parquet, CSV, TSV or JSON table of URLs.")
    return [request.folder / name for name in tables], sorted({*names} - {*tables})


def _rows(path: Path, request: SourceRequest) -> Iterator[_Row]:
    refuse_pointer(path)
    wanted = request.options.url_column or ""
    options = request.options.model_copy(update={"image_column": wanted})
    names, rows = listings.read_table(path, replace(request, options=options), warn=True)
    if not rows:
        return
    if normalized_name(wanted) not in map(normalized_name, names):
        raise SourceError(
            f"{path} has no column '{wanted}', which `url_column` names. "
            f"{nearest_hint(wanted, names)}"
        )
    columns = Columns.among(names, (), options, str(path))
    fields_in = listings.field_reader(path, rows, columns)
    for position, row in listings.with_types_restored(path, rows, columns):
        url = str(row.get(columns.image) or "").strip()
        own_id = row.get(columns.key) if columns.key else None
        fields, problem = {}, "" if url else "the row has no URL"
        try:
            fields = fields_in(row)
        except SampleError as error:
            problem = problem or str(error)
        with suppress(ValueError):  # an invalid URL is rejected when it is fetched
            kept = {**fields.get(metadata.INLINE, {}), "url": split_login(url)[0]}
            fields[metadata.INLINE] = kept
        key, origin = "" if own_id is None else str(own_id), f"{position} of {path.name}"
        source = without_secrets(url) or "no URL"
        sample = Input(key, source, fields=fields, problem=problem, origin=origin)
        yield url, sample, columns.split_of({**dict.fromkeys(names), **row})


def _keys(rows: Sequence[_Row], *, required: bool) -> tuple[Iterable[str], list[str]]:
    """Return the keys and warnings: the ids if they are required or usable, else URLs' hashes."""
    ids = SpillList(sample.key for _, sample, _ in rows)
    if required and (blank := next((sample for _, sample, _ in rows if not sample.key), None)):
        raise SourceError(f"The column that `key_column` names is blank in {blank.origin}.")
    twice = repeated(filter(None, ids))
    flawed = next((sample for _, sample, _ in rows if not sample.key or sample.key in twice), None)
    if required or not flawed:
        return keys_for(ids), []
    warning = (
        f"The id is {'repeated' if flawed.key else 'blank'} in {flawed.origin}, so every key is a "
        "hash of its URL. To have the ids as keys, give each row its own."
    )
    return _url_keys(SpillList(url for url, _, _ in rows)), [warning] if any(ids) else []


def _keyed(sample: Input, key: str) -> Input:
    """Give a sample its key. A `key` cell that says the same is not kept as metadata too."""
    cells = sample.fields.get(metadata.INLINE, {})
    kept = {name: x for name, x in cells.items() if (name.lower(), str(x)) != ("key", key)}
    return sample._replace(key=key, fields={**sample.fields, metadata.INLINE: kept})


def _url_keys(urls: Sequence[str]) -> Iterator[str]:
    twice = repeated(urls)
    seen: SpillDict[int] = SpillDict()
    for url in urls:
        count = 1
        if url in twice:
            seen[url] = count = seen.get(url, 0) + 1
        yield hash_json(url)[:20] + (f"-{count}" if count > 1 else "")
