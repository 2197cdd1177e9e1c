"""An install without extras, as on a training node, reads every kind of release."""

import subprocess
import sys
import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import REPOSITORY

READ_ALL = """
import sys
from importlib.machinery import PathFinder
from pathlib import Path

class PlainFinder(PathFinder):
    @classmethod
    def find_spec(cls, name, *others):
        return None if name in sys.argv[1:] else super().find_spec(name, *others)

sys.meta_path[sys.meta_path.index(PathFinder)] = PlainFinder
from tests.frozen.loaders import assert_resumes

for path in Path("tests/frozen").glob("format-*/states/*.json"):
    assert_resumes(path)
    print(path.stem)
assert set(sys.argv[1:]).isdisjoint(sys.modules)
"""


def installed_with(requirements):
    """The names of the distributions that these requirements bring, directly or not."""
    seen, waiting = set(), list(map(Requirement, requirements))
    while waiting:
        wanted = waiting.pop()
        for extra in ("", *wanted.extras):
            if (found := (canonicalize_name(wanted.name), extra)) not in seen:
                seen.add(found)
                needs = map(Requirement, metadata.requires(wanted.name) or ())
                waiting += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def test_views_and_joins_resume_with_only_the_required_packages():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    plain = installed_with(project["dependencies"]) | {"shardyard"}
    absent = {
        module
        for module, owners in metadata.packages_distributions().items()
        if plain.isdisjoint(map(canonicalize_name, owners))
    } - {"tests", *sys.stdlib_module_names}
    assert {"dagster", "duckdb", "faiss", "pandas", "xarray"} <= absent
    command = [sys.executable, "-c", READ_ALL, *absent]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {"view", "join", "windows"} <= set(done.stdout.split())
