"""Write the synthetic data that a guide starts from."""

import argparse
from importlib import import_module
from pathlib import Path

from shardyard_store.errors import UsageError, needs_extra

_MODULES = {
    "shapes": "shapes",
    "tars": "shapes",
    "houses": "houses",
    "motion": "motion",
    "ocean": "ocean",
    "weather": "weather",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m shardyard.demo", description=__doc__)
    parser.add_argument("kind", choices=_MODULES)
    parser.add_argument("path", type=Path, help="a folder that is new or empty")
    kind, path = vars(parser.parse_args()).values()
    try:
        # The files are named like those of real datasets, which must never be overwritten.
        if path.exists() and any(path.iterdir()):
            raise UsageError(f"{path} is not empty. Remove it, or name another folder.")
        with needs_extra("build", f"Writing the synthetic {kind}"):
            write = getattr(import_module(f"shardyard.demo.{_MODULES[kind]}"), f"write_{kind}")
        if path.exists() and kind == "ocean":  # write_ocean skips a path that exists
            path.rmdir()
        write(path)
    except UsageError as error:
        parser.exit(2, f"error: {error}\n")
    except OSError as error:
        parser.exit(2, f"error: Cannot write to {path}: {error.strerror}.\n")
    print(f"Wrote synthetic {kind} to {path}")


if __name__ == "__main__":
    main()
