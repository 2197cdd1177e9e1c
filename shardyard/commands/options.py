"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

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
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
