"""`shardyard init`"""

import json
import os
import re
import unicodedata
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from shardyard.commands.options import CatalogFile
from shardyard.terminal import say
from shardyard_assets.catalog import load_catalog
from shardyard_assets.catalog.editing import (
    EXAMPLE,
    NEW_CATALOG,
    SCHEMA_FILE,
    add_entry,
    entry_lines,
)
from shardyard_assets.catalog.guess import Guess, guess_source
from shardyard_assets.catalog.json_schema import catalog_schema
from shardyard_assets.inputs.split_names import canonical_split
from shardyard_store.errors import UsageError
from shardyard_store.io.locate import catalog_path

WORKSPACE = """\
load_from:
  - python_module:
      module_name: shardyard.definitions
      location_name: shardyard
      working_directory: .
"""


def init(
    source: Annotated[
        Path | None, typer.Argument(metavar="SOURCE", help="A dataset's folder, file or pattern.")
    ] = None,
    catalog: CatalogFile = None,
) -> None:
    """Write a catalog, its JSON Schema and a workspace.yaml, or add SOURCE to the catalog.

    The recipe and the splits are guessed from the contents of SOURCE.
    """
    path = catalog_path(catalog)
    guess = guess_source(Path(os.path.abspath(source))) if source else None
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(NEW_CATALOG + ("" if source else EXAMPLE))
            say(f"Wrote {path}")
        if write_workspace(path.parent):
            say(f"Wrote {path.parent / 'workspace.yaml'}")
        if _write_schema(path.parent / SCHEMA_FILE):
            say(f"Wrote {path.parent / SCHEMA_FILE}, for completion in editors")
        if source and guess:
            name = _add_dataset(path, source, guess)
            first = "fill in the commented lines, then " if guess.to_fill_in else ""
            say(f"Next: {first}`shardyard build {name}`, or `shardyard ui`.")
        else:
            say(f"Next: list a dataset in {path.name}, or run `shardyard init SOURCE`.")
    except OSError as error:
        raise UsageError(f"Cannot write to {path.parent}: {error.strerror}.") from error


def write_workspace(folder: Path) -> bool:
    """Write `workspace.yaml` unless it exists. Return whether it was written."""
    if (folder / "workspace.yaml").exists():
        return False
    (folder / "workspace.yaml").write_text(WORKSPACE)
    return True


def _write_schema(path: Path) -> bool:
    """Write the JSON Schema if it is missing or outdated. Return whether it was written."""
    data = json.dumps(catalog_schema(), indent=1).encode() + b"\n"
    if path.exists() and path.read_bytes() == data:
        return False
    path.write_bytes(data)
    return True


def _add_dataset(path: Path, source: Path, guess: Guess) -> str:
    """Add the source to the catalog unless it is already listed. Return the dataset's name."""
    catalog = load_catalog(path)
    wanted = set(map(str, guess.splits.values()))
    for dataset in catalog.datasets.values():
        if {split.location for split in dataset.splits} == wanted:
            say(f"{path.name} already lists it, as '{dataset.name}'.")
            return dataset.name
    taken = {name.lower().replace("-", "_") for name in (*catalog.datasets, *catalog.broken)}
    stem = _name_for(Path(os.path.abspath(source)))
    names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
    name = next(each for each in names if each.lower().replace("-", "_") not in taken)
    sources = {
        split: str(location) if source.is_absolute() else os.path.relpath(location, path.parent)
        for split, location in guess.splits.items()
    }
    lines = entry_lines(name, guess.recipe, sources) + [f"  {x}" for x in guess.to_fill_in]
    if guess.params:
        lines += ["  params:", *(f"    {line}" for line in guess.params)]
    add_entry(path, lines)
    say("\n".join([f"Added to {path.name}:", *(f"  {line}" for line in lines)]))
    return name


def _name_for(source: Path) -> str:
    """Name a dataset after its source, or after a parent folder if that name is generic."""
    name = source.name.removesuffix(".zarr") if source.is_dir() else source.name.partition(".")[0]
    if _is_generic(name) or not source.exists():
        name = next((x.name for x in source.parents if x.exists() and not _is_generic(x.name)), "")
    ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9_-]+", "_", ascii_name)[:90].strip("_-") or "dataset"


def _is_generic(name: str) -> bool:
    return bool(canonical_split(name)) or name in ("metadata", "data", "images", "annotations")
