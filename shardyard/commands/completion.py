"""What a shell offers at TAB. It must be quick, so it asks no server and imports little."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

import typer

from shardyard_store.errors import ShardyardError


def complete_name(ctx: typer.Context) -> list[str]:
    """The catalog's datasets."""
    import yaml

    from shardyard_store.io.locate import catalog_path, read_catalog_tree

    with suppress(ShardyardError):
        tree = read_catalog_tree(catalog_path(ctx.params.get("catalog")))
        for key, node in tree.value if isinstance(tree, yaml.MappingNode) else ():
            if key.value == "datasets" and isinstance(node, yaml.MappingNode):
                return [name.value for name, _ in node.value if isinstance(name.value, str)]
    return []


def complete_ref(ctx: typer.Context, incomplete: str) -> list[str]:
    name, at, _ = incomplete.partition("@")
    store = _local_store(ctx)
    if at:
        return [f"{name}@{pin}" for pin in _pins(store, name, versions=True)]
    return (
        sorted(each.name for each in store.glob("datasets/[!.]*")) if store else complete_name(ctx)
    )


def complete_tag(ctx: typer.Context) -> list[str]:
    name = str(ctx.params.get("ref") or "").partition("@")[0]
    return _pins(_local_store(ctx), name, versions=False)


@contextmanager
def whole_refs_in_bash() -> Iterator[None]:
    """Bash cuts NAME@TAG into three words, and replaces it only from the @ on."""
    words = os.environ.get("COMP_WORDS", "").split("\n")
    if os.environ.get("_SHARDYARD_COMPLETE") != "complete_bash" or "@" not in words:
        yield
        return
    typed = words[: int(os.environ["COMP_CWORD"]) + 1]
    joined = re.sub(r"\n@(\n|$)", "@", "\n".join(typed))
    os.environ["COMP_WORDS"] = "\n".join([joined, *words[len(typed) :]])
    os.environ["COMP_CWORD"] = str(joined.count("\n"))
    offered = io.StringIO()
    try:
        with redirect_stdout(offered):
            yield
    finally:
        print(re.sub(r"(?m)^[\w-]+(?=@)", "", offered.getvalue()), end="")


def _local_store(ctx: typer.Context) -> Path | None:
    from shardyard_store.io.locate import catalog_path, find_store

    # As for the command itself, a catalog that is named decides. This process only completes.
    if catalog := ctx.params.get("catalog"):
        os.environ["SHARDYARD_CATALOG"] = str(catalog_path(catalog))
        os.environ.pop("SHARDYARD_STORE", None)
    with suppress(ShardyardError):
        if "://" not in (location := find_store()):
            return Path(location).expanduser()
    return None


def _pins(store: Path | None, name: str, *, versions: bool) -> list[str]:
    from shardyard_store.releases.store import Store

    with suppress(ShardyardError):
        if store:
            stored = Store(store).dataset(name)
            return [
                "latest",
                *stored.pointers.read().tags,
                *(stored.versions() if versions else ()),
            ]
    return []
