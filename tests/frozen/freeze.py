"""Freeze the samples of a new format: `python -m tests.frozen.freeze FOLDER`.

They are built in the new FOLDER, whose path stays in their manifests, so choose a neutral one.
A released format's samples are never regenerated. If their test fails, users' stores break too.
"""

import json
import shutil
import sys
from pathlib import Path

from shardyard_store.releases.documents import FORMAT
from tests.frozen import sample
from tests.frozen.loaders import FOLLOWING, endless, open_loader, take
from tests.helpers import Project


def freeze_states(root):
    (root / "states").mkdir()
    for name, case in sample.CASES.items():
        with open_loader(case, root) as loader:
            take(batches := endless(loader), 3)
            frozen = case | {"state": loader.state_dict(), "batches": take(batches, FOLLOWING)}
        (root / f"states/{name}.json").write_text(json.dumps(frozen) + "\n")


def main(folder):
    target = Path(__file__).with_name(f"format-{FORMAT}")
    if target.exists():
        raise SystemExit(f"{target} exists.")
    folder.mkdir()
    project = Project(folder)
    sample.write_sources(project)
    sample.build(project)
    freeze_states(folder)
    # The files in `unpacked` are caches, and are named after this machine.
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("__pycache__", "unpacked"))
    shutil.rmtree(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
