"""Write a new catalog, or add a dataset to one while keeping its comments and formatting."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import yaml

from shardyard_assets.catalog.loading import DatasetEntry, load_catalog
from shardyard_assets.catalog.yaml_tree import Branch
from shardyard_store.errors import UsageError
from shardyard_store.errors.messages import as_lines
from shardyard_store.io.locate import read_catalog_tree
from shardyard_store.io.text import decode_text

SCHEMA_FILE = "shardyard.schema.json"
NEW_CATALOG = f"""\
# yaml-language-server: $schema={SCHEMA_FILE}
# Relative paths start at this file's folder.
store: store
datasets:
"""
EXAMPLE = """\
  # pets:
  #   recipe: images
  #   source: data/pets/{split}    # in it, a folder for each class
  #   splits: [train, test]
"""


def entry_lines(name: str, recipe: str, sources: Mapping[str, str]) -> list[str]:
    """The YAML lines of a dataset, with a single `source` if one pattern covers all splits."""
    lines = [f"{_yaml_scalar(name)}:", f"  recipe: {recipe}"]
    if pattern := _common_pattern(sources):
        splits = ", ".join(
            map(json.dumps if any(map(str.isdigit, sources)) else _yaml_scalar, sources)
        )
        return [*lines, f"  source: {_yaml_scalar(pattern)}", f"  splits: [{splits}]"]
    per_split = [
        f"    {_yaml_scalar(split)}: {{source: {json.dumps(path, ensure_ascii=False)}}}"
        for split, path in sources.items()
    ]
    return [*lines, "  splits:", *per_split]


def param_lines(params: Mapping[str, Any]) -> list[str]:
    def written(value: object) -> str:
        if isinstance(value, str | Path):
            return _yaml_scalar(str(value))
        return json.dumps(value, ensure_ascii=False)

    return [f"{name}: {written(value)}" for name, value in params.items()]


def draft_entry(folder: Path, lines: list[str]) -> DatasetEntry:
    """Load an entry's lines as a catalog in `folder` would have them, or raise UsageError."""
    with NamedTemporaryFile("wb", dir=folder, prefix=".draft-", suffix=".yaml") as draft:
        try:
            draft.write("".join(["datasets:\n", *(f"  {line}\n" for line in lines)]).encode())
            draft.flush()
            [entry] = load_catalog(draft.name).select()
        except UnicodeEncodeError:
            raise UsageError("The source's path is not Unicode. Rename its folders.") from None
        except UsageError as error:
            cause = re.sub(rf"{re.escape(draft.name)}(, line \d+)?", "The entry", str(error))
            raise UsageError(cause) from None
    return entry


def add_entry(path: Path, lines: list[str]) -> None:
    """Insert an entry's lines after the last dataset of the catalog at `path`."""
    root = Branch(path, read_catalog_tree(path))
    text = decode_text(path.read_bytes())
    newline = "\r\n" if "\r\n" in text else "\n"
    old = [line.removesuffix("\r") for line in text.rstrip("\r\n").split("\n")]
    datasets = root.child("datasets")
    if any(getattr(each.node, "flow_style", False) for each in (root, datasets)):
        raise UsageError(as_lines(f"Add this to `datasets` in {path} yourself:", *lines))
    if datasets.node is None:
        old.append("datasets:")
    later_lines = [
        each.line
        for each in root.children().values()
        if datasets.node and each.line > datasets.line
    ]
    insert_at = min(later_lines, default=len(old) + 1) - 1
    indent = 2
    if isinstance(datasets.node, yaml.MappingNode):
        indent = datasets.node.value[0][0].start_mark.column
    new = [*old[:insert_at], *(" " * indent + line for line in lines), *old[insert_at:], ""]
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_bytes(newline.join(new).encode())
    draft.chmod(path.stat().st_mode)
    draft.replace(path.resolve())


def _common_pattern(sources: Mapping[str, str]) -> str | None:
    """A `source` that expands to each split's path through `{split}`, or None."""
    split, source = next(iter(sources.items()))
    if len(set(sources.values())) == 1:
        return source
    for match in re.finditer(re.escape(split), source):
        pattern = f"{source[: match.start()]}{{split}}{source[match.end() :]}"
        if all(pattern.replace("{split}", name) == path for name, path in sources.items()):
            return pattern
    return None


def _yaml_scalar(text: str) -> str:
    plain = re.fullmatch(r"[\w./~][\w./{}-]*", text) and text.lower() not in ("null", "~")
    return text if plain else json.dumps(text, ensure_ascii=False)
