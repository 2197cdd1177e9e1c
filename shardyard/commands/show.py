"""`shardyard show`: draw a release and print its summary."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardyard.commands.options import CatalogFile, Ref, release_of
from shardyard.terminal import say, say_error, say_table
from shardyard_store.errors import UsageError
from shardyard_store.errors.messages import Lines, as_lines

if TYPE_CHECKING:
    from shardyard_assets.previews.content import Section

Output = Annotated[
    Path | None,
    typer.Option(
        "--output",
        metavar="FILE",
        help="The picture's file: .png, .jpg or .webp. By default ./NAME@VERSION.png.",
    ),
]


def show(
    ref: Ref,
    output: Output = None,
    catalog: CatalogFile = None,
    key: Annotated[
        list[str] | None,
        typer.Option("--key", metavar="KEY", help="Draw this sample. It may be repeated."),
    ] = None,
    where: Annotated[
        str | None,
        typer.Option(metavar="SQL", help="Draw the samples for which this condition holds."),
    ] = None,
) -> None:
    """Draw some samples of a release, and print its counts, classes, rejects and changes."""
    from shardyard_assets.previews.assembly import make_preview
    from shardyard_assets.previews.encoding import FORMATS, encode
    from shardyard_assets.releases.querying import find_keys, find_where

    if output and (output.suffix.lower() not in FORMATS or output.is_dir()):
        raise UsageError(f"--output is {output}. Name a file that ends in .png, .jpg or .webp.")
    if key and where is not None:
        raise UsageError("Give --key or --where, not both.")
    release = release_of(ref, catalog)
    matches = find_keys(release, key) if key else None
    if where is not None:
        matches = find_where(release, where)
    preview = make_preview(release, matches=matches)
    drawing, path = preview.drawing, output or Path(f"{release.ref}.png")
    if drawing and drawing.picture:
        try:
            path.write_bytes(encode(drawing.picture, FORMATS[path.suffix.lower()]))
        except OSError as error:
            raise UsageError(
                f"Cannot write {path}: {error.strerror or error}. Name another file with --output."
            ) from error

    say(f"{release.ref}, made by {release.manifest.recipe} at {release.manifest.created}")
    for section in [*preview.facts, *([drawing.table] if drawing else [])]:
        _print_section(section)
    if preview.code:
        say(as_lines("", "To load it:", Lines(preview.code)))
    if drawing:
        say()
        say(f"The picture is in {path}" if drawing.picture else "There is nothing to draw.")
    for problem in preview.problems:
        say_error(problem)
    if preview.problems:
        raise typer.Exit(1)


def _print_section(section: "Section") -> None:
    say(as_lines("", f"{section.title.capitalize()}:"))
    if section.rows:
        say_table([section.header, *section.rows], left=section.text_columns)
    for note in section.notes:
        say(f"  {note}")
