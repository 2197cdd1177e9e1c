"""`shardyard rollback`"""

import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

import typer

from shardyard.commands.completion import complete_ref
from shardyard.commands.options import AsJson, CatalogFile
from shardyard.history import show_in_dagster
from shardyard.terminal import say, say_json, terminal_progress
from shardyard_assets.catalog import load_catalog
from shardyard_assets.releases.tagging import rolling_back
from shardyard_store.errors import StoreError
from shardyard_store.releases.release import open_dataset
from shardyard_store.releases.store import Store, StoredDataset


def rollback(
    ref: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="The dataset. Use NAME@VERSION or NAME@TAG to go back to that release.",
            autocompletion=complete_ref,
        ),
    ],
    catalog: CatalogFile = None,
    as_json: AsJson = False,
) -> None:
    """Move `latest` back one release. Builds will not publish the rolled-back version again."""
    name, at, pin = ref.partition("@")
    stored = open_dataset(name, load_catalog(catalog).store if catalog else None)
    with rolling_back(stored, pin if at else None, terminal_progress()) as move:
        if as_json:
            say_json({"datasets": {name: asdict(move)}})
            sys.stdout.flush()  # the rollback counts as reported when this block ends
        elif move.previous is None:
            say(f"{name}@latest already is {move.version}")
        else:
            when = "" if move.changed else ", by a command that did not finish"
            say(f"{name}@latest is now {move.version}; {move.previous} was rolled back{when}.")
            say(f"To undo this, run `shardyard tag {name}@{move.previous} latest`.")
            if children := _latest_made_of(stored, f"{name}@{move.previous}"):
                say(
                    f"Still made of {move.previous}: {', '.join(children)}. "
                    "`shardyard build` makes them follow."
                )
    show_in_dagster(stored, catalog)


def _latest_made_of(stored: StoredDataset, ref: str) -> list[str]:
    """Name the datasets whose latest release was made of `ref`."""
    store, children = Store(stored.folder.address), []
    with suppress(StoreError):  # the rollback has succeeded, whatever the state of the others
        for other in map(store.dataset, store.dataset_names()):
            latest = other.pointers.read().latest
            if latest and (manifest := other.manifest(latest)) and ref in manifest.parents.values():
                children.append(other.name)
    return children
