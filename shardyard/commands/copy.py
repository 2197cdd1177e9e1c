"""`shardyard copy`"""

from dataclasses import asdict
from typing import Annotated

import typer
from rich.filesize import decimal

from shardyard.commands.options import AsJson, CatalogFile, Ref, release_of
from shardyard.terminal import counted, say, say_json, terminal_progress


def copy(
    ref: Ref,
    store: Annotated[
        str, typer.Argument(metavar="STORE", help="The target store: a folder or a URL.")
    ],
    catalog: CatalogFile = None,
    as_json: AsJson = False,
) -> None:
    """Copy a release to another store, sending only what is missing there."""
    from shardyard_assets.releases.copying import copy_release
    from shardyard_store.releases.store import Store

    release, target = release_of(ref, catalog), Store(store)
    name, _, pin = ref.partition("@")
    report = copy_release(release, pin, target, terminal_progress())
    if as_json:
        say_json({"datasets": {name: asdict(report)}})
        return
    say(
        f"Copied {release.ref} to {target}: {counted(report.sent, 'file')} sent "
        f"({decimal(report.bytes)}), {report.present:,} already there."
    )
    if not report.is_latest:
        say(f"There, `latest` is another version. `shardyard tag {release.ref} latest` moves it.")
