"""Builds WebDataset tars, each with an index, from images with labels or captions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets.inputs.listing import Input, Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.recipes.boundaries import stable_runs
from shardyard_assets.recipes.class_counts import class_counts
from shardyard_assets.recipes.images.annotations import COLUMNS, Annotator
from shardyard_assets.recipes.images.encoding import encode_image
from shardyard_assets.recipes.images.params import ImagesParams
from shardyard_assets.recipes.images.sources import list_source
from shardyard_assets.recipes.images.sources.class_names import read_class_names, read_templates
from shardyard_assets.recipes.images.summary import LabelSummary, resolve_classes
from shardyard_assets.recipes.interface import Recipe
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.source_text import SourceText
from shardyard_store.errors import SampleError
from shardyard_store.formats.images.encoding import RAW_SUFFIX
from shardyard_store.formats.tar.index import INDEX_FILE, TAR_FILE, TarIndex
from shardyard_store.formats.tar.writer import TarWriter, confirm_index
from shardyard_store.io.arrow import map_table, table_to_bytes
from shardyard_store.io.locate import resolve_location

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


class ImagesRecipe(Recipe[ImagesParams]):
    Params = ImagesParams
    unit = "samples"

    def list_inputs(self, source: SplitSource, access: SourceAccess) -> Listing:
        listing = list_source(source, access, self.params)
        text, given = SourceText(access.cache, self.params.encoding), {}
        for name, read in (("classes", read_class_names), ("templates", read_templates)):
            value = getattr(self.params, name)
            if isinstance(value, str):
                value = read(Path(resolve_location(value, source.base)), text)
            given[f"given_{name}"] = value
        return text.report(replace(listing, facts={**listing.facts, **given}))

    def group(self, inputs: Sequence[Input]) -> list[Sequence[Input]]:
        keys, sizes = [each.key for each in inputs], [each.size for each in inputs]
        if self.params.image_format == "raw" and (frame := self.params.frame):
            sizes = [3 * frame[0] * frame[1]] * len(inputs)
        runs = stable_runs(keys, sizes, self.params.max_count, self.params.max_size)
        return [inputs[run] for run in runs]

    def summarise(self, inputs: Sequence[Input]) -> LabelSummary:
        return LabelSummary.of(inputs)

    def merge(
        self, summaries: Mapping[str, list[Any]], facts: Mapping[str, Mapping[str, Any]]
    ) -> dict[str, Any]:
        offers = [offer for split in summaries.values() for offer in split]
        return resolve_classes(self.params.task, offers, facts)

    def depends_on(self, inputs: Sequence[Input], summary: Mapping[str, Any]) -> Mapping[str, Any]:
        # A shard depends only on the numbers of its own labels, so appending a class leaves other
        # shards current. The class count matters for 0/1 vectors, and for the reasons of rejects.
        own = LabelSummary.of(inputs).labels
        numbers = [pair for pair in summary["numbers"] if pair[0] in own]
        needs_count = summary["task"] == "multilabel" or len(numbers) < len(own)
        return {
            "task": summary["task"],
            "classes": [numbers, needs_count * len(summary["classes"])],
        }

    def finish(self, summary: Mapping[str, Any], tables: Mapping[str, pa.Table]) -> dict[str, Any]:
        chosen = {name: summary[name] for name in ("task", "classes", "templates")}
        return chosen | class_counts(tables)

    def build(self, job: ShardJob) -> pa.Table:
        annotator = Annotator(job.summary)
        image_format, frame = self.params.image_format, self.params.frame
        rows = []
        with open(job.folder / TAR_FILE, "wb", buffering=1 << 20) as file:
            tar = TarWriter(file)
            for each in job.inputs():
                try:
                    annotation = annotator.annotate(each.fields)
                    image = encode_image(job.read(each), image_format, frame)
                except SampleError as error:
                    job.reject(each.key, each.source, str(error))
                    continue
                tar.add(each.key, {image.suffix: image.data, **annotation.members})
                rows.append(
                    {
                        "key": each.key,
                        "source": each.source,
                        "content_hash": job.digest(each),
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
        return pa.Table.from_pylist(rows, pa.schema(_COLUMNS | COLUMNS[job.summary["task"]]))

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
            {name: Column(kind, checks.get(name)) for name, kind in columns.items()}, strict=True
        )

    def read_back(self, job: ShardJob) -> Sequence[str]:
        return confirm_index(job.folder / TAR_FILE, map_table(job.folder / INDEX_FILE))
