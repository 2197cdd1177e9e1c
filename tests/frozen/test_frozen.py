"""Stores of every released format must still open. Fix the code, never these samples."""

import json
import shutil
from pathlib import Path

import pytest

from tests.frozen.loaders import assert_alike, endless, open_loader, take
from tests.helpers import Project

HERE = Path(__file__).parent
NAMES = {"pets", "web", "words", "houses", "moves", "latents", "ocean"}


@pytest.fixture(params=sorted(HERE.glob("format-*")), ids=lambda folder: folder.name)
def frozen(request, tmp_path):
    """A copy of the frozen store, at another path than the one where it was built."""
    return Project(shutil.copytree(request.param, tmp_path / "project"))


@pytest.mark.parametrize("path", sorted(HERE.glob("format-*/states/*.json")), ids=lambda p: p.stem)
def test_a_saved_state_is_followed_by_the_same_batches(path):
    case = json.loads(path.read_text())
    with open_loader(case, path.parent.parent) as loader:
        loader.load_state_dict(case["state"])
        assert_alike(take(endless(loader), len(case["batches"])), case["batches"], "batches")


def test_every_release_verifies_with_its_tags_and_rejects(frozen):
    status = frozen.run("status", "--json").json
    assert status.keys() == NAMES
    assert list(frozen.rejects()) == ["cat/broken.png"]
    for ref in (*NAMES, "pets@first", "pets@second"):
        result = frozen.run("verify", ref)
        assert result.status == 0, result.out + result.err
    assert frozen.release("pets").ref == frozen.release("pets@first").ref
    assert "+ dog/extra" in frozen.run("diff", "pets", "pets@second").out


def test_its_catalog_builds_nothing_anew_and_collecting_harms_nothing(frozen):
    before = {name: frozen.release(name).manifest.version for name in NAMES}
    assert frozen.run("gc", "--keep", "0", "--grace", "0").status == 0
    result = frozen.try_build()
    assert result.status == 0, result.err
    assert {name: (each["version"], each["built"]) for name, each in result.json.items()} == {
        name: (version, 0) for name, version in before.items()
    }
