"""Previews for any recipe, chosen by the files that the release's shards hold.

A user's recipe is never imported here, because a manifest must not be able to name code to run.
"""

import codecs
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shardyard_assets.previews import filmstrips
from shardyard_assets.previews.arrow_ranges import ArrowRanges, RowsTooLargeError
from shardyard_assets.previews.contact_sheet import contact_sheet, images_per_sheet
from shardyard_assets.previews.content import Drawing
from shardyard_assets.previews.fields import MAX_FIELDS, ByteCount, draw_fields
from shardyard_assets.previews.sampler import MAX_SAMPLE_BYTES, Sampler, drawable
from shardyard_assets.previews.tar_samples import MAX_TEXT_BYTES, LocatedSample, locate
from shardyard_store.errors import SampleError
from shardyard_store.formats.npy import decode_npy
from shardyard_store.formats.records.arrow_file import RECORDS_FILE
from shardyard_store.formats.records.fields import Field, fields_from_json
from shardyard_store.formats.tar.index import INDEX_FILE
from shardyard_store.releases.shards import SAMPLE_TABLE
from shardyard_store.releases.views import ROLE_MEMBERS, superseded_fields

_MAX_ROWS = 2048
_TAR_SAMPLES, _MAX_MEMBERS = 64, 6
_MAX_MEMBER_BYTES = MAX_SAMPLE_BYTES // _TAR_SAMPLES // _MAX_MEMBERS


def draw(sampler: Sampler) -> Drawing:
    if sampler.has_file(RECORDS_FILE) and "fields" in sampler.tables:
        return _draw_records(sampler)
    if not sampler.has_file(INDEX_FILE):
        return _draw_sample_table(sampler)
    columns = sampler.open(sampler.shards[0], SAMPLE_TABLE).schema.names
    if set(filmstrips.COLUMNS) <= set(columns) and not sampler.is_subset:
        return filmstrips.filmstrips(sampler)
    samples = locate(sampler, sampler.positions(images_per_sheet(sampler)))
    if any(sample.image_suffix for sample in samples):
        return contact_sheet(sampler, samples)
    return _draw_members(sampler, locate(sampler, sampler.positions(_TAR_SAMPLES)))


def _draw_records(sampler: Sampler) -> Drawing:
    stored = fields_from_json(sampler.tables["fields"])
    hidden = superseded_fields(sampler.view_columns, stored)
    types = {name: _type_name(field) for name, field in stored.items() if name not in hidden}
    types |= dict.fromkeys(sampler.view_columns, "column of the view")
    names = list(types)[:MAX_FIELDS]
    records = sampler.records(names, _MAX_ROWS)
    fields = {name: [each[name] for each in records if name in each] for name in names}
    return Drawing(*draw_fields(sampler, fields, len(records), types), "Records")


def _type_name(field: Field) -> str:
    lengths = ", ".join("varies" if each is None else str(each) for each in field.shape)
    return f"{field.dtype} ({lengths})" if lengths else field.dtype


def _draw_members(sampler: Sampler, samples: list[LocatedSample]) -> Drawing:
    """Draw the members of tars that hold no images."""
    counts = Counter(suffix for sample in samples for suffix in sample.names())
    fields, types = {}, dict.fromkeys(counts, "")
    for suffix, _ in counts.most_common(_MAX_MEMBERS):
        with_member = [sample for sample in samples if suffix in sample.names()]
        types[suffix], fields[suffix] = _member_values(sampler, with_member, suffix)
    for name in sampler.view_columns:
        shown = ROLE_MEMBERS.get(name, name)
        types[shown] = "column of the view"
        fields[shown] = [
            drawable(s.replaced[name]) for s in samples if s.replaced[name] is not None
        ]
    return Drawing(*draw_fields(sampler, fields, len(samples), types), "Samples")


def _member_values(sampler: Sampler, samples: list[LocatedSample], suffix: str) -> tuple[str, Any]:
    """The type and the values of one member: arrays, numbers, text, or else just sizes."""
    limit = _MAX_MEMBER_BYTES if suffix.endswith("npy") else MAX_TEXT_BYTES
    heads = sampler.folder.map(lambda sample: sample.head(suffix, limit), samples)
    sizes = [sample.size(suffix) for sample in samples]
    with suppress(SampleError):
        arrays = list(map(decode_npy, heads))
        (dtype, _), *others = {(each.dtype, each.ndim) for each in arrays}
        if dtype.kind in "biuf" and not others:
            dimensions = zip(*(each.shape for each in arrays), strict=True)
            shape = tuple(lengths[0] if len(set(lengths)) == 1 else None for lengths in dimensions)
            return _type_name(Field(dtype.name, shape)), arrays
    with suppress(ValueError):
        if max(sizes) <= 18:
            return "number", list(map(int, heads))
    with suppress(ValueError):
        # An incremental decoder accepts text that was cut in the middle of a character.
        texts = [codecs.getincrementaldecoder("utf-8")().decode(head) for head in heads]
        if not any("\0" in text for text in texts):
            return "text" if max(sizes) <= limit else f"text, cut at {limit:,} bytes", texts
    return "bytes", list(map(ByteCount, sizes))


def _draw_sample_table(sampler: Sampler) -> Drawing:
    """Draw the sample table's columns, for shards in a format that only their recipe can read."""

    def read(rows: ArrowRanges, start: int, stop: int) -> tuple[Mapping[str, str], dict[str, Any]]:
        types = {f.name: str(f.type) for f in rows.schema if not f.name.endswith("_hash")}
        columns = {}
        for name in list(types)[:MAX_FIELDS]:
            with suppress(RowsTooLargeError):
                columns[name] = rows.column(name, start, stop)
        return types, columns

    runs = sampler.read_runs(SAMPLE_TABLE, _MAX_ROWS, read)
    types = runs[0][0]
    fields = {
        name: [
            _struct_as_text(v)
            for _, columns in runs
            for v in columns.get(name, ())
            if v is not None
        ]
        for name in list(types)[:MAX_FIELDS]
    }
    for name, values in fields.items():
        # Numbers come as arrays, but as a list if there are none or some are null.
        if len({isinstance(each, list) for each in values}) > 1:
            fields[name] = [list(each) for each in values]
    count = sum(len(columns.get("key", ())) for _, columns in runs)
    # Every sample table has `key` and `source`, so the recipe's own columns go first.
    ordered = dict(sorted(fields.items(), key=lambda item: item[0] in ("key", "source")))
    return Drawing(*draw_fields(sampler, ordered, count, types))


def _struct_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, dict) else value
