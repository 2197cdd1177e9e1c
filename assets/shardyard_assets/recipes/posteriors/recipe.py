"""Encodes motion clips or images, or packs a legacy dump, into Arrow records."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from shardyard_assets.inputs.listing import Input, Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.recipes.boundaries import stable_runs
from shardyard_assets.recipes.class_counts import class_counts
from shardyard_assets.recipes.interface import SchemaError
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.model_step.batches import Model
from shardyard_assets.recipes.model_step.earlier import EarlierShard
from shardyard_assets.recipes.model_step.recipe import ModelRecipe
from shardyard_assets.recipes.model_step.samples import SampleSource
from shardyard_assets.recipes.model_step.weights import find_weights
from shardyard_assets.recipes.posteriors import checks, dumps, motion
from shardyard_assets.recipes.posteriors import images as pictures
from shardyard_assets.recipes.posteriors.params import IMAGE_PARAMS, MOTION_PARAMS, PosteriorsParams
from shardyard_assets.recipes.posteriors.samples import EncoderInput
from shardyard_assets.recipes.records.base import Record, release_fields
from shardyard_assets.recipes.sample_hashes import MEDIA_HASH
from shardyard_assets.recipes.split_tables import SplitTable, by_shard
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.formats.posteriors import dump
from shardyard_store.formats.posteriors.record import (
    ANNOTATION_FIELDS,
    PLACEMENT,
    Floats,
    Moments,
    Posterior,
)
from shardyard_store.formats.records.fields import LACKING, Fields, fields_to_json, join_fields

if TYPE_CHECKING:
    from pandera.pyarrow import DataFrameSchema

_IN_SHARDS = ("kind", "normalization", "annotations", "channels")
_IN_RELEASE = ("kind", "normalization", "classes", "config")
_SIZES_DIFFER = "The images differ in size. Set `size` or `buckets` in `params`."
_SHARED_FACTS = {
    "kind": "kinds of source",
    "normalization": "Mean.npy and Std.npy",
    "weights": "weights, which were changed during listing",
}
"""The facts that must be equal in all splits, and how an error message describes each."""


class PosteriorsRecipe(ModelRecipe[PosteriorsParams, EncoderInput]):
    Params = PosteriorsParams
    unit = "inputs"
    not_in_results = frozenset({"annotations"})
    columns = checks.COLUMNS | {MEDIA_HASH: pa.string()}

    def list_inputs(self, source: SplitSource, access: SourceAccess) -> Listing:
        if source.parent:
            self._require_encoder(f"'{source.parent}'", unused=MOTION_PARAMS)
            kind, listing = "images", pictures.list_images(source, access)
        else:
            kind, listing = self._list_files(source, access)
        weights = find_weights(self.params, self.base, access)
        return replace(listing, facts={**listing.facts, "kind": kind, "weights": weights})

    def group(self, inputs: Sequence[Input]) -> list[Sequence[Input]]:
        if inputs[0].parent:
            return super().group(inputs)
        keys, sizes = [each.key for each in inputs], [each.size for each in inputs]
        runs = stable_runs(keys, sizes, self.params.max_count, self.params.max_size)
        return [inputs[run] for run in runs]

    def merge(
        self, summaries: Mapping[str, list[Any]], facts: Mapping[str, Mapping[str, Any]]
    ) -> dict[str, Any]:
        (first_split, first), *others = facts.items()
        for split, other in others:
            for name, what in _SHARED_FACTS.items():
                if first.get(name) != other.get(name):
                    raise SourceError(
                        f"The splits '{first_split}' and '{split}' have different {what}. "
                        "Make them match, or make each split a dataset of its own."
                    )
        summary = dict(first)
        if summary.pop("votes", None) is not None:
            votes = Counter(vote for each in facts.values() for vote in each["votes"])
            summary["channels"] = max(votes, key=votes.__getitem__, default=None)
        annotations = {split: each.get("annotations") for split, each in facts.items()}
        if any(each != first.get("annotations") for each in annotations.values()):
            summary["annotations by split"] = annotations
        return summary

    def summary_for(self, split: str, summary: Mapping[str, Any]) -> Mapping[str, Any]:
        own = summary.get("annotations by split")
        return {**summary, "annotations": own[split]} if own else summary

    def depends_on(self, inputs: Sequence[Input], summary: Mapping[str, Any]) -> Mapping[str, Any]:
        return _summary_subset(summary, _IN_SHARDS)

    def model_inputs(self, job: ShardJob, *, reading: bool) -> Iterator[EncoderInput]:
        if job.summary["kind"] == "motion":
            return motion.read_clips(job, self.params)
        return pictures.read_images(job, self.params, reading)

    def load(self, summary: Mapping[str, Any]) -> Model:
        from shardyard_assets.recipes.posteriors.encoding import EncoderModel

        return EncoderModel(self.params, self.base, summary["weights"])

    def earlier_digests(self, shard: EarlierShard) -> Sequence[str | None]:
        return pictures.earlier_digests(shard) if shard.parent else super().earlier_digests(shard)

    def records(self, job: ShardJob) -> Iterator[Record]:
        packing = job.summary["kind"] == "dump"
        for origin, posterior in dumps.read_dump(job) if packing else self._encoded(job):
            moments = posterior.moments and Moments(*map(self._as_stored_dtype, posterior.moments))
            stored = replace(
                posterior, latent=self._as_stored_dtype(posterior.latent), moments=moments
            )
            media = origin.media_hash or origin.content_hash
            columns = checks.describe(stored) | {MEDIA_HASH: media}
            yield Record(
                origin.key, origin.source, origin.content_hash, stored.to_record(), columns
            )

    def schema(self, summary: Mapping[str, Any]) -> "DataFrameSchema":
        captioned = summary["kind"] != "images" or "txt" in summary["annotations"]["members"]
        return checks.shard_schema(self.params, captioned=captioned)

    def check(self, tables: Mapping[str, pa.Table]) -> Sequence[str]:
        splits = by_shard(tables)
        warnings = checks.check_release(splits, self.params)
        fields = _merged_fields(_fields_by_split(splits))
        if fields and not {"length", "bucket"} & fields.keys() and not fields["latent"].stacks:
            raise SchemaError(_SIZES_DIFFER)
        return warnings

    def finish(self, summary: Mapping[str, Any], tables: Mapping[str, pa.Table]) -> dict[str, Any]:
        splits = by_shard(tables)
        fields = _merged_fields(own := _fields_by_split(splits))
        kept = _summary_subset(summary, _IN_RELEASE) | {"fields": fields_to_json(fields)}
        if lacking := _lacking_fields(fields, own):
            kept[LACKING] = lacking
        if self.params.buckets:
            kept["buckets"] = [list(each) for each in self.params.buckets]
        return kept | {"latents": checks.latent_statistics(splits)} | class_counts(splits)

    def _list_files(self, source: SplitSource, access: SourceAccess) -> tuple[str, Listing]:
        root, paths = access.paths(source)
        if len(paths) == 1 and (folder := motion.motion_root(paths[0])):
            self._require_encoder(source.location, unused=IMAGE_PARAMS)
            listing = motion.list_clips(folder, paths[0], source.split, self.params, access.cache)
            return "motion", listing
        if len(paths) == 1 and paths[0].is_dir():
            folder = dump.split_folder(paths[0], source.split)
            names = dump.sample_names(folder)
        else:
            folder, matched = root, set(paths)
            names = [name for name in dump.sample_names(root) if root / name in matched]
            names = names if all(path.parent == root for path in paths) else []
        self._require_dump(source, folder, names)
        return "dump", dumps.list_dump(folder, names, access.cache)

    def _require_dump(self, source: SplitSource, folder: Path, names: Sequence[str]) -> None:
        if not names:
            raise SourceError(
                f"{source.location} is neither a folder with {motion.CLIPS}/, nor one of .pt "
                "files. For images, build a dataset of them, and name that in `from`."
            )
        if self.params.encoder:
            raise UsageError(
                f"{folder} holds posteriors already. Leave `encoder` out to pack them."
            )

    def _require_encoder(self, source: str, unused: frozenset[str]) -> None:
        if self.params.encoder is None:
            raise UsageError(f"{source} must be encoded. Name an `encoder` in `params`.")
        if names := sorted(unused & self.params.model_fields_set):
            raise UsageError(f"`{names[0]}` has no meaning for {source}. Take it out of `params`.")

    def _encoded(self, job: ShardJob) -> Iterator[tuple[SampleSource, Posterior]]:
        shape = None
        for sample, result in self.results(job):
            moments, frames = Moments(result["mean"], result["logvar"]), result.get("frames")
            posterior = Posterior(
                result["latent"], moments, None, None, sample.captions, sample.label
            )
            if frames is not None:
                posterior = replace(posterior, length=len(moments.mean), frames=int(frames))
            elif self.params.buckets:
                posterior = replace(posterior, placement={name: result[name] for name in PLACEMENT})
            elif (shape := shape or moments.mean.shape) != moments.mean.shape:
                raise SourceError(_SIZES_DIFFER)
            yield sample.origin, posterior

    def _as_stored_dtype(self, values: Floats) -> Floats:
        with np.errstate(over="ignore"):  # the schema check reports overflow for each sample
            return values.astype(self.params.dtype, copy=False)


def _fields_by_split(splits: Mapping[str, SplitTable]) -> dict[str, Fields]:
    return {split: release_fields({split: table}) for split, table in splits.items()}


def _merged_fields(by_split: Mapping[str, Fields]) -> Fields:
    """Merge the fields of all splits, of which some may have no labels or captions."""
    found = {name: field for each in by_split.values() for name, field in each.items()}
    optional = {name: field for name, field in found.items() if name in ANNOTATION_FIELDS}
    joined, first = found, next(iter(by_split))
    for split, fields in by_split.items():
        if fields:
            joined = join_fields(joined, optional | fields, f"'{first}'", f"'{split}'")
    return joined


def _lacking_fields(fields: Fields, own: Mapping[str, Fields]) -> dict[str, list[str]]:
    lacking = {split: sorted(fields.keys() - each.keys()) for split, each in own.items() if each}
    return {split: names for split, names in lacking.items() if names}


def _summary_subset(summary: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """The named entries of the summary, plus the hash of the weights without their path."""
    chosen = {name: summary[name] for name in names if name in summary}
    return chosen | {"weights": summary["weights"].get("digest")}
