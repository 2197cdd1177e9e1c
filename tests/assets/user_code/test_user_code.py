"""Which of the user's modules count, and that the code which runs is the code that was hashed."""

import sys
from importlib.util import spec_from_file_location

import pytest

from shardyard_assets.user_code.references import code_hashes, load_object
from shardyard_store.errors import UsageError
from tests.assets.recipes.records.test_records import failure, rows, set_words, write_function


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def write(folder, files):
    for name, code in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(code)


def test_every_way_to_import_is_followed_and_nothing_is_run(tmp_path):
    files = {
        "top.py": "import json, pack.a\nraise SystemExit\ndef f():\n    from loose.deep import b",
        "pack/__init__.py": "from . import c",
        "pack/a.py": "import importlib\nfrom .d import x\nimportlib.import_module('named')",
    }
    empty = ["pack/c.py", "pack/d.py", "pack/unused.py", "loose/deep/b.py", "named.py"]
    write(tmp_path, files | dict.fromkeys(empty, ""))
    expected = ["loose.deep.b", "named", "pack", "pack.a", "pack.c", "pack.d", "top"]
    assert list(code_hashes("top:f", tmp_path)) == expected


@pytest.mark.parametrize(
    "folder",
    [
        "str(Path(__file__).resolve().parent / 'third_party' / 'lib')",
        "os.path.join(os.path.dirname(__file__), 'third_party/lib')",
        "os.path.dirname(__file__) + '/third_party/lib'",
    ],
)
def test_a_module_in_a_folder_that_the_code_puts_on_the_path(project, folder):
    set_words(project, tars=1)
    head = f"import os, sys\nfrom pathlib import Path\nsys.path.append({folder})\nimport vendored"
    write_function(project, '\nreturn {"n": vendored.N}', head=head)
    for number in (1, 2):
        write(project.root, {"third_party/lib/vendored.py": f"N = {number}"})
        assert (project.build()["built"], rows(project)["s00"]["n"]) == (1, number)


def test_such_a_folder_that_cannot_be_foreseen_is_explained(project):
    set_words(project, tars=1)
    head = "import sys\nsys.path.append(__file__[:-11] + 'bil'[::-1])\nimport unforeseen"
    write_function(project, "\nreturn {}", head=head)
    write(project.root, {"lib/unforeseen.py": ""})
    assert "imports 'unforeseen' from a folder that it puts on sys.path" in failure(project)


def test_a_package_that_an_editable_install_finds(tmp_path, monkeypatch):
    class Finder:
        def find_spec(self, name, path, target=None):
            init = tmp_path / "libs/editable/__init__.py"
            return spec_from_file_location(name, init) if name == "editable" else None

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, Finder()])
    write(tmp_path / "libs/editable", {"__init__.py": "", "part.py": "N = 3"})
    write(tmp_path, {"user.py": "import editable.part"})
    assert list(code_hashes("user:f", tmp_path)) == ["editable", "editable.part", "user"]
    assert load_object("editable.part:N", tmp_path / "catalogs") == 3


def test_a_named_module_outside_the_folder_is_loaded_as_it_is_now(tmp_path):
    """A Dask worker outlives an edit, and would store the old code's work as the new code's."""
    sys.path.append(str(tmp_path / "code"))
    for number in (1, 2):
        write(tmp_path, {"code/outside.py": f"N = {number}"})
        assert load_object("outside:N", tmp_path / "catalogs") == number


def test_a_module_that_exits_when_it_is_imported(tmp_path):
    write(tmp_path, {"script.py": "import sys\nsys.exit(0)"})
    with pytest.raises(UsageError, match=r"'script' failed: SystemExit: 0 \(.*script.py, line 2"):
        load_object("script:f", tmp_path)
