"""Define the jobs that build, refresh and verify a dataset."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import dagster as dg

from shardyard_assets.building.build import BuildReport
from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.orchestration import steps
from shardyard_assets.orchestration.cleanup import RESOURCES, closed_with_run
from shardyard_assets.orchestration.instance import open_instance
from shardyard_assets.orchestration.names import VERIFY_PREFIX, Names
from shardyard_assets.orchestration.runs import dataset_tags
from shardyard_assets.progress import Progress
from shardyard_store.errors import UsageError


def build_op(
    names: Names,
    load: steps.LoadEntry,
    pool: str | None,
    progress: Progress | None = None,
    on_report: Callable[[BuildReport], object] = lambda report: None,
) -> dg.OpDefinition:
    """The op that builds a dataset's stale shards and publishes its release.

    It is a plain op because an asset job covers only one range of partitions, and not the release.
    """

    @dg.op(
        name=names.step("build"),
        ins={"parent": dg.In(dg.Nothing)},
        out=dg.Out(dg.Nothing),
        pool=pool,
        required_resource_keys=set(RESOURCES),
    )
    def build(context: dg.OpExecutionContext) -> Iterator[object]:
        events = steps.build_and_release(context, names, load, progress, on_report)
        yield from closed_with_run(context, events)

    return build


def build_job(names: Names, build: dg.OpDefinition) -> dg.JobDefinition:
    description = f"Builds the stale shards of `{names.dataset}`, and publishes a release."
    return _job(f"build_{names.group}", description, [names], build)


def refresh_job(
    names: Names, family: Sequence[DatasetEntry], builds: Mapping[str, dg.OpDefinition]
) -> dg.JobDefinition:
    """A job that builds a dataset and its descendants. A failed step skips only its descendants."""
    name = family[0].name

    def compose() -> None:
        done = {name: builds[name]()}
        for dataset in family[1:]:
            parents = [done[parent] for parent in dataset.parents if parent in done]
            done[dataset.name] = builds[dataset.name](parent=parents)

    description = f"Builds and publishes `{name}`, then each dataset derived from it."
    return _job(
        f"refresh_{names.group}", description, [names.of(each.name) for each in family], compose
    )


def verify_job(names: Names, load: steps.LoadEntry) -> dg.JobDefinition:
    @dg.op(name=names.step("verify"))
    def verify(context: dg.OpExecutionContext) -> None:
        steps.verify_latest(context, names, load)

    description = f"Verifies the checksum of every file in the latest release of `{names.dataset}`."
    return _job(f"{VERIFY_PREFIX}{names.group}", description, [names], verify)


def _job(
    name: str, description: str, datasets: Sequence[Names], compose: Callable[[], object]
) -> dg.JobDefinition:
    @dg.job(
        name=name,
        description=description,
        run_tags=dataset_tags(each.qualified for each in datasets),
        resource_defs=RESOURCES,
        executor_def=dg.in_process_executor,
    )
    def job() -> None:
        compose()

    return job


def build_through_dagster(dataset: DatasetEntry, catalog: Path, progress: Progress) -> BuildReport:
    """Run the dataset's build job in this process, and record the run for the UI."""
    reports: list[BuildReport] = []
    names = Names(dataset.name)
    build = build_op(names, lambda: dataset, dataset.traits.pool, progress, reports.append)
    job = build_job(names, build)
    with open_instance(catalog) as instance:
        try:
            job.execute_in_process(
                instance=instance,
                run_config={"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}},
            )
        except dg.DagsterExecutionInterruptedError:
            raise KeyboardInterrupt from None
        except dg.Failure as failure:
            if not reports:
                raise UsageError(failure.description) from None
    return reports[0]
