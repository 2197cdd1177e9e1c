"""`shardyard init`"""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from decimal import ROUND_UP, Context
from itertools import count
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer
import yaml

from shardyard.commands.options import CatalogFile
from shardyard.terminal import counted, say, say_error, say_table, terminal_progress
from shardyard_assets.catalog import DatasetEntry, load_catalog
from shardyard_assets.catalog.editing import (
    EXAMPLE,
    NEW_CATALOG,
    SCHEMA_FILE,
    add_entry,
    draft_entry,
    entry_lines,
    param_lines,
)
from shardyard_assets.catalog.json_schema import catalog_schema
from shardyard_assets.guessing.entries import Guess, guess_source
from shardyard_assets.guessing.trial import FoundSplit, Trial, first_that_works
from shardyard_assets.inputs.split_names import canonical_split, plain_name
from shardyard_assets.inputs.walking import is_image
from shardyard_assets.messages import first_few, some_of
from shardyard_assets.recipes.images.sources.sampled_access import SampledAccess
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.errors.messages import as_lines
from shardyard_store.io.locate import catalog_path

WORKSPACE = """\
load_from:
  - python_module:
      module_name: shardyard.definitions
      location_name: shardyard
      working_directory: .
"""
_ANNOTATIONS = {
    "classification": "with labels",
    "multilabel": "with several labels each",
    "retrieval": "with captions",
    "none": "with no labels or captions",
}
_DOCUMENT = re.compile(r"(readme|licen[cs]e|citation)[^/]*$|\.(md|pdf|py|ipynb|sh)$", re.IGNORECASE)
_MAX_NAMED = 12


