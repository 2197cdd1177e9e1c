"""`shardyard tag`"""

from dataclasses import asdict
from typing import Annotated

import typer

from shardyard.commands.completion import complete_tag
from shardyard.commands.options import AsJson, CatalogFile, Ref
from shardyard.history import show_in_dagster
from shardyard.terminal import say, say_json, terminal_progress
from shardyard_assets.catalog import load_catalog
from shardyard_assets.releases.tagging import remove_tag, tag_release
from shardyard_store.releases.release import open_dataset


def tag(
    ref: Ref,
    tag: Annotated[
        str,
        typer.Argument(metavar="TAG", help="A new tag, or `latest`.", autocompletion=complete_tag),
    ],
    remove: Annotated[bool, typer.Option("--remove", help="Remove the tag.")] = False,
    catalog: CatalogFile = None,
    as_json: AsJson = False,
) -> None:
    """Tag a release, which also protects it from `gc`. Tagging it `latest` publishes it."""
    name, at, pin = ref.partition("@")
    stored = open_dataset(name, load_catalog(catalog).store if catalog else None)
    if remove:
        move = remove_tag(stored, pin if at else None, tag)
    else:
        move = tag_release(stored, pin if at else "latest", tag, terminal_progress())
    if as_json:
        say_json({"datasets": {name: {"tag": tag, **asdict(move)}}})
    elif remove:
        verb = "is" if move.changed else "was already"
        say(f"The tag {tag} {verb} removed from {name}@{move.version}")
    elif not move.changed:
        say(f"{name}@{tag} already is {move.version}")
    elif move.previous:
        say(f"{name}@latest is now {move.version}, in place of {move.previous}.")
        say("The next build moves `latest` again. Use `rollback` to keep a version unpublished.")
    else:
        say(f"{name}@{tag} is now {move.version}")
    if tag == "latest":
        show_in_dagster(stored, catalog)
