"""Images with labels or captions, into WebDataset tars with an index."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets import sources
from shardyard_assets.boundaries import stable_runs
from shardyard_assets.inputs import Input, Listing, SplitSource
from shardyard_assets.recipes import Recipe, ShardJob
from shardyard_assets.recipes.images.annotations import COLUMNS, Annotator
from shardyard_assets.recipes.images.encoding import encode_image
from shardyard_assets.recipes.images.params import ImagesParams
from shardyard_assets.source_access import SourceAccess
from shardyard_store.errors import SampleError, SourceError
from shardyard_store.formats.arrow import map_table, table_to_bytes
from shardyard_store.formats.tar_index import INDEX_FILE, TAR_FILE
from shardyard_store.formats.tar_writer import TarWriter, confirm_index
from shardyard_store.locate import resolve_location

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
_TASKS = {"label": "classification", "captions": "retrieval"}


class ImagesRecipe(Recipe[ImagesParams]):
    Params = ImagesParams
    unit = "samples"

    def list_inputs(self, source: SplitSource, access: SourceAccess) -> Listing:
        folder = None
        if given := self.params.image_folder:
            folder = Path(resolve_location(given.replace("{split}", source.split), source.base))
        _, paths = access.paths(source)
        if len(paths) > 1:
            raise SourceError(f"{source.location} names several paths, where one is needed.")
        return sources.list_samples(sources.Request(source.split, paths[0], access, folder))

    def group(self, inputs: Sequence[Input]) -> list[Sequence[Input]]:
        keys, sizes = [each.key for each in inputs], [each.size for each in inputs]
        runs = stable_runs(keys, sizes, self.params.max_count, self.params.max_size)
        return [inputs[run] for run in runs]

    def summarise(self, inputs: Sequence[Input]) -> tuple[set[str], set[str]]:
        return {name for each in inputs for name in each.fields}, _labels(inputs)

    def merge(
        self, summaries: Mapping[str, list[Any]], facts: Mapping[str, Mapping[str, Any]]
    ) -> dict[str, Any]:
        parts = [part for split in summaries.values() for part in split]
        offered = sorted({_TASKS[name] for fields, _ in parts for name in fields})
        task = self.params.task or (offered[0] if offered else "none")
        if task not in (*offered, "none"):
            raise SourceError(
                f"`task` is {task}, but the source has nothing for that. "
                f"It offers: {', '.join([*offered, 'none'])}."
            )
        if task != "classification":
            return {"task": task, "classes": [], "templates": []}
        classes = self.params.classes or sorted({name for _, labels in parts for name in labels})
        return {"task": task, "classes": classes, "templates": self.params.templates or []}

    def depends_on(self, inputs: Sequence[Input], summary: Mapping[str, Any]) -> Mapping[str, Any]:
        # Only its own labels' numbers, so that a class added at the end leaves the others alone.
        annotator = Annotator(summary)
        numbers = {label: annotator.index(label) for label in _labels(inputs)}
        return {"task": summary["task"], "classes": numbers}

    def build(self, job: ShardJob) -> pa.Table:
        annotator = Annotator(job.summary)
        rows = []
        with open(job.folder / TAR_FILE, "wb", buffering=1 << 20) as file:
            tar = TarWriter(file)
            for each in job.inputs():
                try:
                    annotation = annotator.annotate(each.fields)
                    image = encode_image(job.read(each))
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
        (job.folder / INDEX_FILE).write_bytes(table_to_bytes(tar.index.table()))
        return pa.Table.from_pylist(rows, pa.schema(_COLUMNS | COLUMNS[job.summary["task"]]))

    def schema(self, summary: Mapping[str, Any]) -> "DataFrameSchema":
        from pandera.pyarrow import Check, Column, DataFrameSchema

        has_some = Check(
            lambda data: pc.greater(pc.list_value_length(data.table[data.key]), 0), name="not_empty"
        )
        checks = {
            "format": Check.isin(["jpg", "png", "webp"]),
            "width": Check.gt(0),
            "height": Check.gt(0),
            "label": Check.isin(range(len(summary["classes"]))),
            "captions": has_some,
        }
        columns = _COLUMNS | COLUMNS[summary["task"]]
        return DataFrameSchema(
            {name: Column(kind, checks.get(name)) for name, kind in columns.items()}, strict=True
        )

    def read_back(self, job: ShardJob) -> Sequence[str]:
        return confirm_index(job.folder / TAR_FILE, map_table(job.folder / INDEX_FILE))


def _labels(inputs: Sequence[Input]) -> set[str]:
    return {each.fields["label"] for each in inputs if "label" in each.fields}
