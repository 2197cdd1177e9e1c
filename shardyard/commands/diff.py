"""`shardyard diff`"""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from shardyard.commands.completion import complete_ref
from shardyard.commands.options import AsJson, CatalogFile, release_of
from shardyard.terminal import counted, say, say_json
from shardyard_assets.releases.diff import ReleaseDiff, diff_releases

_MAX_SHOWN = 10


def diff(
    old: Annotated[
        str, typer.Argument(metavar="REF", help="The earlier release.", autocompletion=complete_ref)
    ],
    new: Annotated[
        str, typer.Argument(metavar="REF", help="The later release.", autocompletion=complete_ref)
    ],
    catalog: CatalogFile = None,
    as_json: AsJson = False,
) -> None:
    """Show how two releases differ: parameters, and samples added, removed and changed."""
    releases = release_of(old, catalog), release_of(new, catalog)
    result = diff_releases(*releases, limit=None if as_json else _MAX_SHOWN)
    if as_json:
        say_json(asdict(result))
    elif result.same:
        say(f"{result.old} and {result.new} are the same.")
    else:
        _print_diff(result)


def _print_diff(result: ReleaseDiff) -> None:
    say(f"{result.old} -> {result.new}")
    for name, values in result.settings.items():
        before, after = ("its default" if each is None else json.dumps(each) for each in values)
        say(f"  {name}: {before} -> {after}")
    if result.tables:
        say(f"  tables that differ: {', '.join(result.tables)}")
    for name, split in result.splits.items():
        say(
            f"  {name}: {split.added.count:,} added, {split.removed.count:,} removed, "
            f"{split.changed.count:,} changed, {split.unchanged:,} unchanged; "
            f"{split.shards - split.shared_shards:,} of {counted(split.shards, 'shard')} new"
        )
        for sign, keys in (("+", split.added), ("-", split.removed), ("~", split.changed)):
            for key in keys.keys:
                say(f"    {sign} {key}")
            if more := keys.count - len(keys.keys):
                say(f"    {sign} and {more:,} more; --json lists them all")
