"""Shell completion. It must be quick, so it makes no network requests and imports little."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

import typer

from shardyard_store.errors import ShardyardError


def complete_name(ctx: typer.Context) -> list[str]:
    """Return the names of the catalog's datasets."""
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
        return [f"{name}@{pin}" for pin in _tags_and_versions(store, name, versions=True)]
    return (
        sorted(each.name for each in store.glob("datasets/[!.]*")) if store else complete_name(ctx)
    )


def complete_tag(ctx: typer.Context) -> list[str]:
    name = str(ctx.params.get("ref") or "").partition("@")[0]
    return _tags_and_versions(_local_store(ctx), name, versions=False)


@contextmanager
def bash_ref_completion() -> Iterator[None]:
    """Make completion of NAME@TAG work in bash.

    Bash splits it into three words, so they are joined before completing. It replaces only the text
    from the @ on, so NAME is removed from the completions.
    """
    words = os.environ.get("COMP_WORDS", "").split("\n")
    if os.environ.get("_SHARDYARD_COMPLETE") != "complete_bash" or "@" not in words:
        yield
        return
    typed = words[: int(os.environ["COMP_CWORD"]) + 1]
    joined = re.sub(r"\n@(\n|$)", "@", "\n".join(typed))
    os.environ["COMP_WORDS"] = "\n".join([joined, *words[len(typed) :]])
    os.environ["COMP_CWORD"] = str(joined.count("\n"))
    completions = io.StringIO()
    try:
        with redirect_stdout(completions):
            yield
    finally:
        print(re.sub(r"(?m)^[\w-]+(?=@)", "", completions.getvalue()), end="")


def _local_store(ctx: typer.Context) -> Path | None:
    from shardyard_store.io.locate import catalog_path, find_store

    # --catalog overrides the environment, as it does for the command. Changing the environment is
    # safe, since this process exits after completing.
    if catalog := ctx.params.get("catalog"):
        os.environ["SHARDYARD_CATALOG"] = str(catalog_path(catalog))
        os.environ.pop("SHARDYARD_STORE", None)
    with suppress(ShardyardError):
        if "://" not in (location := find_store()):
            return Path(location).expanduser()
    return None


def _tags_and_versions(store: Path | None, name: str, *, versions: bool) -> list[str]:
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
