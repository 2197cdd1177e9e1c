"""The arguments that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardyard.commands.completion import complete_name, complete_ref

if TYPE_CHECKING:
    from shardyard_store.releases.release import Release

Names = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="NAME",
        help="Datasets in the catalog. By default, all of them.",
        autocompletion=complete_name,
    ),
]
CatalogFile = Annotated[
    Path | None,
    typer.Option(
        "--catalog",
        metavar="FILE",
        help="The catalog file. By default SHARDYARD_CATALOG, or ./shardyard.yaml.",
    ),
]
Ref = Annotated[
    str,
    typer.Argument(
        metavar="REF", help="NAME, NAME@VERSION or NAME@TAG.", autocompletion=complete_ref
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def release_of(ref: str, catalog: Path | None) -> "Release":
    """Open a release in the given catalog's store, or else in the store that a loader would use."""
    from shardyard_store.releases.release import open_release

    if not catalog:
        return open_release(ref, None)
    from shardyard_assets.catalog import load_catalog

    return open_release(ref, load_catalog(catalog).store)
