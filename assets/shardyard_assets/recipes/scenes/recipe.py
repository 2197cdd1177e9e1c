"""The `scenes` recipe. It featurises HoHo's tars, or imports legacy shards, into Arrow records."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets.inputs.listing import Input, Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.recipes.job import ShardJob, file_of
from shardyard_assets.recipes.records.base import Record, RecordRecipe
from shardyard_assets.recipes.scenes.featuriser import featurise
from shardyard_assets.recipes.scenes.listing import list_scenes
from shardyard_assets.recipes.scenes.params import ScenesParams
from shardyard_assets.recipes.tar_inputs import checked_listing, samples_of
from shardyard_store.errors import SampleError, SourceError
from shardyard_store.formats.hoho.legacy import read_legacy_shard
from shardyard_store.formats.hoho.samples import decode_wds_sample
from shardyard_store.formats.hoho.scenes import scene_key, stored_scene
from shardyard_store.hashing import hash_bytes, hash_json

if TYPE_CHECKING:
    from pandera.pyarrow import DataFrameSchema

_SIZE_FIELDS = {"n_pts": "scene_xyz", "k_verts": "verts_gt"}
"""Maps each size parameter to the field whose length it sets."""


class ScenesRecipe(RecordRecipe[ScenesParams]):
    Params = ScenesParams
    columns = dict.fromkeys([*_SIZE_FIELDS, "n_gt_verts", "skipped_views"], pa.int32())

    def list_inputs(self, source: SplitSource, access: SourceAccess) -> Listing:
        return checked_listing(list_scenes(source, access, self.params))

    def merge(
        self, summaries: Mapping[str, list[Any]], facts: Mapping[str, Mapping[str, Any]]
    ) -> dict[str, Any]:
        splits = {bool(found.get("legacy")): split for split, found in facts.items()}
        if len(splits) > 1:
            raise SourceError(
                f"The split '{splits[True]}' has legacy shards, and '{splits[False]}' has tars. "
                "Their records come from different featurisers. Make two datasets of them, or set "
                "`legacy: true` if every split has legacy shards."
            )
        unused = self.params.for_version().keys() - {"cache_version", *_SIZE_FIELDS}
        if True in splits and unused:
            raise SourceError(
                f"Legacy shards are imported as they are, so `{min(unused)}` would have no effect. "
                "Remove it, or build from the tars."
            )
        return {"legacy": True in splits}

    def records(self, job: ShardJob) -> Iterator[Record]:
        for each in job.inputs():
            yield from (self._imported if job.summary["legacy"] else self._featurised)(each, job)

    def schema(self, summary: Mapping[str, Any]) -> "DataFrameSchema":
        from pandera.pyarrow import Check, Column, DataFrameSchema

        return DataFrameSchema(
            {name: Column(kind, Check.ge(0)) for name, kind in self.columns.items()}
        )

    def check(self, tables: Mapping[str, pa.Table]) -> Sequence[str]:
        super().check(tables)
        scenes = pa.concat_tables(tables.values())
        for name, field in _SIZE_FIELDS.items() if len(scenes) else ():
            stated = getattr(self.params, name)
            size, wanted = scenes[name][0].as_py(), f"that of '{scenes['key'][0]}'"
            if name in self.params.model_fields_set:
                size, wanted = stated, f"`{name}`"
            for row in scenes.filter(pc.field(name) != size).slice(0, 1).to_pylist():
                raise SourceError(
                    f"The field '{field}' of '{row['key']}' in {row['source']} has the length "
                    f"{row[name]}, and {wanted} is {size}. Legacy shards are imported as they are: "
                    "keep those of one size, or build from the tars."
                )
        return [*_scene_warnings(scenes), *_missing_tar_warnings(tables)]

    def _featurised(self, tar: Input, job: ShardJob) -> Iterator[Record]:
        for sample in samples_of(tar, job):
            try:
                scene = decode_wds_sample({**sample.members, "__key__": sample.key})
                featurised = featurise(scene, self.params)
            except SampleError as error:
                job.reject(sample.key, tar.source, f"'{sample.key}': {error}")
            else:
                yield _record(
                    featurised.record, tar, sample.content_hash(), featurised.skipped_views
                )

    def _imported(self, shard: Input, job: ShardJob) -> Iterator[Record]:
        records = read_legacy_shard(Path(file_of(shard).path), shard.fields["count"])
        for number, record in enumerate(records):
            try:
                scene = stored_scene(record)
            except ValueError as error:
                key = scene_key(record.get("order_id", f"#{number}"))
                job.reject(key, shard.source, f"'{key}': {error}")
            else:
                arrays = (each for each in scene.values() if isinstance(each, np.ndarray))
                yield _record(scene, shard, hash_json([hash_bytes(a.tobytes()) for a in arrays]), 0)


def _record(scene: Mapping[str, Any], source: Input, content: str, skipped_views: int) -> Record:
    columns = {name: len(scene[field]) for name, field in _SIZE_FIELDS.items()}
    columns |= {"n_gt_verts": int(scene["n_gt_verts"]), "skipped_views": skipped_views}
    return Record(scene_key(scene["order_id"]), source.source, content, scene, columns)


def _scene_warnings(scenes: pa.Table) -> Iterator[str]:
    """Warn of scenes with too many vertices, no wireframe, or views that have no camera."""
    vertices = pc.field("n_gt_verts")
    for condition, message in (
        (vertices > pc.field("k_verts"), "verts_gt holds only the first k_verts vertices"),
        (vertices == 0, "The wireframe is empty"),
        (pc.field("skipped_views") > 0, "Views that have no camera are left out"),
    ):
        if keys := scenes.filter(condition)["key"].to_pylist():
            yield f"{message} in {len(keys):,} of {len(scenes):,} scenes, such as '{keys[0]}'."


def _missing_tar_warnings(tables: Mapping[str, pa.Table]) -> Iterator[str]:
    """Warn of splits whose tars' numbers have gaps."""
    for split, table in tables.items():
        names = pc.unique(table["source"]).to_pylist()
        numbers = {int(m[1]) for name in names if (m := re.search(r"dataset-(\d+)\.tar", name))}
        if gaps := [number - 1 for number in numbers if number and number - 1 not in numbers]:
            yield (
                f"The split '{split}' has scenes from only {len(numbers):,} of the tars numbered "
                f"0 to {max(numbers)}: none come from dataset-{min(gaps):04d}.tar, for one."
            )
