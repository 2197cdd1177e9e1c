"""`shardyard export`"""

from pathlib import Path
from typing import Annotated

import typer

from shardyard.commands.options import CatalogFile, Ref, release_of
from shardyard.terminal import say, terminal_progress
from shardyard_store.errors.messages import as_lines


def export(
    ref: Ref,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write to.")],
    link: Annotated[bool, typer.Option("--link", help="Make hard links, not copies.")] = False,
    catalog: CatalogFile = None,
) -> None:
    """Export a release in a layout that other tools read.

    Images and tars are written as WebDataset shards in CLIP_benchmark's layout, records as Parquet,
    posteriors as .pt files and Parquet, and a grid as one Zarr store for each split. A view is
    written as its parent would be. datasets.load_dataset(DIR) reads each, but of a
    grid only the times.
    """
    from shardyard_assets.export.exporter import export_release

    release = release_of(ref, catalog)
    advice = export_release(release, folder, terminal_progress(), link=link)
    say(as_lines(f"Exported {release.ref} to {folder}", *advice))
