"""`shardyard fetch`"""

import typer
from rich.filesize import decimal

from shardyard.commands.options import AsJson, CatalogFile, Names
from shardyard.terminal import counted, say, say_error, say_json, terminal_progress


def fetch(names: Names = None, catalog: CatalogFile = None, as_json: AsJson = False) -> None:
    """Download sources without building, so that `build --offline` needs no network."""
    from shardyard_assets.building.fetch import fetch_dataset
    from shardyard_assets.catalog import load_catalog

    results = {}
    for dataset in load_catalog(catalog).select(names or ()):
        report = fetch_dataset(dataset, terminal_progress())
        results[dataset.name] = {
            "files": report.files,
            "bytes": report.bytes,
            "failed": report.failed,
        }
        if report.error:
            say_error(f"{dataset.name}: " + report.error)
        elif not as_json:
            done = f"downloaded {counted(report.files, 'file')}, {decimal(report.bytes)}"
            say(f"{dataset.name}: {done if report.files else 'nothing to download'}")
    if as_json:
        say_json({"datasets": results})
    if any(each["failed"] for each in results.values()):
        raise typer.Exit(1)
