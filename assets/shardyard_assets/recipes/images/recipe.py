"""Builds WebDataset tars, each with an index, from images with labels or captions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets.inputs.listing import Input, Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.recipes.boundaries import stable_runs
from shardyard_assets.recipes.class_counts import class_counts
from shardyard_assets.recipes.decoding.params import guess_warnings, with_guesses
from shardyard_assets.recipes.images import from_parent
from shardyard_assets.recipes.images.annotations import COLUMNS, Annotator
from shardyard_assets.recipes.images.encoding import encode_image
from shardyard_assets.recipes.images.params import ImagesParams
from shardyard_assets.recipes.images.redecoding import corrected_image
from shardyard_assets.recipes.images.sources.class_names import (
    read_class_names,
    read_templates,
    similar_classes,
)
from shardyard_assets.recipes.images.sources.labels import fields_of
from shardyard_assets.recipes.images.sources.metadata import has_metadata, read_metadata
from shardyard_assets.recipes.images.sources.tar_captions import MULTILINE
from shardyard_assets.recipes.images.split_listing import (
    list_split,
    with_lines_as_captions,
    without_metadata,
)
from shardyard_assets.recipes.images.summary import (
    LabelSummary,
    resolve_classes,
    without_annotations,
)
from shardyard_assets.recipes.interface import Recipe
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.source_text import SourceText
from shardyard_assets.recipes.split_tables import SplitTable, by_shard
from shardyard_assets.spilling.containers import column
from shardyard_store.errors import SampleError
from shardyard_store.formats.images.encoding import RAW_SUFFIX
from shardyard_store.formats.tar.index import INDEX_FILE, TAR_FILE, TarIndex
from shardyard_store.formats.tar.metadata import METADATA_SUFFIX, scalar_fields
from shardyard_store.formats.tar.writer import TarWriter, confirm_index
from shardyard_store.io.arrow import map_table, table_to_bytes
from shardyard_store.io.locate import resolve_location
from shardyard_store.releases.sample_table import with_metadata
from shardyard_store.releases.shard_list import MULTILINE_CAPTIONS
from shardyard_store.releases.shards import ShardRecord

if TYPE_CHECKING:
    from pandera.pyarrow import DataFrameSchema

_COLUMNS = {
    "key": pa.string(),
    "source": pa.string(),
    "content_hash": pa.string(),
    "format": pa.string(),
    "width": pa.int32(),
    "height": pa.int32(),
}


class _SourceImage(NamedTuple):
    """A sample of a source or of a parent. Reading it may raise SampleError."""

    key: str
    source: str
    fields: Mapping[str, Any]
    content: Callable[[], tuple[bytes, str]]
    """Reads the encoded image, and its hash."""
    metadata: Callable[[], tuple[bytes, Any] | None]


class ImagesRecipe(Recipe[ImagesParams]):
    Params = ImagesParams
    unit = "samples"
    patch = 1
    derives = True

    def list_inputs(self, source: SplitSource, access: SourceAccess) -> Listing:
        if source.parent:
            listing = from_parent.list_parent(source, access)
        else:
            listing = list_split(source, access, self.params)
        if not self.params.keep_metadata:
            listing = without_metadata(listing)
        if self.params.captions_per_line:
            listing = with_lines_as_captions(listing)
        text, given = SourceText(access.cache, self.params.encoding), {}
        for name, read in (("classes", read_class_names), ("templates", read_templates)):
            value = getattr(self.params, name)
            if isinstance(value, str):
                value = read(Path(resolve_location(value, source.base)), text)
            given[f"given_{name}"] = value
        return text.report(replace(listing, facts={**listing.facts, **given}))

    def group(self, inputs: Sequence[Input]) -> list[Sequence[Input]]:
        if inputs and inputs[0].parent:
            return super().group(inputs)
        keys = column(inputs, "key")
        frame = self.params.frame if self.params.image_format == "raw" else None
        sizes = (3 * frame[0] * frame[1] if frame else each.size for each in inputs)
        runs = stable_runs(keys, sizes, self.params.max_count, self.params.max_size)
        return [inputs[run] for run in runs]

    def summarise(self, inputs: Sequence[Input]) -> LabelSummary:
        return LabelSummary.of(from_parent.each_sample(inputs))

    def merge(
        self, summaries: Mapping[str, list[Any]], facts: Mapping[str, Mapping[str, Any]]
    ) -> dict[str, Any]:
        splits = {name: LabelSummary.union(shards) for name, shards in summaries.items()}
        return resolve_classes(self.params.task, splits, facts)

    def summary_warnings(self, summary: Mapping[str, Any]) -> Sequence[str]:
        return () if self.params.classes else similar_classes(summary.get("classes", ()))

    def summary_for(self, split: str, summary: Mapping[str, Any]) -> Mapping[str, Any]:
        return without_annotations() if split in summary.get("unannotated", ()) else summary

    def depends_on(self, inputs: Sequence[Input], summary: Mapping[str, Any]) -> Mapping[str, Any]:
        # A shard depends only on the numbers of its own labels, so appending a class leaves other
        # shards current. The class count matters for 0/1 vectors, and for the reasons of rejects.
        own = LabelSummary.of(from_parent.each_sample(inputs)).labels
        numbers = [pair for pair in summary["numbers"] if pair[0] in own]
        needs_count = summary["task"] == "multilabel" or len(numbers) < len(own)
        return {
            "task": summary["task"],
            "classes": [numbers, needs_count * len(summary["classes"])],
            # The inputs' fields cover it already. It is here so that a plan can name it.
            **({"metadata": True} if any(map(has_metadata, fields_of(inputs))) else {}),
            **({"metadata": False} if inputs[0].parent and not self.params.keep_metadata else {}),
        }

    def correction(self, inputs: Sequence[Input], record: ShardRecord, access: SourceAccess) -> str:
        return corrected_image(inputs, record, self.params)

    def check(self, tables: Mapping[str, pa.Table]) -> Sequence[str]:
        annotated = _annotated(tables)
        what = (
            "captions"
            if any("captions" in x.schema.names for x in annotated.values())
            else "labels"
        )
        return guess_warnings(by_shard(tables)) + [
            f"The split '{split}' has no {what}, and is published without them."
            for split in tables
            if annotated and split not in annotated
        ]

    def finish(self, summary: Mapping[str, Any], tables: Mapping[str, pa.Table]) -> dict[str, Any]:
        chosen = {name: summary[name] for name in ("task", "classes", "templates")}
        return chosen | class_counts(_annotated(tables))

    def build(self, job: ShardJob) -> pa.Table:
        annotator = Annotator(job.summary)
        image_format, frame = self.params.image_format, self.params.frame
        options = self.params.decode_options
        rows, metadata_rows, guesses = [], [], []
        with open(job.folder / TAR_FILE, "wb", buffering=1 << 20) as file:
            tar = TarWriter(file)
            for each in self._images(job):
                try:
                    annotation = annotator.annotate(each.fields)
                    members, metadata = dict(annotation.members), None
                    if found := each.metadata():
                        members[METADATA_SUFFIX], metadata = found
                    data, digest = each.content()
                    image = encode_image(data, image_format, frame, options)
                except SampleError as error:
                    job.reject(each.key, each.source, str(error))
                    continue
                tar.add(each.key, {image.suffix: image.data, **members})
                guesses.append(image.assumed_max)
                metadata_rows.append(scalar_fields(metadata))
                if MULTILINE in each.fields and "txt" in members:
                    job.details[MULTILINE_CAPTIONS] = True
                rows.append(
                    {
                        "key": each.key,
                        "source": each.source,
                        "content_hash": digest,
                        "format": image.suffix,
                        "width": image.width,
                        "height": image.height,
                        **annotation.columns,
                    }
                )
            tar.finish()
        index = tar.checked_index()
        job.details["suffixes"] = TarIndex(index).suffixes
        (job.folder / INDEX_FILE).write_bytes(table_to_bytes(index))
        table = pa.Table.from_pylist(rows, pa.schema(_COLUMNS | COLUMNS[job.summary["task"]]))
        return with_metadata(with_guesses(table, guesses), metadata_rows)

    def _images(self, job: ShardJob) -> Iterator[_SourceImage]:
        for each in job.inputs():
            if not each.parent:
                content, metadata = partial(_read, each, job), partial(_metadata, each, job)
                yield _SourceImage(each.key, each.source, each.fields, content, metadata)
                continue
            samples = job.samples(each)
            for sample, fields in zip(samples, from_parent.annotations(each.parent), strict=True):
                yield _SourceImage(
                    sample.key,
                    sample.source,
                    fields,
                    partial(from_parent.image_of, sample),
                    partial(from_parent.metadata_of, sample)
                    if self.params.keep_metadata
                    else lambda: None,
                )

    def schema(self, summary: Mapping[str, Any]) -> "DataFrameSchema":
        from pandera.pyarrow import Check, Column, DataFrameSchema

        not_empty = Check(
            lambda data: pc.greater(pc.list_value_length(data.table[data.key]), 0), name="not_empty"
        )
        checks = {
            "format": Check.isin(["jpg", "png", "webp", RAW_SUFFIX]),
            "width": Check.gt(0),
            "height": Check.gt(0),
            "label": Check.isin(range(len(summary["classes"]))),
            "captions": not_empty,
        }
        columns = _COLUMNS | COLUMNS[summary["task"]]
        return DataFrameSchema(
            {name: Column(kind, checks.get(name)) for name, kind in columns.items()}
        )

    def read_back(self, job: ShardJob) -> Sequence[str]:
        return confirm_index(job.folder / TAR_FILE, map_table(job.folder / INDEX_FILE))


def _read(item: Input, job: ShardJob) -> tuple[bytes, str]:
    return job.read(item), job.digest(item)


def _metadata(item: Input, job: ShardJob) -> tuple[bytes, Any] | None:
    return read_metadata(item, job) if has_metadata(item.fields) else None


def _annotated(tables: Mapping[str, pa.Table]) -> dict[str, SplitTable]:
    """The tables of the splits that have labels or captions."""
    names = {name for columns in COLUMNS.values() for name in columns}
    splits = by_shard(tables)
    return {split: table for split, table in splits.items() if names & {*table.schema.names}}
