"""Building one shard: the work that an engine hands to a worker."""

import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardyard_assets.checks.shard_checks import check_reads_back, check_schema
from shardyard_assets.planning.fingerprint import Method, fingerprint
from shardyard_assets.planning.layout import Part
from shardyard_assets.progress import Advance
from shardyard_assets.recipes.interface import SelectingRecipe
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.registry import code_of, find_recipe
from shardyard_store.errors import SourceError
from shardyard_store.hashing import hash_file
from shardyard_store.io.arrow import table_to_bytes
from shardyard_store.releases.arrays import ArrayFiles
from shardyard_store.releases.shards import (
    SAMPLE_TABLE,
    Shard,
    ShardRecord,
    StoredFile,
    shard_checksum,
)
from shardyard_store.releases.store import StoredDataset


@dataclass(frozen=True)
class BuiltShard:
    record: ShardRecord
    digests: list[str]
    """The hash of each input, which the plan may not have known."""
    computed: int
    """The number of samples that went through a model."""


@dataclass(frozen=True)
class ShardTask:
    stored: StoredDataset
    base: Path
    params: Mapping[str, Any]
    """Plain values, because a user's class cannot be unpickled until its folder is on sys.path."""
    summary: Mapping[str, Any]
    method: Method
    part: Part

    def run(self, advance: Advance) -> BuiltShard:
        """Build the shard in a scratch folder, check it, and only then add it to the store."""
        start = time.perf_counter()
        inputs = list(self.part.inputs)
        recipe_class = find_recipe(self.method.recipe, self.base)
        recipe = recipe_class(recipe_class.Params.model_validate(self.params), self.base)
        summary = ArrayFiles.of_releases(self.stored).load(self.summary)
        with (
            self.stored.folder.scratch() as scratch,
            closing(ShardJob(inputs, summary, scratch, advance)) as job,
        ):
            table = recipe.build(job)
            _require_planned_code(code_of(self.method.recipe, recipe), self.method.code)
            digests = [job.digest(each) for each in inputs]
            if not isinstance(recipe, SelectingRecipe):
                check_schema(table, recipe.schema(self.summary))
                check_reads_back(table, recipe, job)
                (scratch / SAMPLE_TABLE).write_bytes(table_to_bytes(table))

            paths = (path for path in scratch.rglob("*") if path.is_file())
            drafts = dict(sorted((path.relative_to(scratch).as_posix(), path) for path in paths))
            files = {
                name: StoredFile(size=path.stat().st_size, sha256=hash_file(path))
                for name, path in drafts.items()
            }
            made_from = self.method.made_from(inputs, digests)
            shard = Shard(
                id=self.part.id,
                fingerprint=fingerprint(made_from),
                checksum=shard_checksum(files, job.details),
                samples=table.num_rows,
                rejected=len(job.rejects),
                files=files,
                details=job.details,
            )
            record = ShardRecord(
                shard=shard,
                made_from=made_from,
                rejects=sorted(job.rejects, key=lambda reject: reject.key),
                seconds=round(time.perf_counter() - start, 3),
                patch=recipe.patch,
            )
            self.stored.add_shard(record, drafts)
        return BuiltShard(record, digests, job.computed)


def _require_planned_code(found: Mapping[str, str], planned: Mapping[str, str]) -> None:
    if any(found.get(name) != digest for name, digest in planned.items()):
        raise SourceError("Your code was edited during the build. Run the build again.")
    if unseen := sorted(found.keys() - planned.keys()):
        raise SourceError(
            f"Your code imports '{unseen[0]}' through a change to sys.path, so edits to it cannot "
            "be tracked. Import it by its path from the catalog's folder, or set PYTHONPATH."
        )
