"""`shardyard ui`"""

from typing import Annotated

import typer

from shardyard.commands.options import CatalogFile
from shardyard.terminal import say, say_error
from shardyard_assets.catalog import load_catalog
from shardyard_store.errors import UsageError, needs_extra


def ui(
    port: Annotated[
        int, typer.Option(min=1, max=65535, metavar="N", help="The port on 127.0.0.1.")
    ] = 3000,
    catalog: CatalogFile = None,
) -> None:
    """Run Dagster's UI and daemon on this machine, until Ctrl-C."""
    loaded = load_catalog(catalog)
    if not loaded.datasets:
        loaded.select()  # raises an error that says why there are none
    for problem in loaded.broken.values():
        say_error(problem, "warning")
    try:
        if loaded.webhook:
            loaded.webhook.url()
    except UsageError as error:
        say_error(f"{error} Failed runs will call no webhook.", "warning")
    with needs_extra("build", "The UI"):
        from shardyard_assets.orchestration.server import serve

    say("Starting Dagster...")
    pools = {each.traits.pool for each in loaded.datasets.values() if each.traits.pool}
    serve(loaded.path, "shardyard.definitions", pools, port, _announce)


def _announce(url: str) -> None:
    say(f"The UI is at {url} (Ctrl-C stops it).")
    say("To build there, click Lineage, Materialize all, All (if it asks), then Launch.")
