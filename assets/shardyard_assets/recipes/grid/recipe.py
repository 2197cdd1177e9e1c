"""The `grid` recipe. A sample is one time, and a shard is a Zarr store of consecutive times."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets.inputs.listing import Input, Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.progress import Advance
from shardyard_assets.recipes.grid.listing import READER_REVISION, Lister, TimeLocation
from shardyard_assets.recipes.grid.params import GridParams, GridSplit
from shardyard_assets.recipes.grid.summary import FINDINGS, merge_scans
from shardyard_assets.recipes.interface import ANNOTATIONS, ScanningRecipe
from shardyard_assets.recipes.job import ShardJob
from shardyard_store.formats.grids.grid import Grid
from shardyard_store.formats.grids.metadata import is_metadata_table
from shardyard_store.formats.grids.packed import stored_type

if TYPE_CHECKING:
    from pandera.pyarrow import DataFrameSchema

_MAX_SPAN_BYTES = 2 << 30
_MAX_SPAN_TIMES = 128
_NOT_IN_SHARDS = ("units", "step", ANNOTATIONS, FINDINGS)


class GridRecipe(ScanningRecipe[GridParams]):
    Params = GridParams
    Split = GridSplit
    unit = "times"

    def __init__(self, params: GridParams, base: Path) -> None:
        super().__init__(params, base)
        self._lister: Lister | None = None

    def list_inputs(self, source: SplitSource, access: SourceAccess) -> Listing:
        if self._lister is None or not self._lister.uses(access):
            self._lister = Lister(self.params, access)
        return self._lister.list_times(source)

    def group(self, inputs: Sequence[Input]) -> list[Sequence[Input]]:
        """Count spans from the split's start, so that appending times changes only the last."""
        # Keys do not sort by time once a year has five digits.
        inputs = sorted(inputs, key=lambda each: each.locator.seconds)
        fitting = _MAX_SPAN_BYTES // inputs[0].locator.settings.state_bytes
        count = self.params.max_count or max(1, min(_MAX_SPAN_TIMES, fitting))
        return [inputs[start : start + count] for start in range(0, len(inputs), count)]

    def scan_key(self, inputs: Sequence[Input]) -> object:
        locations: list[TimeLocation] = [each.locator for each in inputs]
        first = locations[0]
        times = [(each.stamp, each.in_statistics, bool(each.previous)) for each in locations]
        previous = first.previous and first.previous.stamp
        return [READER_REVISION, first.settings.channels.names, times, previous]

    def scan(
        self, split: str, inputs: Sequence[Input], advance: Advance
    ) -> tuple[Sequence[str], Mapping[str, Any]]:
        from shardyard_assets.recipes.grid.span import Span

        return Span(inputs).scan(self.base, advance)

    def merge(
        self, summaries: Mapping[str, list[Any]], facts: Mapping[str, Mapping[str, Any]]
    ) -> dict[str, Any]:
        return merge_scans(summaries, facts, self.params)

    def depends_on(self, inputs: Sequence[Input], summary: Mapping[str, Any]) -> Mapping[str, Any]:
        needs = {
            name: value
            for name, value in summary.items()
            if name not in _NOT_IN_SHARDS and not is_metadata_table(name)
        }
        findings, digests = summary.get(FINDINGS, {}), {each.digest for each in inputs}
        if empty := digests.intersection(findings.get("empty", ())):
            needs["list of empty times"] = sorted(empty)
        if digests.intersection(findings.get("implicit", ())):
            # The first release misread such cells. This lets a plan give that as its reason.
            needs["the right reading of missing values and absent chunks"] = READER_REVISION
        return needs

    def summary_warnings(self, summary: Mapping[str, Any]) -> Sequence[str]:
        return list(summary.get(FINDINGS, {}).get("warnings", ()))

    def build(self, job: ShardJob) -> pa.Table:
        from shardyard_assets.recipes.grid.span import Span

        return Span(job.all_inputs).pack(job, self.base)

    def schema(self, summary: Mapping[str, Any]) -> "DataFrameSchema":
        from pandera.pyarrow import Check, Column, DataFrameSchema

        return DataFrameSchema(
            {"seconds": Column(pa.int64(), unique=True), "missing": Column(pa.int64(), Check.ge(0))}
        )

    def read_back(self, job: ShardJob) -> Sequence[str]:
        from shardyard_assets.recipes.grid.checks import check_packed

        return check_packed(job.folder, Grid.from_tables(job.summary), stored_type(job.summary))

    def check(self, tables: Mapping[str, pa.Table]) -> Sequence[str]:
        gaps = {name: each.filter(pc.field("missing") > 0) for name, each in tables.items()}
        return [
            f"In '{split}', {pc.sum(rows['missing']).as_py():,} values on water are NaN, at "
            f"{len(rows):,} times from {rows['key'][0]} on. They are read as their channel's mean."
            for split, rows in gaps.items()
            if len(rows)
        ]

    def finish(self, summary: Mapping[str, Any], tables: Mapping[str, pa.Table]) -> dict[str, Any]:
        if self._lister:
            self._lister.discard_chunks()  # every span is built, so no worker needs them again
        return {name: value for name, value in summary.items() if name != FINDINGS}
