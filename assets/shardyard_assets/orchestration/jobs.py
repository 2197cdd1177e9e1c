"""Define the jobs that build, refresh and verify a dataset, and record commands for the UI."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import dagster as dg

from shardyard_assets.building.build import BuildReport
from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.orchestration import steps
from shardyard_assets.orchestration.assets import release_asset
from shardyard_assets.orchestration.instance import open_instance
from shardyard_assets.orchestration.internals import AssetJob
from shardyard_assets.orchestration.names import VERIFY_PREFIX, Names
from shardyard_assets.orchestration.reporting import QUIET, Reporter, report_outside_run
from shardyard_assets.orchestration.runs import dataset_tags
from shardyard_assets.orchestration.specs import DatasetSpecs, default_specs
from shardyard_assets.progress import Progress
from shardyard_assets.releases.verify import VerifyReport
from shardyard_store.errors import UsageError
from shardyard_store.releases.release import Release

Job = dg.JobDefinition | AssetJob


def build_job(names: Names) -> AssetJob:
    description = f"Builds the stale shards of `{names.dataset}`, and publishes a release."
    return _releases_job(f"build_{names.group}", description, [names])


def refresh_job(names: Names, family: Sequence[DatasetEntry]) -> AssetJob:
    """A job that builds a dataset and its descendants. A failed step skips only its descendants."""
    description = f"Builds and publishes `{names.dataset}`, then each dataset derived from it."
    members = [names.of(each.name) for each in family]
    return _releases_job(f"refresh_{names.group}", description, members)


def verify_job(specs: DatasetSpecs, load: steps.LoadEntry) -> dg.JobDefinition:
    names = specs.names

    @dg.op(name=names.step("verify"), out={})
    def verify(context: dg.OpExecutionContext) -> Iterator[object]:
        yield from steps.verify_latest(context, specs, load)

    @dg.job(
        name=f"{VERIFY_PREFIX}{names.group}",
        description=f"Verifies every file in the latest release of `{names.dataset}`.",
        run_tags=dataset_tags([names.qualified]),
        executor_def=dg.in_process_executor,
    )
    def job() -> None:
        verify()

    return job


def _releases_job(name: str, description: str, datasets: Sequence[Names]) -> AssetJob:
    return dg.define_asset_job(
        name,
        [each.release for each in datasets],
        description=description,
        run_tags=dataset_tags(each.qualified for each in datasets),
        executor_def=dg.in_process_executor,
    )


def build_through_dagster(dataset: DatasetEntry, catalog: Path, progress: Progress) -> BuildReport:
    """Run the dataset's build job in this process, and record the run for the UI."""
    reports: list[BuildReport] = []
    specs = default_specs(dataset)
    release = release_asset(dataset, specs, lambda: dataset, progress, reports.append)
    job = build_job(specs.names)
    definitions = dg.Definitions(assets=[release], jobs=[job])
    with open_instance(catalog) as instance:
        try:
            definitions.resolve_job_def(job.name).execute_in_process(QUIET, instance)
        except dg.DagsterExecutionInterruptedError:
            raise KeyboardInterrupt from None
        except dg.Failure as failure:
            if not reports:
                raise UsageError(failure.description) from None
    return reports[0]


def report_command(
    dataset: DatasetEntry, catalog: Path, verified: tuple[Release, VerifyReport] | None
) -> None:
    """Show where a command has left `latest`, and what `verify` found in it.

    A dataset that has other keys in Dagster, or none yet, is left to its sensor.
    """
    specs = default_specs(dataset)
    with open_instance(catalog) as instance:
        if instance.get_latest_materialization_event(specs.release.key):
            reporter = Reporter(instance, specs, dataset)
            report_outside_run(instance, specs.names, reporter.latest())
            if verified:
                report_outside_run(instance, specs.names, reporter.verification(*verified))
