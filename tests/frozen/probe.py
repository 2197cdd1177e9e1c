"""Try the project in the current folder with the Shardyard on the path, and print the outcomes."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from importlib import metadata
from pathlib import Path

from shardyard.cli import main
from shardyard_loaders import Images, Loader
from shardyard_store import ShardyardError
from tests.frozen.loaders import assert_resumes


def command(*arguments):
    """Run a command. Return what it printed if it failed, else None."""
    sys.argv = ["shardyard", *arguments]
    with redirect_stdout(said := io.StringIO()), redirect_stderr(said):
        try:
            main()
        except SystemExit as stop:
            return " ".join(said.getvalue().split()) if stop.code else None


def state_error(path):
    with Loader(Images("pets", "train", store="store"), 2, workers=0) as loader:
        try:
            loader.load_state_dict(json.loads(path.read_text())["state"])
        except ShardyardError as error:
            return str(error)


def resumed(paths):
    """Yield each state that is resumed. One that gives other batches raises AssertionError."""
    for path in paths:
        # An older Shardyard also lacks some classes and arguments.
        with suppress(ShardyardError, TypeError, AttributeError):
            assert_resumes(path)
            yield path.stem


if __name__ == "__main__":
    names = [each.name for each in Path("store/datasets").iterdir()]
    states = sorted(Path.cwd().glob("states/*.json"))
    outcomes = {
        "version": metadata.version("shardyard"),
        "verify": {name: command("verify", name) for name in names},
        "states": {path.stem: state_error(path) for path in states},
        "resumed": list(resumed(states)),
        "gc": command("gc", "--keep", "0", "--grace", "0"),
    }
    print(json.dumps(outcomes))
