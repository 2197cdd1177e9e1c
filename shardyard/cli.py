"""The `shardyard` command. A command's module is imported only when it is called."""

import signal
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from shardyard.commands.completion import bash_ref_completion
from shardyard_store.errors import ShardyardError, UsageError

COMMANDS = {
    "demo": "Build a few small datasets offline, and train on one.",
    "init": "Create a catalog, or add a source to it.",
    "plan": "Show what a build would do, and why.",
    "fetch": "Download sources without building.",
    "build": "Build stale shards, check them, and publish a release.",
    "status": "Show releases, checks and rejects.",
    "ui": "Run Dagster's UI and daemon on this machine.",
    "show": "Draw a preview of a release's samples.",
    "query": "Run SQL on a release's samples.",
    "verify": "Verify the checksum of every file in a release.",
    "diff": "Show how two releases differ.",
    "tag": "Add or remove a release's tag.",
    "rollback": "Move `latest` back to an earlier release.",
    "gc": "Delete old releases and unused files.",
    "copy": "Copy a release to another store.",
    "export": "Export a release in a layout that other tools read.",
    "convert": "Convert images for CLIP_benchmark, with no catalog.",
    "trace": "List the next samples of a saved loader state.",
}
"""Each command's summary. The command NAME is the function `shardyard.commands.NAME.NAME`."""

# Plain help starts sooner than Rich's, and fits a narrow terminal.
_STYLE: dict[str, Any] = {"rich_markup_mode": None, "pretty_exceptions_enable": False}


class _Command(TyperCommand):
    """A command whose help shows `REF` instead of Typer's `{REF}` and `REF <str>`."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [piece.strip("{}") for piece in super().collect_usage_pieces(ctx)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for kind in ("argument", "option"):
            params = (each for each in self.get_params(ctx) if each.param_type_name == kind)
            if rows := list(filter(None, (each.get_help_record(ctx) for each in params))):
                with formatter.section(f"{kind.title()}s"):
                    formatter.write_dl([(name.partition(" <")[0], text) for name, text in rows])


def load_command(name: str) -> Any:
    single = typer.Typer(add_completion=False, **_STYLE)
    function = getattr(import_module(f"shardyard.commands.{name}"), name)
    single.command(name, cls=_Command)(function)
    return typer.main.get_command(single)


class _LazyGroup(TyperGroup):
    """Lists placeholder commands, and imports a real command only when it is called."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        return name, load_command(name) if name else None, rest


app = typer.Typer(
    name="shardyard",
    cls=_LazyGroup,
    epilog="Start with `shardyard init SOURCE`, then `shardyard build`.\n\n"
    "Exit status: 0 success, 1 a build or check failed, 2 invalid arguments or catalog.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
    **_STYLE,
)
for _name, _summary in COMMANDS.items():
    app.command(_name, short_help=_summary)(lambda: None)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"shardyard {version('shardyard')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Build checked, versioned training data from a catalog."""


def main() -> None:
    # Treat these like Ctrl-C, so a build stops its workers and jobs. `nohup` still works.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        with bash_ref_completion():
            app(prog_name="shardyard")
    except ShardyardError as error:
        from shardyard.terminal import say_error

        say_error(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
