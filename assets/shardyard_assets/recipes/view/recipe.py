"""The `view` recipe. Each shard lists the rows that it selects of one shard of the parent."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets.inputs.listing import Input, Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.recipes.class_counts import class_counts
from shardyard_assets.recipes.interface import Prepared, RunTasks, SelectingRecipe
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.split_tables import by_shard
from shardyard_assets.recipes.view.across_shards import AcrossShards
from shardyard_assets.recipes.view.frames import only, release_schema
from shardyard_assets.recipes.view.joins import DatasetJoin, FileJoin, JoinedTable
from shardyard_assets.recipes.view.params import ViewParams, ViewSplit, names_dataset
from shardyard_assets.recipes.view.query import Query, as_spelled, expressions_of, names_in
from shardyard_assets.recipes.view.selection import Selector
from shardyard_assets.recipes.view.splits import Division, divisions_of, parent_split_of
from shardyard_store.errors import SourceError
from shardyard_store.io.arrow import table_to_bytes
from shardyard_store.releases.lineage import ancestors, origin_of
from shardyard_store.releases.manifest import SplitOrigin, View, ViewedSplit
from shardyard_store.releases.release import Release
from shardyard_store.releases.released_shards import shards_of
from shardyard_store.releases.views import LEFT_OUT_FILE, ROWS_FILE, shard_details


class ViewRecipe(SelectingRecipe[ViewParams]):
    Params = ViewParams
    Split = ViewSplit
    unit = "parent shards"

    def joins(self) -> dict[str, str]:
        join, dedupe = self.params.join, self.params.dedupe
        joined = {f"join.{alias}": ref for alias, ref in join.items() if names_dataset(ref)}
        against = enumerate(dedupe.against if dedupe else ())
        return joined | {f"dedupe.against.{number}": ref for number, ref in against}

    def other_sources(self) -> list[str]:
        return [location for location in self.params.join.values() if not names_dataset(location)]

    def check_splits(self, sources: Sequence[SplitSource]) -> None:
        divisions_of(sources)

    def list_inputs(self, source: SplitSource, access: SourceAccess) -> Listing:
        listing = access.parent_shards(replace(source, split=parent_split_of(source)))
        if listing.facts["recipe"] == "grid":
            raise SourceError(
                f"'{source.parent}' is a grid, whose times are no separate samples. To divide it, "
                "give its splits a `start` and an `end`."
            )
        return Listing([each._replace(fields={"split": source.split}) for each in listing.inputs])

    def prepare(
        self,
        sources: Sequence[SplitSource],
        inputs: Sequence[Input],
        access: SourceAccess,
        run_tasks: RunTasks,
    ) -> Prepared:
        parent = access.release(str(sources[0].parent))
        expressions = expressions_of(self.params, sources)
        for expression in expressions:
            expression.require_deterministic()
        divisions = divisions_of(sources)
        origins = {each.parent_split: origin_of(parent, each.parent_split) for each in divisions}
        schema = release_schema(parent, access.summaries)
        used = as_spelled(only(schema, names_in(expressions)), expressions)
        selectors = []
        for division in divisions:
            query = Query.of(self.params, division, used, origins[division.parent_split].draws)
            shards = shards_of(parent, division.parent_split)
            selectors += [Selector(shard, query, division) for shard in shards]

        joins = [self._join(alias, sources[0], origins, access) for alias in self.params.join]
        other_splits = (split for split in parent.manifest.splits if split not in origins)
        unread = [shard for split in other_splits for shard in shards_of(parent, split)]
        dedupe = self.params.dedupe
        work = AcrossShards(expressions, schema, unread, joins, dedupe, access, run_tasks)
        settings = [self.revision, self.params.for_version(), list(map(asdict, divisions))]
        draws = [origin.draws for origin in origins.values()]
        selectors, warnings = work.complete(selectors, [parent.ref, settings, draws])

        by_shard = {(name, s.parent.shard.id): s for s in selectors for name in s.division.splits}
        return Prepared(
            inputs=[
                each._replace(locator=by_shard[each.fields["split"], each.key]) for each in inputs
            ],
            summary={"tables": parent.manifest.tables},
            view=self._describe(parent, divisions, origins),
            warnings=[*warnings, *self._version_warnings(parent, access)],
        )

    def summary_for(self, split: str, summary: Mapping[str, Any]) -> Mapping[str, Any]:
        return {}

    def depends_on(self, inputs: Sequence[Input], summary: Mapping[str, Any]) -> Mapping[str, Any]:
        selector: Selector = inputs[0].locator
        query = selector.query
        return {
            "splits": [asdict(selector.division), query.columns.get("$draw")],
            "columns": [
                list(self.params.columns),
                query.schema.names,
                list(map(str, query.schema.types)),
            ],
            **{kind: piece.digest for kind, piece in selector.pieces.items()},
        }

    def build(self, job: ShardJob) -> pa.Table:
        [item] = job.inputs()
        selector: Selector = item.locator
        rows, left_out = selector.select(item.fields["split"])
        (job.folder / ROWS_FILE).write_bytes(table_to_bytes(rows))
        if len(left_out):
            (job.folder / LEFT_OUT_FILE).write_bytes(table_to_bytes(left_out))
        counts = pc.value_counts(left_out["cause"]).to_pylist()
        causes = {each["values"]: each["counts"] for each in counts}
        job.details |= shard_details(selector.parent.base.shard, rows, dict(sorted(causes.items())))
        return rows

    def finish(self, summary: Mapping[str, Any], tables: Mapping[str, pa.Table]) -> dict[str, Any]:
        found = {name: table for name, table in summary["tables"].items() if name != "class_counts"}
        found |= class_counts(by_shard(tables))
        if "label" in self.params.columns and found.get("classes"):
            counts = found.get("class_counts", {}).values()
            if not counts or max(map(len, counts)) > len(found["classes"]):
                found["classes"] = []  # the new labels are no numbers of the parent's classes
        return found

    def _join(
        self,
        alias: str,
        source: SplitSource,
        origins: Mapping[str, SplitOrigin],
        access: SourceAccess,
    ) -> JoinedTable:
        location = self.params.join[alias]
        if names_dataset(location):
            return DatasetJoin(alias, access.release(location), origins, access)
        source = replace(source, source=location, parent=None)
        _, paths = access.paths(source)
        if folder := next((path for path in paths if path.is_dir()), None):
            raise SourceError(
                f"`join.{alias}` names the folder {folder}. Name a file, or several with a glob."
            )
        return FileJoin(alias, source.location, paths, access)

    def _describe(
        self, parent: Release, divisions: Sequence[Division], origins: Mapping[str, SplitOrigin]
    ) -> View:
        splits: dict[str, ViewedSplit] = {}
        for division in divisions:
            origin = origins[division.parent_split]
            viewed = ViewedSplit(
                parent_split=division.parent_split,
                base_source=shards_of(parent, division.parent_split)[0].source,
                origin=origin.model_copy(update={"draws": origin.draws + division.draws_shares}),
            )
            splits |= dict.fromkeys(division.splits, viewed)
        above = parent.manifest.view
        replaced = {name.lower() for name in self.params.columns}
        inherited = [name for name in parent.manifest.view_columns if name.lower() not in replaced]
        return View(
            base=above.base if above else parent.ref,
            recipe=parent.manifest.base_recipe,
            columns=[*inherited, *self.params.columns],
            splits=splits,
        )

    def _version_warnings(self, parent: Release, access: SourceAccess) -> Iterator[str]:
        """Warn of a joined dataset that was computed from another version of these samples."""
        versions = {each.dataset.name: each.ref for each in ancestors(parent)}
        for key, ref in self.joins().items():
            for each in ancestors(access.release(ref)) if key.startswith("join.") else ():
                made_from = each.manifest.parent or ""
                if (ours := versions.get(made_from.partition("@")[0], made_from)) != made_from:
                    yield (
                        f"`{key}` was made from {made_from}, but the view's samples are those of "
                        f"{ours}. Its values may be out of date. Build '{each.dataset.name}' first."
                    )
                    break
