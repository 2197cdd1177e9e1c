"""Previews that go by the files in a release's shards, whichever recipe wrote them.

A user's recipe is never imported for one: a manifest must not be able to name code to run.
"""

import codecs
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shardyard_assets.previews import filmstrips
from shardyard_assets.previews.contact_sheet import contact_sheet, sheet_count
from shardyard_assets.previews.content import Drawn
from shardyard_assets.previews.fields import MOST_FIELDS, Size, draw_fields
from shardyard_assets.previews.ranges import ArrowRanges, TooLargeError
from shardyard_assets.previews.sampler import BUDGET, Sampler
from shardyard_assets.previews.tar_samples import MOST_TEXT, LocatedSample, locate
from shardyard_store.errors import SampleError
from shardyard_store.formats.npy import decode_npy
from shardyard_store.formats.records.arrow_file import RECORDS_FILE
from shardyard_store.formats.records.fields import Field, fields_from_json
from shardyard_store.formats.tar.index import INDEX_FILE
from shardyard_store.releases.shards import SAMPLE_TABLE

_MOST_ROWS = 2048
_TAR_SAMPLES, _MOST_MEMBERS = 64, 6
_MOST_MEMBER = BUDGET // _TAR_SAMPLES // _MOST_MEMBERS


def draw(sampler: Sampler) -> Drawn:
    if sampler.have(RECORDS_FILE) and "fields" in sampler.tables:
        return _records(sampler)
    if not sampler.have(INDEX_FILE):
        return _sample_table(sampler)
    columns = sampler.open(sampler.shards[0], SAMPLE_TABLE).schema.names
    if set(filmstrips.COLUMNS) <= set(columns):
        return filmstrips.filmstrips(sampler)
    samples = locate(sampler, sampler.places(sheet_count(sampler)))
    if any(sample.image_suffix for sample in samples):
        return contact_sheet(sampler, samples)
    return _members(sampler, locate(sampler, sampler.places(_TAR_SAMPLES)))


def _records(sampler: Sampler) -> Drawn:
    kinds = {n: _kind(field) for n, field in fields_from_json(sampler.tables["fields"]).items()}
    names = list(kinds)[:MOST_FIELDS]
    records = sampler.records(names, _MOST_ROWS)
    fields = {name: [each[name] for each in records if name in each] for name in names}
    return Drawn(*draw_fields(sampler, fields, len(records), kinds), "Records")


def _kind(field: Field) -> str:
    lengths = ", ".join("varies" if each is None else str(each) for each in field.shape)
    return f"{field.dtype} ({lengths})" if lengths else field.dtype


def _members(sampler: Sampler, samples: list[LocatedSample]) -> Drawn:
    """Tars with no images. Whatever cannot be understood is shown by its size."""
    counts = Counter(suffix for sample in samples for suffix in sample.members)
    fields, kinds = {}, dict.fromkeys(counts, "")
    for suffix, _ in counts.most_common(_MOST_MEMBERS):
        having = [sample for sample in samples if suffix in sample.members]
        kinds[suffix], fields[suffix] = _member_values(sampler, having, suffix)
    return Drawn(*draw_fields(sampler, fields, len(samples), kinds), "Samples")


def _member_values(sampler: Sampler, samples: list[LocatedSample], suffix: str) -> tuple[str, Any]:
    most = _MOST_MEMBER if suffix.endswith("npy") else MOST_TEXT
    heads = sampler.folder.map(lambda sample: sample.read(suffix, most), samples)
    sizes = [sample.members[suffix].size for sample in samples]
    with suppress(SampleError):
        arrays = list(map(decode_npy, heads))
        (dtype, _), *others = {(each.dtype, each.ndim) for each in arrays}
        if dtype.kind in "biuf" and not others:
            sides = zip(*(each.shape for each in arrays), strict=True)
            shape = tuple(side[0] if len(set(side)) == 1 else None for side in sides)
            return _kind(Field(dtype.name, shape)), arrays
    with suppress(ValueError):
        if max(sizes) <= 18:
            return "number", list(map(int, heads))
    with suppress(ValueError):
        # Not `decode`, as the cut may fall inside a letter.
        texts = [codecs.getincrementaldecoder("utf-8")().decode(head) for head in heads]
        if not any("\0" in text for text in texts):
            return "text" if max(sizes) <= most else f"text, cut at {most:,} bytes", texts
    return "bytes", list(map(Size, sizes))


def _sample_table(sampler: Sampler) -> Drawn:
    """Files of the recipe's own format cannot be read here, but its sample table can."""

    def read(rows: ArrowRanges, start: int, stop: int) -> tuple[Mapping[str, str], dict[str, Any]]:
        kinds = {f.name: str(f.type) for f in rows.schema if not f.name.endswith("_hash")}
        columns = {}
        for name in list(kinds)[:MOST_FIELDS]:
            with suppress(TooLargeError):
                columns[name] = rows.column(name, start, stop)
        return kinds, columns

    runs = sampler.runs(SAMPLE_TABLE, _MOST_ROWS, read)
    kinds = runs[0][0]
    fields = {
        name: [_plain(v) for _, columns in runs for v in columns.get(name, ()) if v is not None]
        for name in list(kinds)[:MOST_FIELDS]
    }
    for name, values in fields.items():
        if len({isinstance(each, list) for each in values}) > 1:  # an empty list, or one with nulls
            fields[name] = [list(each) for each in values]
    count = sum(len(columns.get("key", ())) for _, columns in runs)
    own_first = dict(sorted(fields.items(), key=lambda item: item[0] in ("key", "source")))
    return Drawn(*draw_fields(sampler, own_first, count, kinds))


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, dict) else value
