"""Keep Dagster's history true after a command that changes a store without a run."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from shardyard.terminal import say_error
from shardyard_assets.catalog import DatasetEntry, load_catalog
from shardyard_assets.orchestration.home import dagster_home
from shardyard_assets.releases.verify import VerifyReport
from shardyard_store.errors import ShardyardError
from shardyard_store.io.locate import catalog_path
from shardyard_store.releases.release import Release
from shardyard_store.releases.store import Store, StoredDataset


def show_in_dagster(
    stored: StoredDataset,
    catalog: Path | None,
    verified: tuple[Release, VerifyReport] | None = None,
) -> None:
    """Report `latest`, and what `verify` found in it, if the catalog has a history."""
    path = catalog_path(catalog)
    if not (dagster_home(path) / "dagster.yaml").exists() or not find_spec("dagster"):
        return
    if not (dataset := _entry(stored, path)):
        return
    from shardyard_assets.orchestration.jobs import report_command

    try:
        if not verified or verified[1].version == stored.pointers.read().latest:
            report_command(dataset, path, verified)
    except ShardyardError as error:  # the command itself has done its work
        say_error(f"Dagster's UI will not show this yet. {error}", "warning")


def _entry(stored: StoredDataset, catalog: Path) -> DatasetEntry | None:
    with suppress(ShardyardError):  # a store may be used with no catalog, or with another's
        dataset = load_catalog(catalog).datasets.get(stored.name)
        if dataset and Store(dataset.store).folder.location == stored.folder.location:
            return dataset
    return None
