"""The `scenes` recipe. It featurises HoHo's tars, or imports legacy shards, into Arrow records."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets.inputs.listing import Input, Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.unpacking import PendingError
from shardyard_assets.recipes.job import ShardJob, file_of
from shardyard_assets.recipes.records.base import Record, RecordRecipe
from shardyard_assets.recipes.scenes.colmap_zip import read_zipped_images
from shardyard_assets.recipes.scenes.featuriser import Featurised, featurise
from shardyard_assets.recipes.scenes.listing import list_scenes
from shardyard_assets.recipes.scenes.matching import match_exactly, match_views
from shardyard_assets.recipes.scenes.params import ScenesParams
from shardyard_assets.recipes.split_tables import SplitTable, all_shards, by_shard
from shardyard_assets.recipes.tar_inputs import checked_listing, parent_tars, samples_of
from shardyard_store.errors import SampleError, SourceError
from shardyard_store.formats.hoho.legacy import read_legacy_shard
from shardyard_store.formats.hoho.names import parse_shard_name
from shardyard_store.formats.hoho.samples import decode_wds_sample, order_id_of, view_ids
from shardyard_store.formats.hoho.scenes import scene_key, stored_scene
from shardyard_store.formats.tar.stream import open_tar
from shardyard_store.hashing import hash_bytes, hash_json
from shardyard_store.releases.shards import ShardRecord

if TYPE_CHECKING:
    from pandera.pyarrow import DataFrameSchema

_SIZE_FIELDS = {"n_pts": "scene_xyz", "k_verts": "verts_gt"}
"""Maps each size parameter to the field whose length it sets."""
_UNMATCHED = "unmatched_views"


class ScenesRecipe(RecordRecipe[ScenesParams]):
    Params = ScenesParams
    derives = True
    patch = 1  # at 0, views were matched only by `match_exactly`
    columns = dict.fromkeys([*_SIZE_FIELDS, "n_gt_verts", "skipped_views"], pa.int32()) | {
        _UNMATCHED: pa.string()
    }

    def list_inputs(self, source: SplitSource, access: SourceAccess) -> Listing:
        if source.parent:
            return parent_tars(source, access)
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

    def correction(self, inputs: Sequence[Input], record: ShardRecord, access: SourceAccess) -> str:
        [tar] = inputs
        if parse_shard_name(Path(tar.source).name):
            return ""  # a legacy shard, which is not featurised
        if (file := tar.file or access.downloads.local(tar.digest)) is None:
            raise PendingError("its tar must be downloaded, to check how its views match COLMAP's")
        with open_tar(file.path, shown_as=tar.source) as samples:
            for sample in map(samples.sample, range(len(samples))):
                if _matches_loosely(sample.key, sample.names(), sample.get("colmap.zip")):
                    return f"its views' matches in COLMAP are corrected, as in '{sample.key}'"
        return ""

    def build(self, job: ShardJob) -> pa.Table:
        table = super().build(job)
        # The column is left out where it is empty, so that such a shard's checksum is the same at
        # every patch level.
        return (
            table.drop_columns(_UNMATCHED) if table[_UNMATCHED].null_count == len(table) else table
        )

    def records(self, job: ShardJob) -> Iterator[Record]:
        for each in job.inputs():
            yield from (self._imported if job.summary["legacy"] else self._featurised)(each, job)

    def schema(self, summary: Mapping[str, Any]) -> "DataFrameSchema":
        from pandera.pyarrow import Check, Column, DataFrameSchema

        counts = {name: Column(kind, Check.ge(0)) for name, kind in self.columns.items()}
        unmatched = Column(pa.string(), nullable=True, required=False)
        return DataFrameSchema(counts | {_UNMATCHED: unmatched})

    def check(self, tables: Mapping[str, pa.Table]) -> Sequence[str]:
        super().check(tables)
        splits = by_shard(tables)
        if (first := next(all_shards(splits.values()), None)) is None:
            return []
        for name, field in _SIZE_FIELDS.items():
            stated = getattr(self.params, name)
            size, wanted = first[name][0].as_py(), f"that of '{first['key'][0]}'"
            if name in self.params.model_fields_set:
                size, wanted = stated, f"`{name}`"
            if row := _matching(splits, name, pc.field(name) != size)[1]:
                raise SourceError(
                    f"The field '{field}' of '{row['key']}' in {row['source']} has the length "
                    f"{row[name]}, and {wanted} is {size}. Legacy shards are imported as they are: "
                    "keep those of one size, or build from the tars."
                )
        return [*_scene_warnings(splits), *_missing_tar_warnings(splits)]

    def _featurised(self, tar: Input, job: ShardJob) -> Iterator[Record]:
        for sample in samples_of(tar, job):
            try:
                scene = decode_wds_sample({**sample.members, "__key__": sample.key})
                featurised = featurise(scene, self.params)
            except SampleError as error:
                job.reject(sample.key, tar.source, f"'{sample.key}': {error}")
            else:
                yield _record(featurised, tar, sample.content_hash())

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
                content = hash_json([hash_bytes(each.tobytes()) for each in arrays])
                yield _record(Featurised(scene, skipped_views=0, unmatched=""), shard, content)


def _matches_loosely(key: str, members: Iterable[str], zipped: bytes | None) -> bool:
    """Whether `match_views` gives a scene another result than `match_exactly` does."""
    try:
        images = read_zipped_images(zipped) if zipped else {}
    except SampleError:
        return False  # the scene is rejected before its views are matched
    scene = (view_ids(members), order_id_of(key), images)
    try:
        return match_views(*scene) != match_exactly(*scene)
    except SampleError:
        return True


def _record(featurised: Featurised, source: Input, content: str) -> Record:
    scene = featurised.record
    columns = {name: len(scene[field]) for name, field in _SIZE_FIELDS.items()} | {
        "n_gt_verts": int(scene["n_gt_verts"]),
        "skipped_views": featurised.skipped_views,
        _UNMATCHED: featurised.unmatched or None,
    }
    return Record(scene_key(scene["order_id"]), source.source, content, scene, columns)


def _matching(
    splits: Mapping[str, SplitTable], column: str, condition: pc.Expression
) -> tuple[int, dict[str, Any]]:
    """Count the scenes that meet a condition on `column`, and return the first one's row."""
    count, first = 0, dict[str, Any]()
    for table in all_shards(each for each in splits.values() if column in each.schema.names):
        if column in table.column_names and len(found := table.filter(condition)):
            count, first = count + len(found), first or found[:1].to_pylist()[0]
    return count, first


