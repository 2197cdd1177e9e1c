"""The model's `inputs`: finding them in a parent's samples, hashing them and reading them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.recipes.decoding.pixels import framed
from shardyard_assets.recipes.features.params import FeaturesParams
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.model_step.samples import ModelInput, SampleSource, Values
from shardyard_assets.recipes.model_step.stored_members import MemberDigests, fetch_image
from shardyard_assets.recipes.sample_hashes import MEDIA_HASH
from shardyard_store.errors import SampleError, UsageError, nearest_hint
from shardyard_store.formats.records.arrow_file import RECORDS_FILE
from shardyard_store.formats.records.fields import released_fields
from shardyard_store.formats.records.input_hashes import IMAGE, hash_input, image_hashes
from shardyard_store.formats.tar.captions import decode_captions
from shardyard_store.formats.tar.members import decode_label, find_image
from shardyard_store.hashing import hash_json
from shardyard_store.releases.released_shards import Sample, ShardSamples, read_verified
from shardyard_store.releases.sample_table import common_schema, conform
from shardyard_store.releases.tar_shards import TarContents, holds_tars

Places = Mapping[str, Sequence[str]]
"""For each input, its kind (image, column, field, member, label, text or texts) and stored name.

A column has, in place of a name, the type to convert it to if the shards differ in theirs.
"""
_MIXED_TYPES = (pa.float64(), pa.string())
_METADATA_TYPES = (pa.bool_(), pa.int64(), *_MIXED_TYPES)


@dataclass(frozen=True)
class FeatureInput(ModelInput):
    hashes: Mapping[str, str | None]
    """The hash of each input, as `Join` compares it. None if it is unknown."""


def find_places(
    names: Sequence[str], listing: Listing, view_columns: Sequence[str], subject: str
) -> tuple[Places, dict[str, str]]:
    """Say where a split of the parent keeps each input. `subject` names the split in an error.

    Also return the type of each column that may have another in other splits.
    """
    shards = [each.parent for each in listing.inputs if each.parent]
    bases, tables = [each.base.shard for each in shards], listing.facts["tables"]
    first: dict[str, Sequence[str]] = {}
    last: dict[str, Sequence[str]] = {}
    if holds_tars(bases):
        contents = TarContents.of(tables, bases)
        last = {suffix: ["member", suffix] for suffix in contents.suffixes}
        last |= {role: [role, suffix] for role, suffix in contents.roles.items()}
        if "text" in contents.roles:
            last["texts"] = ["texts", "txt"]
        if find_image(contents.suffixes):
            first[IMAGE] = [IMAGE, ""]
    elif all(RECORDS_FILE in each.files for each in bases):
        first = {name: ["field", name] for name in released_fields(tables, bases[0].id)}
    else:
        raise UsageError(
            f"{subject} is made by the recipe '{listing.facts['recipe']}', and has no samples "
            "that a model can read. In `from`, name a dataset of images, tars or records."
        )
    first |= {name: ["column", ""] for name in view_columns if name != IMAGE}
    if "text" in view_columns:
        first["texts"] = ["texts", "txt"]
    columns: dict[str, Sequence[str]] = {}
    for shard in shards:  # they may differ in their columns of metadata
        if all(name in first or name in columns for name in names):
            break
        table = shard.table()
        # A table of tars has `label` even if no sample does.
        filled = (name for name in table.column_names if table[name].null_count < len(table))
        columns |= {name: ["column", ""] for name in filled}
    known = last | columns | first
    for name in names:
        if name not in known and shards:
            raise UsageError(
                f"{subject} has no `{name}`. {nearest_hint(name, known)} Correct `inputs`, or "
                "leave that split out of `splits`."
            )
    places = {name: known[name] for name in names if name in known}
    split_types = {}
    if may_differ := [n for n, (kind, _) in places.items() if kind == "column" and n != "text"]:
        schemas = list(dict.fromkeys(shard.schema() for shard in shards))
        for column in common_schema(schemas):
            if column.name in may_differ and column.type in _METADATA_TYPES:
                split_types[column.name] = str(column.type)
            if column.name in may_differ and column.type in _MIXED_TYPES:
                types = {
                    each.field(column.name).type for each in schemas if column.name in each.names
                }
                places[column.name] = ["column", str(column.type) * (len(types) > 1)]
    return places, split_types


def with_common_types(
    places: Mapping[str, Places], types: Mapping[str, Mapping[str, str]]
) -> dict[str, Places]:
    """Have each column converted to one type in all splits. The arguments are by split."""
    common = common_schema(
        pa.schema({name: pa.type_for_alias(kind) for name, kind in own.items()})
        for own in types.values()
    )
    result = {split: dict(own) for split, own in places.items()}
    for column in common:
        for split, own in types.items():
            if own.get(column.name, str(column.type)) != str(column.type):
                result[split][column.name] = ["column", str(column.type)]
    return dict(result)


def read_inputs(job: ShardJob, params: FeaturesParams, reading: bool) -> Iterator[FeatureInput]:
    """Yield the samples of the job's parent shards."""
    for item in job.inputs():
        shard = _ParentInputs(job, item, params, reading)
        yield from map(shard.sample, range(len(shard)))


