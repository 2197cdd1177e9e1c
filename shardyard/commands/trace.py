"""`shardyard trace`"""

from pathlib import Path
from typing import Annotated

import typer

from shardyard.commands.options import AsJson, CatalogFile
from shardyard.terminal import counted, say, say_json, say_table
from shardyard_store.errors import UsageError
from shardyard_store.errors.messages import one_line
from shardyard_store.io.nesting import parse_json


def trace(
    state: Annotated[
        Path, typer.Argument(metavar="STATE.json", help="A loader's state_dict(), saved as JSON.")
    ],
    step: Annotated[
        int,
        typer.Option(
            "--step",
            metavar="N",
            help="Steps after the saved place: 0 is the next batch, and -1 the last one delivered.",
        ),
    ] = 0,
    store: Annotated[
        str | None,
        typer.Option(
            "--store",
            metavar="STORE",
            help="The store. By default SHARDYARD_STORE, or the catalog's.",
        ),
    ] = None,
    catalog: CatalogFile = None,
    as_json: AsJson = False,
) -> None:
    """Show the samples, and their source files, in one step of a saved loader state."""
    try:
        saved = parse_json(state.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {state}: {error.strerror}.") from error
    except ValueError as error:
        raise UsageError(
            f"{state} is not JSON ({error}). Write it with json.dump(loader.state_dict(), file)."
        ) from error
    if catalog and not store:
        from shardyard_assets.catalog import load_catalog

        store = load_catalog(catalog).store

    from shardyard_loaders.trace import next_step  # it imports torch, which takes seconds

    traced = next_step(saved, store, step)
    if as_json:
        say_json(traced.as_json())
        return
    rows = [[each.key, each.source] for each in traced.samples]
    if isinstance(traced.source, list):
        rows = [[name, *row] for name, row in zip(traced.source, rows, strict=True)]
        sources = dict(zip(traced.source, traced.dataset, strict=True))
        what = " and ".join(f"'{name}', {dataset}" for name, dataset in sources.items())
    else:
        what = f"'{traced.source}', {traced.dataset}" if traced.source else f"{traced.dataset}"
    count = counted(len(rows), "sample")
    say(one_line(f"Epoch {traced.epoch}, step {traced.step}: {count} of {what}, in rank order"))
    say_table(rows, left=len(rows[0]))