def init(
    source: Annotated[
        Path | None, typer.Argument(metavar="SOURCE", help="A dataset's folder, file or pattern.")
    ] = None,
    param: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE", help="Set one of the entry's `params`. Repeat for more."
        ),
    ] = None,
    catalog: CatalogFile = None,
) -> None:
    """Write a catalog, its JSON Schema and a workspace.yaml, or add SOURCE to the catalog.

    The entry is guessed from the contents of SOURCE, and tried before it is written.
    """
    path = catalog_path(catalog)
    if param and not source:
        raise UsageError("--param needs a SOURCE.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        guess = _guess(source, _parse_params(param or ()), path.parent) if source else None
        if not path.exists():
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


def _parse_params(pairs: Sequence[str]) -> dict[str, Any]:
    """Parse `--param`. A value is text, which the catalog's models convert, or a `[list]`."""
    params: dict[str, Any] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        try:
            is_list = value.startswith("[")
            params[name] = yaml.load(value, yaml.BaseLoader) if is_list else value
        except yaml.YAMLError:
            equals = ""
        if not (equals and name.isidentifier()):
            raise UsageError(f"--param {pair} should be NAME=VALUE, or NAME=[A, B] for a list.")
    return params


def _guess(source: Path, given: Mapping[str, Any], base: Path) -> Guess:
    """Guess the entry and try it. Print what it gives, and return it."""
    if re.match(r"[a-z0-9]+:/", str(source)) and not source.exists():
        raise UsageError("`init` reads local files. Write a URL into the catalog as the `source`.")
    with TemporaryDirectory() as scratch:
        access = SampledAccess(Path(scratch), terminal_progress())

        def final(guess: Guess) -> Guess:
            params = {**guess.params, **given}
            return replace(guess, params=params).with_paths(access.shown)

        def entry_for(guess: Guess) -> DatasetEntry:
            return draft_entry(base, _lines("dataset", final(guess)))

        try:
            guesses = guess_source(Path(os.path.abspath(source)), given, access)
            if guesses[0].to_fill_in:
                say(f"Found these splits: {', '.join(guesses[0].splits)}.")
                return guesses[0]
            trial = first_that_works(guesses, entry_for, access, may_set_task="task" not in given)
        except SourceError as error:
            names_param = bool(re.search(r"`params`|_column`", str(error)))
            hint = " `init` takes a parameter as --param NAME=VALUE." * names_param
            raise UsageError(access.shown(str(error)) + hint) from error
        _report(trial, source, access.shown)
        return final(replace(trial.guess, max_rejected=_max_rejected(trial)))


def _max_rejected(trial: Trial) -> float:
    """The share of rejects that a build needs to be allowed, rounded up to two digits."""
    if not trial.rejects:
        return trial.guess.max_rejected
    total = sum(split.count for split in trial.splits.values())
    return float(Context(2, ROUND_UP).divide(ceil(trial.expected_rejects), total))


def _report(trial: Trial, source: Path, shown: Callable[[str], str]) -> None:
    if trial.splits:
        say(f"Found in {source}:")
        rows = [[name, shown(_describe(each, trial.unit))] for name, each in trial.splits.items()]
        say_table(rows, left=2)
    else:
        say(f"Found these splits: {', '.join(trial.guess.splits)}. {_why_uncounted(trial)}")
    if classes := trial.classes:
        noun = "class" if len(classes) == 1 else "classes"
        say(f"  {len(classes):,} {noun}: {first_few(classes, _MAX_NAMED)}")
    warnings = list(trial.warnings)
    if not all(map(_DOCUMENT.search, trial.passed_over)):
        warnings.append(f"Passed over: {_outline(trial.passed_over)}.")
    elif trial.passed_over:
        say(f"  Passed over: {some_of(set(trial.passed_over))}")
    if trial.rejects:
        warnings.append(
            f"{'At least ' * bool(trial.untried)}{counted(len(trial.rejects), 'sample')} will be "
            f"rejected, such as {trial.rejects[0].removesuffix('.')}. The entry's `max_rejected` "
            "allows for that. To lose none, fix them and remove that key."
        )
    if trial.untried:
        say(f"  Not decoded yet: {counted(trial.untried, 'sample')}. The build checks them all.")
    for warning in dict.fromkeys(warnings):
        say_error(shown(warning), "warning")


def _why_uncounted(trial: Trial) -> str:
    if "url_column" in trial.guess.params:
        return "Their images are URLs, which only a build downloads."
    return "They are too large to count before a build."


def _describe(split: FoundSplit, unit: str) -> str:
    text = f"{split.count:,} {unit.removesuffix('s') if split.count == 1 else unit}"
    if split.read_in_part:
        text += " in {:,} of its {:,} files".format(*split.read_in_part)
    folder = split.image_folder and f"from {split.image_folder}"
    return ", ".join(filter(None, [text, _ANNOTATIONS.get(split.task), folder]))


def _outline(names: Sequence[str]) -> str:
    """Name files in a line. Where a folder has many of one kind, they are counted instead."""

    def group_of(name: str, depth: int) -> tuple[str, str]:
        folder = "".join(f"{part}/" for part in name.split("/")[:-1][:depth])
        return folder, "images" if is_image(name) else f"{os.path.splitext(name)[1]} files".strip()

    for depth in range(max(name.count("/") for name in names), -1, -1):
        counts = Counter(group_of(name, depth) for name in names)
        if len(counts) <= _MAX_NAMED:
            break
    parts, counted_groups = [], set()
    for name in sorted(names, key=lambda name: (bool(_DOCUMENT.search(name)), name.count("/"))):
        folder, kind = group = group_of(name, depth)
        if counts[group] <= (1 if kind == "images" else 8):
            parts.append(name)
        elif group not in counted_groups:
            counted_groups.add(group)
            parts.append(f"{counts[group]:,} {kind} {f'in {folder}' if folder else f'like {name}'}")
    return first_few(parts, 2 * _MAX_NAMED)


def _lines(name: str, guess: Guess) -> list[str]:
    lines = entry_lines(name, guess.recipe, guess.splits) + [f"  {x}" for x in guess.to_fill_in]
    guessed = [line for line in guess.param_lines if line.partition(":")[0] not in guess.params]
    if params := guessed + param_lines(guess.params):
        lines += ["  params:", *(f"    {line}" for line in params)]
    if guess.max_rejected:
        lines.append(f"  checks: {{max_rejected: {guess.max_rejected}}}")
    return lines


def _add_dataset(path: Path, source: Path, guess: Guess) -> str:
    """Add the source to the catalog unless it is already listed. Return the dataset's name."""
    catalog = load_catalog(path)
    wanted = set(map(os.path.abspath, guess.splits.values())), guess.params.get("subset")
    for dataset in catalog.datasets.values():
        subset = getattr(dataset.recipe.params, "subset", None)
        if ({split.location for split in dataset.splits}, subset) == wanted:
            say(f"{path.name} already lists it, as '{dataset.name}'.")
            return dataset.name
    taken = {name.lower().replace("-", "_") for name in (*catalog.datasets, *catalog.broken)}
    stem = _name_for(Path(os.path.abspath(source)))
    names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
    name = next(each for each in names if each.lower().replace("-", "_") not in taken)
    if not source.is_absolute():
        guess = guess.with_paths(lambda x: os.path.relpath(x, path.parent) + "/" * x.endswith("/"))
    add_entry(path, lines := _lines(name, guess))
    say(as_lines(f"Added to {path.name}:", *(f"  {line}" for line in lines)))
    return name


def _name_for(source: Path) -> str:
    """Name a dataset after its source, or after a parent folder if that name is generic."""
    name = source.name.removesuffix(".zarr") if source.is_dir() else source.name.partition(".")[0]
    if _is_generic(name) or not source.exists():
        found = (x for x in source.parents if x.exists() and not _is_generic(x.name))
        name = next((x.name if x.is_dir() else x.name.partition(".")[0] for x in found), "")
    return plain_name(name) or "dataset"


def _is_generic(name: str) -> bool:
    return bool(canonical_split(name)) or name in ("metadata", "data", "images", "annotations")
