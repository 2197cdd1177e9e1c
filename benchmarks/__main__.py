"""Runs each benchmark in a process of its own, and prints all their targets as one table.

The rest are run by themselves. `many_files`, `many_samples`, `many_shards` and `scale --release`
are slow, `urls` needs img2dataset, and `gpu` needs a GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness

PEERS = Path(".venv-peers/bin/python")
_WITH_PEERS = ("images", "remote")
BENCHMARKS = {
    "images": "",
    "remote": "",
    "scale": "--rounds 5",
    "conversion": "--rounds 3 --images 40",
    "image_build": "--files 40000",
    "posteriors": "",
    "features": "",
    "views": "",
    "loading": "",
    "featurising": "",
    "opening_scenes": "--rounds 1",
    "grids": "{scratch}",
}


def run(name: str, collected: Path) -> bool:
    """Its details go to standard error."""
    peers = name in _WITH_PEERS and PEERS.exists()
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        options = [each.format(scratch=scratch) for each in BENCHMARKS[name].split()]
        done = subprocess.run(
            [PEERS if peers else sys.executable, "-m", f"benchmarks.{name}", *options]
            + ["--peers"] * peers,
            env=os.environ | {harness.COLLECTED: str(collected)},
            stdout=sys.stderr,
        )
    print(f"\n{name} took {time.perf_counter() - start:.0f} s.\n", file=sys.stderr)
    return done.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", choices=BENCHMARKS, nargs="+", default=list(BENCHMARKS))
    with tempfile.NamedTemporaryFile("r") as collected:
        failed = [name for name in parser.parse_args().only if not run(name, Path(collected.name))]
        targets = [harness.Target(**json.loads(line)) for line in collected]
    harness.print_machine("torch", "pillow", "simplejpeg", "pyarrow", "webdataset")
    harness.print_targets(targets)
    if not PEERS.exists():
        print("\nThe rows against LitData and SPDL are left out. `make bench` installs them.")
    if failed:
        sys.exit(f"\nThese benchmarks failed, and their rows are missing: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
