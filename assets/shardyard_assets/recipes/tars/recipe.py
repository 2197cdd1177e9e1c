"""Builds one shard per tar: an index with checksums, plus an unpacked copy if it is compressed."""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import pyarrow as pa

from shardyard_assets.inputs.listing import Input, Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.walking import normalize_name
from shardyard_assets.recipes.class_counts import class_counts
from shardyard_assets.recipes.decoding.params import DecodeParams, guess_warnings
from shardyard_assets.recipes.interface import Recipe
from shardyard_assets.recipes.job import ShardJob, file_of
from shardyard_assets.recipes.split_tables import by_shard
from shardyard_assets.recipes.tar_inputs import checked_listing
from shardyard_assets.recipes.tars.checks import check_sample, usual_members
from shardyard_assets.recipes.tars.redecoding import corrected_member
from shardyard_assets.recipes.tars.table import TableBuilder, is_described
from shardyard_assets.settings import ByteCount
from shardyard_store.errors import SampleError, SourceError
from shardyard_store.formats.tar.index import (
    INDEX_FILE,
    TAR_FILE,
    IndexBuilder,
    TarIndex,
    common_suffixes,
    with_checksums,
    with_decode_options,
)
from shardyard_store.formats.tar.stream import TAR_SUFFIXES, TarSamples, compression_in, unpacked
from shardyard_store.io.arrow import map_table, table_to_bytes
from shardyard_store.releases.shards import ShardRecord

if TYPE_CHECKING:
    from pandera.pyarrow import DataFrameSchema


class TarsParams(DecodeParams):
    members: list[str] | None = None
    """The suffixes that each sample must have. `image` means any image suffix."""
    decode: bool = True
    image_sizes: bool = False
    """Give the sample table `width` and `height` even for tars with no `txt` or `json`."""
    prefix_keys: bool = False
    """Put the tar's name before each key, for tars that use the same keys."""
    classes: list[str] | None = None
    max_unpacked: ByteCount | None = None

    not_in_fingerprint = frozenset({"classes"})
    not_in_version = frozenset({"max_unpacked"})


class TarsRecipe(Recipe[TarsParams]):
    Params = TarsParams
    unit = "tars"
    reads_source_in_place = True
    patch = 1

    def list_inputs(self, source: SplitSource, access: SourceAccess) -> Listing:
        return checked_listing(access.files(source, TAR_SUFFIXES))

    def build(self, job: ShardJob) -> pa.Table:
        [table] = [self._index(tar, job) for tar in job.inputs()]
        return table

    def schema(self, summary: Mapping[str, Any]) -> "DataFrameSchema":
        from pandera.pyarrow import Check, Column, DataFrameSchema

        return DataFrameSchema({"size": Column(pa.int64(), Check.ge(0))})

    def read_back(self, job: ShardJob) -> Sequence[str]:
        index = TarIndex(map_table(job.folder / INDEX_FILE))
        return [index.key(row) for row in range(len(index))]

    def correction(self, inputs: Sequence[Input], record: ShardRecord, access: SourceAccess) -> str:
        if record.patch < 1 and is_described(record.shard.details["suffixes"]):
            return "it gains its samples' text and metadata, in the sample table"
        if not self.params.decode:
            return ""
        return corrected_member(inputs[0], record, access, prefixed=self.params.prefix_keys)

    def check(self, tables: Mapping[str, pa.Table]) -> Sequence[str]:
        return guess_warnings(by_shard(tables))

    def finish(self, summary: Mapping[str, Any], tables: Mapping[str, pa.Table]) -> dict[str, Any]:
        return {"classes": self.params.classes or []} | class_counts(by_shard(tables))

    def _index(self, tar: Input, job: ShardJob) -> pa.Table:
        source = file_of(tar)
        with job.open(tar) as file:
            if kind := compression_in(file, source.path):
                with open(self._unpack(file, kind, tar, job.folder / TAR_FILE), "rb") as plain:
                    return self._index_samples(TarSamples(plain, source.path), tar, job)
            table = self._index_samples(TarSamples(file, source.path), tar, job)
        # The name as the file system spells it, relative to the manifest's `source`.
        name = "/".join(Path(source.path).parts[-1 - tar.source.count("/") :])
        if normalize_name(name) != tar.source:  # a download, which is named by its hash
            name = tar.source
        job.details |= {"tar": name, "size": source.size, "sha256": job.digest(tar)}
        return table

    def _index_samples(self, samples: TarSamples, tar: Input, job: ShardJob) -> pa.Table:
        """Write the index of the samples that pass their checks, and return their table."""
        params, found = self.params, samples.index
        index, checksums = IndexBuilder(), []
        rows = TableBuilder(tar.source, strict=params.decode)
        decoding = params.decode_options if params.decode else None
        required = params.members
        required = usual_members(found) if required is None else list(map(str.lower, required))
        for row, (key, members) in enumerate(samples):
            key = f"{tar.source}/{key}" if params.prefix_keys else key
            try:
                rows.add(key, members, check_sample(members, required, decoding))
            except SampleError as error:
                job.reject(key, tar.source, f"key '{key}': {error}")
                continue
            index.add(key, [(s, *found.span(n)) for s, n in found.members(row).items()])
            checksums.append([zlib.crc32(data) for data in members.values()])
        checked = with_checksums(index.table(), checksums)
        checked = with_decode_options(checked, params.decode_options)
        job.details |= {"suffixes": common_suffixes(checked), "passed_over": samples.passed_over}
        (job.folder / INDEX_FILE).write_bytes(table_to_bytes(checked))
        return rows.table(described=params.image_sizes or is_described(job.details["suffixes"]))

    def _unpack(self, packed: BinaryIO, kind: str, tar: Input, target: Path) -> Path:
        source = file_of(tar)
        limit = self.params.max_unpacked or max(10**9, 20 * source.size)
        with open(target, "wb") as file:
            for chunk in unpacked(packed, kind, source.path):
                if file.tell() + len(chunk) > limit:
                    raise SourceError(
                        f"{source.path} unpacks to more than the limit of {limit:,} bytes. "
                        "If you trust it, raise `max_unpacked` in the dataset's `params`."
                    )
                file.write(chunk)
        return target
