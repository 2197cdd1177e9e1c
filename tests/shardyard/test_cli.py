"""Help, start-up, completion, and a newcomer's first commands."""

import os
import pkgutil
import runpy
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from shardyard import commands
from shardyard.cli import COMMANDS
from tests.assets.recipes.images.sources.building import write_tar
from tests.helpers import SHARDYARD, Project, run_cli, write_image
from tests.scenes import write_house_tars, write_legacy


def test_every_command_is_listed_whole_and_has_its_own_help():
    modules = {each.name for each in pkgutil.iter_modules(commands.__path__)}
    assert modules - {"options", "completion"} == set(COMMANDS)
    listed = " ".join(run_cli("--help").out.split())
    for name, summary in COMMANDS.items():
        assert f"{name} {summary}" in listed
        own = run_cli(name, "-h").out
        assert own.startswith(f"Usage: shardyard {name} [OPTIONS]")
        assert not {"<list[str]>", "<str>", "<path>", "<int", "{REF}"} & set(own.split())
    assert "--workers N " in run_cli("build", "-h").out
    assert "\n  REF  NAME, NAME@VERSION" in run_cli("show", "-h").out
    assert "Did you mean 'build'?" in run_cli("biuld").err
    assert run_cli("--version").out == f"shardyard {version('shardyard')}\n"


def test_the_list_of_commands_imports_no_heavy_library():
    code = "import sys, shardyard.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "pyarrow", "shardyard_assets"} & set(loaded)


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("def count_word(sample, rng): return count_words", 2),
        ("if True:\n  count_words = lambda sample, rng: {'a': 1}", 0),
        ("globals()['count_' + 'words'] = lambda sample, rng: {'a': 1}", 0),
    ],
)
def test_a_missing_function_is_a_wrong_catalog(project, code, status):
    write_tar(project.data / "0.tar", {"a.txt": b"a"})
    (project.root / "counting.py").write_text(code)
    params = {"function": "counting:count_words"}
    project.write_catalog(words={"recipe": "records", "source": "data", "params": params})
    for result in (project.run("plan"), project.try_build()):
        assert result.status == status, result.err
        assert ("Did you mean 'count_word'?" in result.err) == bool(status)


@pytest.mark.skipif(not shutil.which("bash"), reason="it needs bash")
def test_bash_completes_names_refs_tags_and_engines(tmp_path):
    project = Project(tmp_path / "project").with_pets(each=1)
    release = project.build()["version"]
    project.run("tag", "pets", "paper")
    home = {"HOME": str(tmp_path), "PATH": f"{Path(SHARDYARD).parent}:{os.environ['PATH']}"}
    # Each line is split into words as bash would, and the cursor is at the last word.
    cases = {
        "bu": ["build"],
        "fetch p": ["pets"],
        "build --engine s": ["slurm"],
        "show ''": ["pets"],
        "show pets @": ["@latest", "@paper", f"@{release}"],
        "export --catalog project/shardyard.yaml pets @ p": ["@paper"],
        "export pets @ paper ''": [],
        "show nothing @ x": [],
    }
    script = ["shardyard --install-completion >&2", ". ~/.bashrc"]
    for words in cases:
        script += [
            "cd ~" if "--catalog" in words else "cd ~/project",
            f"COMP_WORDS=(shardyard {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))",
            '_shardyard_completion shardyard; echo "${COMPREPLY[@]}"',
        ]
    done = subprocess.run(
        ["bash", "-c", "\n".join(script)], env=os.environ | home, capture_output=True, text=True
    )
    assert [line.split() for line in done.stdout.splitlines()] == list(cases.values()), done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("legacy", [False, True])
def test_init_recognises_scenes(project, legacy):
    folder = project.root / "houses"
    if legacy:
        write_legacy(folder, [2], prefix="validation.sem_v11")
    else:
        write_house_tars(folder / "data/validation", [1])
    assert project.run("init", folder).status == 0
    assert project.build()["samples"] == 1 + legacy
    manifest = project.release("houses").manifest
    assert (manifest.recipe, list(manifest.splits)) == ("scenes", ["validation"])


def test_convert_tells_of_a_wrong_path_size_or_split(project):
    write_image(project.data / "train/cat/a.jpg")
    convert = ["convert", "-o", project.root / "out", "-d"]
    assert "pass --split train" in run_cli(*convert, project.data / "train").out
    assert "--split" not in run_cli(*convert, project.data, "-s", "train").out
    for wrong, words in (
        (["dtaa/train"], "no file or folder 'dtaa/train'. Correct --dataset."),
        ([project.data, "--max-size", "big"], "such as 500MB"),
    ):
        result = run_cli(*convert, *wrong)
        assert result.status == 2
        assert words in result.err


def test_synthetic_data_never_overwrites_real_data(tmp_path, monkeypatch):
    (tmp_path / "Mean.npy").write_bytes(b"real")
    monkeypatch.setattr(sys, "argv", ["", "motion", str(tmp_path)])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_module("shardyard.demo", run_name="__main__")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"real"]


def test_status_reads_the_named_store_where_there_is_no_catalog(project, tmp_path, monkeypatch):
    version = project.with_pets(each=2).build()["version"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDYARD_STORE", str(project.store))
    assert run_cli("status", "--json").json["pets"]["version"] == version
    assert "Did you mean 'pets'" in run_cli("status", "pet").err
    monkeypatch.setenv("SHARDYARD_STORE", str(tmp_path / "nowhere"))
    assert "nowhere holds no dataset" in run_cli("status").err
    monkeypatch.chdir(project.root)
    assert run_cli("status", "--json").json["pets"]["version"] == version