class _ParentInputs:
    """The inputs in one shard of the parent. Only a record's fields are read to be hashed."""

    def __init__(self, job: ShardJob, item: Input, params: FeaturesParams, reading: bool) -> None:
        assert item.parent
        self._places: Places = job.summary["places"]
        self._frame = params.frame
        needs_fields = any(kind == "field" for kind, _ in self._places.values())
        self._samples: ShardSamples | None = job.samples(item) if reading or needs_fields else None
        self._members = MemberDigests(item.parent) if holds_tars([item.parent.base.shard]) else None
        table = item.parent.table(read_verified, all_columns=True)
        wanted = {"key", "source", "content_hash", MEDIA_HASH, "text", *self._places}
        self._columns = table.select([n for n in table.column_names if n in wanted]).to_pydict()
        for name, (kind, common) in self._places.items():
            if kind == "column" and common:
                schema = pa.schema({name: pa.type_for_alias(common)})
                self._columns |= conform(table, schema).to_pydict()
        self._replaces_text = "text" in getattr(item.parent.selection(), "column_names", ())
        images = image_hashes(table)
        self._images = [] if images is None else images.to_pylist()

    def __len__(self) -> int:
        return len(self._columns["key"])

    def sample(self, row: int) -> FeatureInput:
        hashes: dict[str, str | None] = {}
        digests: dict[str, object] = {}
        for name, (kind, stored) in self._places.items():
            if kind == "column":
                digests[name] = hashes[name] = hash_input(self._column(name, row))
            elif kind == "texts" and self._replaces_text:
                digests[name], hashes[name] = hash_input(self._column("text", row)), None
            elif self._members and kind == IMAGE:
                digests[name] = self._members.image(row)
            elif self._members:
                digests[name], hashes[name] = self._members.member(row, stored), None
            elif self._samples:
                digests[name] = hashes[name] = hash_input(self._samples[row].fields.get(stored))
            if name == IMAGE:
                hashes[name] = self._images[row]
        key, source, content = (self._columns[n][row] for n in ("key", "source", "content_hash"))
        digest = hash_json(digests)
        origin = SampleSource(key, source, digest, self._column(MEDIA_HASH, row) or content)
        return FeatureInput(origin, digest, partial(self._fetch, row), hashes)

    def _column(self, name: str, row: int) -> Any:
        return self._columns[name][row] if name in self._columns else None

    def _fetch(self, row: int) -> Callable[[], Values]:
        assert self._samples
        sample, values, decode = self._samples[row], {}, None
        for name, (kind, stored) in self._places.items():
            if kind == IMAGE:
                decode = fetch_image(sample)
                continue
            value = (
                self._column(name, row) if kind == "column" else _value(sample, name, kind, stored)
            )
            if value is None:
                raise SampleError(f"it has no `{name}`")
            values[name] = value
        if decode is None:
            return values.copy
        # The copy leaves the decoder's buffer free for the next image.
        return lambda: values | {IMAGE: framed(decode(), self._frame).copy()}


def _value(sample: Sample, name: str, kind: str, stored: str) -> Any:
    if kind == "field":
        return sample.fields.get(stored)
    if kind == "texts" and "text" in sample.replaced:
        return [sample.replaced["text"]]
    if (member := sample.members.get(stored)) is None or kind == "member":
        return member
    try:
        if kind == "label":
            label = decode_label(member)
            return label if isinstance(label, int) else label.astype(np.float32)
        return decode_captions(member) if kind == "texts" else decode_captions(member, False)[0]
    except ValueError as error:
        raise SampleError(f"its '{stored}' is no {name}: {error}") from None
