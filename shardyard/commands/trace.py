"""`shardyard trace`"""

import json
from pathlib import Path
from typing import Annotated

import typer

from shardyard.commands.options import AsJson, CatalogFile
from shardyard.terminal import counted, say, say_json
from shardyard_store.errors import UsageError


def trace(
    state: Annotated[
        Path, typer.Argument(metavar="STATE.json", help="A loader's state_dict(), saved as JSON.")
    ],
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
    """Show the samples, and their source files, in the next step of a saved loader state."""
    try:
        saved = json.loads(state.read_bytes())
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

    step = next_step(saved, store)
    if as_json:
        say_json(vars(step) | {"samples": [each._asdict() for each in step.samples]})
        return
    source = f"'{step.source}', " if step.source else ""
    say(
        f"Epoch {step.epoch}, step {step.step}: {counted(len(step.samples), 'sample')} "
        f"of {source}{step.dataset}, in rank order"
    )
    width = max(len(each.key) for each in step.samples)
    for each in step.samples:
        say(f"  {each.key.ljust(width)}  {each.source}")
