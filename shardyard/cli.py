"""The `shardyard` command. A command's module is imported only when it is called."""

import signal
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from shardyard.commands.completion import whole_refs_in_bash
from shardyard_store.errors import ShardyardError, UsageError

COMMANDS = {
    "demo": "Build some small datasets offline, and train on one.",
    "init": "Write a catalog, or add a source to it.",
    "plan": "Show what a build would do, and why.",
    "fetch": "Only download.",
    "build": "Build what is stale, check it, and publish a release.",
    "status": "Show releases, checks and rejects.",
    "ui": "Run Dagster's UI and daemon on this machine.",
    "show": "Draw some samples of a release.",
    "verify": "Read every byte of a release against its checksum.",
    "diff": "Show how two releases differ.",
    "tag": "Give a release a name.",
    "rollback": "Go back to an earlier release.",
    "gc": "Free what no kept release uses.",
    "copy": "Copy a release to another store.",
    "export": "Lay a release out for other tools.",
    "convert": "Convert images for CLIP_benchmark, with no catalog.",
    "trace": "List the next samples of a saved loader state.",
}
"""Each is the function of that name in the module of that name under `commands`."""

# Plain help starts sooner than Rich's, and fits a narrow terminal.
_STYLE: dict[str, Any] = {"rich_markup_mode": None, "pretty_exceptions_enable": False}


class _Command(TyperCommand):
    """Its help says `REF`, where Typer's says `{REF}` and `REF <str>`."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [piece.strip("{}") for piece in super().collect_usage_pieces(ctx)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for kind in ("argument", "option"):
            params = (each for each in self.get_params(ctx) if each.param_type_name == kind)
            if rows := list(filter(None, (each.get_help_record(ctx) for each in params))):
                with formatter.section(f"{kind.title()}s"):
                    formatter.write_dl([(name.partition(" <")[0], text) for name, text in rows])


def load_command(name: str) -> Any:
    alone = typer.Typer(add_completion=False, **_STYLE)
    function = getattr(import_module(f"shardyard.commands.{name}"), name)
    alone.command(name, cls=_Command)(function)
    return typer.main.get_command(alone)


class _Commands(TyperGroup):
    """It lists stand-ins, and calls the real one."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        return name, load_command(name) if name else None, rest


app = typer.Typer(
    name="shardyard",
    cls=_Commands,
    epilog="Start with `shardyard init SOURCE`, then `shardyard build`.\n\n"
    "Exit status: 0 done, 1 a build or check failed, 2 a wrong call or catalog.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
    **_STYLE,
)
for _name, _summary in COMMANDS.items():
    app.command(_name, short_help=_summary)(lambda: None)


def _say_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"shardyard {version('shardyard')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_say_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Builds checked, versioned training data from a catalog."""


def main() -> None:
    # As Ctrl-C does, these let a build end its workers and cancel its jobs. `nohup` still works.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        with whole_refs_in_bash():
            app(prog_name="shardyard")
    except ShardyardError as error:
        from shardyard.terminal import complain

        complain(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
