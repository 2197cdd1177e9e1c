"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from shardyard_assets.catalog import load_catalog
from shardyard_store.release import Release, open_release

Names = Annotated[
    list[str] | None,
    typer.Argument(metavar="[NAME]...", help="Datasets of the catalog. By default, all of them."),
]
CatalogFile = Annotated[
    Path | None,
    typer.Option(
        "--catalog", help="The catalog. By default SHARDYARD_CATALOG, or ./shardyard.yaml."
    ),
]
Ref = Annotated[str, typer.Argument(metavar="REF", help="NAME, NAME@VERSION or NAME@TAG.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def release_of(ref: str, catalog: Path | None) -> Release:
    """In the store of the catalog that is named, else wherever a loader would look."""
    return open_release(ref, load_catalog(catalog).store if catalog else None)
