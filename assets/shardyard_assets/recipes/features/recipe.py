"""Stores what a model computes for each sample of a release, as Arrow records."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from shardyard_assets.inputs.listing import Input, Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.recipes.features.inputs import (
    FeatureInput,
    find_places,
    read_inputs,
    with_common_types,
)
from shardyard_assets.recipes.features.params import FeaturesParams
from shardyard_assets.recipes.features.phash import PerceptualHash
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.model_step.batches import Model, ModelError
from shardyard_assets.recipes.model_step.recipe import ModelRecipe
from shardyard_assets.recipes.model_step.weights import find_weights
from shardyard_assets.recipes.records.base import Record
from shardyard_assets.recipes.sample_hashes import MEDIA_HASH
from shardyard_store.errors import SourceError
from shardyard_store.formats.records.arrow_file import RECORDS_FILE, RecordFile
from shardyard_store.formats.records.fields import BYTES, BFloat16, fields_from_json, stored_value
from shardyard_store.formats.records.input_hashes import IMAGE, INPUT_PREFIX, input_column

if TYPE_CHECKING:
    from pandera.pyarrow import DataFrameSchema

_RESERVED = ("key", "split", "source", "content_hash", MEDIA_HASH, "fields")
"""The columns that the sample table has already."""


class FeaturesRecipe(ModelRecipe[FeaturesParams, FeatureInput]):
    """Stores a model's results as records, whose `content_hash` is the digest of their inputs."""

    Params = FeaturesParams
    unit = "shards"
    not_in_results = frozenset({"places"})

    @property
    def columns(self) -> Mapping[str, pa.DataType]:  # type: ignore[override]
        return dict.fromkeys([MEDIA_HASH, *map(input_column, self.params.input_names)], pa.string())

    def schema(self, summary: Mapping[str, Any]) -> "DataFrameSchema":
        from pandera.pyarrow import DataFrameSchema

        return DataFrameSchema({})  # the fields are checked as they are stored

    def list_inputs(self, source: SplitSource, access: SourceAccess) -> Listing:
        listing = access.parent_shards(source)
        release = access.release(str(source.parent))
        view_columns = release.manifest.view_columns
        subject = f"The split '{source.split}' of {release.ref}"
        places, types = find_places(self.params.input_names, listing, view_columns, subject)
        fields = fields_from_json(listing.facts["tables"].get("fields", {}))
        ragged = [
            name
            for name, (kind, _) in places.items()
            if (kind == IMAGE and not self.params.size)
            or (kind == "field" and None in fields[name].shape)
        ]
        weights = find_weights(self.params, self.base, access)
        facts = {"places": places, "types": types, "ragged": ragged, "weights": weights}
        return replace(listing, facts=facts)

    def merge(
        self, summaries: Mapping[str, list[Any]], facts: Mapping[str, Mapping[str, Any]]
    ) -> dict[str, Any]:
        first, *others = facts.values()
        if any(each["weights"] != first["weights"] for each in others):
            raise SourceError("The weights were changed during listing. Run the build again.")
        places = with_common_types(
            {split: each["places"] for split, each in facts.items()},
            {split: each["types"] for split, each in facts.items()},
        )
        return {"places": places, "ragged": first["ragged"], "weights": first["weights"]}

    def summary_for(self, split: str, summary: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**summary, "places": summary["places"][split]}

    def depends_on(self, inputs: Sequence[Input], summary: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**summary, "weights": summary["weights"].get("digest")}

    def model_inputs(self, job: ShardJob, *, reading: bool) -> Iterator[FeatureInput]:
        return read_inputs(job, self.params, reading)

    def load(self, summary: Mapping[str, Any]) -> Model:
        if self.params.kind == "phash":
            return PerceptualHash()
        from shardyard_assets.recipes.features.torch_models import TorchModel

        return TorchModel(self.params, self.base, summary)

    def records(self, job: ShardJob) -> Iterator[Record]:
        for sample, result in self.results(job):
            origin = sample.origin
            fields = {
                name: self._stored(name, value, origin.key)
                for name, value in result.items()
                if (name, isinstance(value, str) and value) != ("key", origin.key)
            }
            columns = {input_column(name): each for name, each in sample.hashes.items()}
            columns[MEDIA_HASH] = origin.media_hash
            yield Record(origin.key, origin.source, origin.content_hash, fields, columns)

    def build(self, job: ShardJob) -> pa.Table:
        """Add the scalar fields to the sample table."""
        table = super().build(job)
        file = RecordFile(job.folder / RECORDS_FILE)
        for name, field in file.fields().items():
            if not field.shape and field.dtype != BYTES:
                column = file.column(name)
                is_text = pa.types.is_large_string(column.type)
                table = table.append_column(name, column.cast(pa.string()) if is_text else column)
        return table.combine_chunks()

    def finish(self, summary: Mapping[str, Any], tables: Mapping[str, pa.Table]) -> dict[str, Any]:
        return super().finish({"weights": summary["weights"].get("digest")}, tables)

    def _stored(self, name: object, value: object, key: str) -> object:
        """Check one value of a result, and give floats the dtype in which they are stored."""
        subject = f"The model {self.params.model} returned"
        if str(name).lower() in _RESERVED or str(name).startswith(INPUT_PREFIX):
            raise ModelError(
                f"{subject} '{name}', which is a column of the sample table. Rename it."
            )
        try:
            field, array = stored_value(value)
        except ValueError as error:
            raise ModelError(
                f"{subject} a '{name}' for '{key}' that cannot be stored: {error}"
            ) from None
        if not field.dtype.startswith("float"):
            return value
        if not np.isfinite(array).all():
            raise ModelError(
                f"{subject} NaN or infinity in '{name}' for '{key}'. Fix the model, or leave that "
                "sample out with a view."
            )
        # A number is compared in SQL, and takes little room, so it keeps its precision.
        dtype = self.params.dtype if field.shape else np.promote_types(array.dtype, np.float32).name
        with np.errstate(over="ignore"):
            stored = BFloat16.of(array) if dtype == "bfloat16" else array.astype(dtype, copy=False)
        if not np.isfinite(stored.widened() if isinstance(stored, BFloat16) else stored).all():
            raise ModelError(
                f"{subject} a '{name}' for '{key}' that is too large for {dtype}. "
                "Set another `dtype` in `params`."
            )
        return stored
