"""`shardyard export`"""

from pathlib import Path
from typing import Annotated

import typer

from shardyard.commands.options import CatalogFile
from shardyard.terminal import say, terminal_progress
from shardyard_assets.catalog import load_catalog
from shardyard_assets.export import export_release
from shardyard_store.release import open_release


def export(
    ref: Annotated[str, typer.Argument(metavar="REF", help="NAME, NAME@VERSION or NAME@TAG.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write to.")],
    link: Annotated[bool, typer.Option("--link", help="Make hard links, not copies.")] = False,
    catalog: CatalogFile = None,
) -> None:
    """Lay a release out for other tools: images for CLIP_benchmark, posteriors as .pt files."""
    release = open_release(ref, load_catalog(catalog).store if catalog else None)
    advice = export_release(release, folder, terminal_progress(), link=link)
    say("\n".join([f"Exported {release.ref} to {folder}", *advice]))
