"""The job that builds what is stale in one dataset and publishes it."""

from collections.abc import Callable, Iterator
from pathlib import Path

import dagster as dg

from shardyard_assets.build import BuildReport
from shardyard_assets.catalog import Dataset
from shardyard_assets.orchestration import steps
from shardyard_assets.orchestration.closing import RESOURCES, closed_with_run
from shardyard_assets.orchestration.instance import open_instance
from shardyard_assets.orchestration.names import Names
from shardyard_assets.progress import Progress
from shardyard_store.errors import UsageError


def build_job(
    name: str,
    load: steps.Load,
    progress: Progress | None = None,
    on_report: Callable[[BuildReport], object] = lambda report: None,
) -> dg.JobDefinition:
    """A plain op, since an asset job can cover only one range of partitions, and no release."""
    group = Names(name).group

    @dg.op(name=f"{group}_build", out={}, required_resource_keys=set(RESOURCES))
    def build(context: dg.OpExecutionContext) -> Iterator[object]:
        events = steps.build_and_release(context, load, progress, on_report)
        yield from closed_with_run(context, events)

    @dg.job(
        name=f"build_{group}",
        description=f"Builds the stale shards of `{name}`, and publishes a release.",
        resource_defs=RESOURCES,
        executor_def=dg.in_process_executor,
    )
    def job() -> None:
        build()

    return job


def build_through_dagster(dataset: Dataset, catalog: Path, progress: Progress) -> BuildReport:
    """Run the dataset's job in this process, in the history that the UI shows."""
    reports: list[BuildReport] = []
    job = build_job(dataset.name, lambda: dataset, progress, reports.append)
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
