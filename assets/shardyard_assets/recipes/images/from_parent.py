"""The images of another release, for an `images` dataset that is made `from:` it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardyard_assets.inputs.listing import Input, Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.recipes.images.sources.metadata import as_json, encode_metadata
from shardyard_assets.recipes.images.sources.tar_captions import MULTILINE
from shardyard_assets.recipes.tar_inputs import parent_tars
from shardyard_store.errors import SampleError
from shardyard_store.formats.tar.index import explain_no_image
from shardyard_store.formats.tar.members import find_image
from shardyard_store.formats.tar.metadata import METADATA_SUFFIX, parse_metadata
from shardyard_store.hashing import hash_bytes
from shardyard_store.releases.released_shards import ReleasedShard, Sample
from shardyard_store.releases.views import ROLE_MEMBERS


def list_parent(source: SplitSource, access: SourceAccess) -> Listing:
    listing = parent_tars(source, access)
    tables = listing.facts["tables"]
    return replace(listing, facts={x: tables.get(x) or None for x in ("classes", "templates")})


def each_sample(inputs: Sequence[Input]) -> Sequence[Input]:
    """Replace a parent's shards with an input for each sample, which has only its annotation."""
    if not inputs or not inputs[0].parent:
        return inputs
    shards = (each.parent for each in inputs if each.parent)
    return [Input("", "", fields=fields) for shard in shards for fields in annotations(shard)]


def annotations(shard: ReleasedShard) -> Iterator[dict[str, Any]]:
    """Each sample's label or captions, in the form that a source's listing gives them."""
    stored, table = shard.stored_table(), shard.table()
    lists = {x: stored[x].to_pylist() for x in ("labels", "captions") if x in stored.column_names}
    scalars = {x: table[x].to_pylist() for x in ("label", "text") if x in table.column_names}
    for row in range(len(table)):
        fields = {x: cells[row] for x, cells in (lists | scalars).items() if cells[row] is not None}
        if text := fields.pop("text", None):
            fields.setdefault("captions", [text])
            if fields["captions"] == [text] and len(text.splitlines()) > 1:
                fields[MULTILINE] = True
        yield fields


def image_of(sample: Sample) -> tuple[bytes, str]:
    """The encoded image, and its hash."""
    if (suffix := find_image(sample.members)) is None:
        raise SampleError(f"it has {explain_no_image(sample.members)}")
    return (data := sample.members[suffix]), hash_bytes(data)


def metadata_of(sample: Sample) -> tuple[bytes, Any] | None:
    """The sample's `json` member and its value, with any columns that a view has added."""
    added: Mapping[str, Any] = {
        name: value.hex() if isinstance(value, bytes) else as_json(value)
        for name, value in sample.replaced.items()
        if name not in ROLE_MEMBERS
    }
    member = sample.members.get(METADATA_SUFFIX)
    value = {} if member is None else parse_metadata(member)
    if not added:
        return None if member is None else (member, value)
    merged = {**(value if isinstance(value, dict) else {METADATA_SUFFIX: value}), **added}
    return encode_metadata(merged), merged
