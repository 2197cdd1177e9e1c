"""`shardyard verify`"""

from dataclasses import asdict

import typer
from rich.filesize import decimal

from shardyard.commands.options import AsJson, CatalogFile, Ref, release_of
from shardyard.history import show_in_dagster
from shardyard.terminal import counted, say, say_error, say_json, terminal_progress
from shardyard_assets.releases.verify import verify_release
from shardyard_store.errors.messages import as_lines


def verify(ref: Ref, catalog: CatalogFile = None, as_json: AsJson = False) -> None:
    """Verify the checksum of every file in a release. The next build repairs any damage."""
    release = release_of(ref, catalog)
    report = verify_release(release, terminal_progress())
    show_in_dagster(release.dataset, catalog, (release, report))
    if as_json:
        problems = [asdict(problem) for problem in report.problems]
        facts = {"version": report.version, "ok": report.ok, "files": report.files}
        facts |= {"bytes": report.bytes}
        say_json({"datasets": {report.dataset: {**facts, "problems": problems}}})
    if not report.ok:
        lines = [f"  {problem}" for problem in report.problems]
        say_error(as_lines(report.heading, *lines, report.advice))
        raise typer.Exit(1)
    if not as_json:
        read = f"{counted(report.files, 'file')}, {decimal(report.bytes)}"
        say(f"{report.dataset}@{report.version} is intact: {read}")
