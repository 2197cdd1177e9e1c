"""The `shardyard` command."""

import signal
import sys

import typer

from shardyard.commands import (
    build,
    convert,
    copy,
    demo,
    diff,
    export,
    fetch,
    gc,
    init,
    plan,
    rollback,
    show,
    status,
    tag,
    trace,
    ui,
    verify,
)
from shardyard.terminal import complain
from shardyard_store.errors import ShardyardError, UsageError

app = typer.Typer(
    name="shardyard",
    help="Builds checked, versioned training data from a catalog.",
    epilog="Exit status: 0 done, 1 a build or check failed, 2 a wrong call or catalog.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
for command in (
    demo.demo,
    init.init,
    plan.plan,
    fetch.fetch,
    build.build,
    status.status,
    ui.ui,
    show.show,
    verify.verify,
    diff.diff,
    tag.tag,
    rollback.rollback,
    gc.gc,
    copy.copy,
    export.export,
    convert.convert,
    trace.trace,
):
    app.command()(command)


def main() -> None:
    # As Ctrl-C does, these let a build end its workers and cancel its jobs. `nohup` still works.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        app()
    except ShardyardError as error:
        complain(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