def _scene_warnings(splits: Mapping[str, SplitTable]) -> Iterator[str]:
    """Warn of scenes with too many vertices, no wireframe, or views that cannot be used."""
    scenes = sum(split.samples for split in splits.values())
    count, first = _matching(splits, _UNMATCHED, pc.field(_UNMATCHED).is_valid())
    if count:
        yield (
            f"No view matches an image of COLMAP's in {count:,} of {scenes:,} "
            f"scenes, so COLMAP's points have no labels there. '{first['key']}' has "
            f"{first[_UNMATCHED]}. An image's name must contain its view's id."
        )
    vertices = pc.field("n_gt_verts")
    for condition, message in (
        (vertices > pc.field("k_verts"), "verts_gt holds only the first k_verts vertices"),
        (vertices == 0, "The wireframe is empty"),
        (pc.field("skipped_views") > 0, "Views that have no camera are left out"),
    ):
        count, first = _matching(splits, "key", condition)
        if count:
            yield f"{message} in {count:,} of {scenes:,} scenes, such as '{first['key']}'."


def _missing_tar_warnings(splits: Mapping[str, SplitTable]) -> Iterator[str]:
    """Warn of splits whose tars' numbers have gaps."""
    for split, tables in splits.items():
        names = {name for table in tables for name in pc.unique(table["source"]).to_pylist()}
        numbers = {int(m[1]) for name in names if (m := re.search(r"dataset-(\d+)\.tar", name))}
        if gaps := [number - 1 for number in numbers if number and number - 1 not in numbers]:
            yield (
                f"The split '{split}' has scenes from only {len(numbers):,} of the tars numbered "
                f"0 to {max(numbers)}: none come from dataset-{min(gaps):04d}.tar, for one."
            )
