import subprocess
import sys

import dagster as dg
import pytest

from shardyard.definitions import load_definitions
from shardyard_assets.recipes.registry import _BUILT_IN
from tests.helpers import REPOSITORY, run_cli


def imported_by(code, cwd):
    script = f"{code}\nimport sys\nprint(*{{name.partition('.')[0] for name in sys.modules}})"
    return set(subprocess.check_output([sys.executable, "-c", script], cwd=cwd, text=True).split())


def test_loading_the_definitions_imports_nothing_heavy_and_needs_no_source(project):
    project.set_pets()
    recipes = "".join(f"import {path.partition(':')[0]}\n" for path in _BUILT_IN.values())
    code = f"{recipes}from shardyard.definitions import defs\ndefs().get_repository_def()"
    assert not imported_by(code, project.root) & {"torch", "pandera", "datasets"}
    assert [path.name for path in project.root.iterdir()] == ["shardyard.yaml"]


def test_the_command_line_and_a_worker_start_without_dagster_or_torch(tmp_path):
    code = "import shardyard.cli, shardyard_assets.building.shard_task"
    code += ", shardyard_assets.engines.worker"
    assert not imported_by(code, tmp_path) & {"torch", "dagster", "pandera"}


@pytest.mark.parametrize("command", ["build", "ui"])
def test_a_missing_extra_gives_the_install_line(project, command):
    script = "import sys; sys.modules['dagster'] = None; from shardyard.cli import main; main()"
    arguments = [sys.executable, "-c", script, command]
    done = subprocess.run(arguments, cwd=project.with_pets().root, capture_output=True, text=True)
    assert done.returncode == 2
    assert "pip install '.[build]'" in done.stderr


def test_odd_names_and_a_broken_entry_leave_the_definitions_whole(project):
    entry = {"recipe": "images", "source": "data", "schedule": "@daily", "verify": "@daily"}
    names = ["my-pets", "2024", "import", "context", "build", "verify", "My_Pets", "my_pets"]
    (project.root / "faulty.py").write_text(
        "from shardyard_assets.recipes.records.recipe import RecordsRecipe\n"
        "class Own(RecordsRecipe):\n    def __init__(self, *given): 1 / 0\n"
    )
    project.write_catalog(
        **dict.fromkeys(names, entry),
        **{name: {"recipe": "imagez"} for name in ("wrong", "wrong-too", "wrong_too")},
        own=entry | {"recipe": "faulty:Own", "params": {"function": "a:b"}},
    )
    definitions = load_definitions(project.catalog)
    dg.Definitions.validate_loadable(definitions)
    graph = definitions.resolve_asset_graph()
    assert len(graph.get_all_asset_keys()) == 6 * 4 + 6
    assert "ZeroDivisionError" in graph.get(dg.AssetKey(["own", "release"])).description
    assert "Did you mean 'images'" in graph.get(dg.AssetKey(["wrong", "release"])).description


def test_init_writes_the_workspace_that_the_repository_has(project):
    assert run_cli("init", "--catalog", project.catalog).status == 0
    assert (project.root / "workspace.yaml").read_text() == (
        REPOSITORY / "workspace.yaml"
    ).read_text()
