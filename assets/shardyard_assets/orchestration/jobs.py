"""The jobs that build what is stale and publish it, and the one that verifies a release."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import dagster as dg

from shardyard_assets.building.build import BuildReport
from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.orchestration import steps
from shardyard_assets.orchestration.closing import RESOURCES, closed_with_run
from shardyard_assets.orchestration.instance import open_instance
from shardyard_assets.orchestration.names import VERIFY_PREFIX, Names
from shardyard_assets.orchestration.runs import dataset_tags
from shardyard_assets.progress import Progress
from shardyard_store.errors import UsageError


def build_op(
    name: str,
    load: steps.Load,
    progress: Progress | None = None,
    on_report: Callable[[BuildReport], object] = lambda report: None,
) -> dg.OpDefinition:
    """A plain op, since an asset job can cover only one range of partitions, and no release."""

    @dg.op(
        name=Names(name).step("build"),
        ins={"parent": dg.In(dg.Nothing)},
        out=dg.Out(dg.Nothing),
        required_resource_keys=set(RESOURCES),
    )
    def build(context: dg.OpExecutionContext) -> Iterator[object]:
        events = steps.build_and_release(context, name, load, progress, on_report)
        yield from closed_with_run(context, events)

    return build


def build_job(name: str, build: dg.OpDefinition) -> dg.JobDefinition:
    description = f"Builds the stale shards of `{name}`, and publishes a release."
    return _job(f"build_{Names(name).group}", description, [name], build)


def refresh_job(
    family: Sequence[DatasetEntry], builds: Mapping[str, dg.OpDefinition]
) -> dg.JobDefinition:
    """A step for each dataset. One that fails stops only those that are made from it."""
    name = family[0].name

    def wire() -> None:
        done = {name: builds[name]()}
        for dataset in family[1:]:
            done[dataset.name] = builds[dataset.name](parent=done[str(dataset.parent)])

    description = f"Builds and publishes `{name}`, then each dataset that is made from it."
    return _job(f"refresh_{Names(name).group}", description, [each.name for each in family], wire)


def verify_job(name: str, load: steps.Load) -> dg.JobDefinition:
    names = Names(name)

    @dg.op(name=names.step("verify"))
    def verify(context: dg.OpExecutionContext) -> None:
        steps.verify_latest(context, name, load)

    description = f"Reads every byte of the latest release of `{name}` against its checksum."
    return _job(f"{VERIFY_PREFIX}{names.group}", description, [name], verify)


def _job(
    name: str, description: str, datasets: Sequence[str], wire: Callable[[], object]
) -> dg.JobDefinition:
    @dg.job(
        name=name,
        description=description,
        run_tags=dataset_tags(datasets),
        resource_defs=RESOURCES,
        executor_def=dg.in_process_executor,
    )
    def job() -> None:
        wire()

    return job


def build_through_dagster(dataset: DatasetEntry, catalog: Path, progress: Progress) -> BuildReport:
    """Run the dataset's job in this process, in the history that the UI shows."""
    reports: list[BuildReport] = []
    job = build_job(dataset.name, build_op(dataset.name, lambda: dataset, progress, reports.append))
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
