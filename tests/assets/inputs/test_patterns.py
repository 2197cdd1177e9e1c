import errno
import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardyard_assets.inputs.patterns import match_local
from shardyard_store import ShardyardError
from shardyard_store.io.braces import expand_braces
from tests.assets.spilling.limits import spilling_after

word = st.text("abc/.-", max_size=3)
ranges = st.builds(
    lambda first, more, width: f"{{{first:0{width}d}..{first + more:0{width}d}}}",
    st.integers(0, 110),
    st.integers(0, 12),
    st.integers(1, 4),
)
choices = st.lists(word, min_size=2, max_size=3).map(lambda each: "{" + ",".join(each) + "}")


@pytest.mark.skipif(not shutil.which("bash"), reason="it needs bash")
@settings(max_examples=40)
@given(st.lists(st.one_of(word, ranges, choices), max_size=4).map("".join))
def test_braces_expand_as_in_bash(pattern):
    shell = subprocess.run(["bash", "-c", f"echo x{pattern}"], capture_output=True, text=True)
    assert expand_braces(f"x{pattern}") == list(dict.fromkeys(shell.stdout.split()))


@pytest.mark.parametrize("pattern", ["{9..1}", "{0..99999999999}", "{0..9999}{0..9999}"])
def test_an_absurd_range_is_refused(pattern):
    with pytest.raises(ShardyardError, match="range"):
        expand_braces(pattern)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        (r"a\b\{1..2}.tar", [r"a\b\1.tar", r"a\b\2.tar"]),
        (r"{a\,b\\}", ["a\\", r"b\\"]),
        ("draft {/{08..10}", ["draft {/08", "draft {/09", "draft {/10"]),
        ("}{x,y}{", ["}x{", "}y{"]),
        ("{split}/{}/{a..c}/{1..2}", ["{split}/{}/{a..c}/1", "{split}/{}/{a..c}/2"]),
        ("{1..2,3}", ["1..2", "3"]),
    ],
)
def test_backslashes_and_other_braces_are_part_of_the_name(pattern, names):
    assert expand_braces(pattern) == names


def test_globs_ranges_and_paths_that_look_like_them(tmp_path):
    base = tmp_path / "odd [1]"
    for name in ("a/00.tar", "a/01.tar", "a/03.tar", "a/.hidden.tar", "b[x]/0.tar"):
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).touch()
    tars = [base / f"a/{name}.tar" for name in ("00", "01", "03")]
    assert match_local("a/*.tar", base) == (base / "a", tars)
    assert match_local("a/{00..01}.tar", base) == (base / "a", tars[:2])
    assert match_local("b[x]", base) == (base, [base / "b[x]"])
    with pytest.raises(ShardyardError, match=r"does not exist: .*a/02\.tar"):
        match_local("a/{00..03}.tar", base)
    with pytest.raises(ShardyardError, match="Nothing matches"):
        match_local("a/*.zip", base)


@pytest.mark.parametrize("pattern", ["*/*.tar", "**/*.tar", "**", "{a,b}/*", "*/*/*.tar"])
def test_a_folder_that_cannot_be_read_is_an_error_and_not_an_empty_one(
    tmp_path, monkeypatch, pattern
):
    for name in ("a/0.tar", "a/c/0.tar", "b/1.tar"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def refusing(real):  # as root, no mode keeps us out
        def call(path):
            if os.path.normpath(path) == str(tmp_path / "b"):
                raise PermissionError(errno.EACCES, "Permission denied")
            return real(path)

        return call

    with monkeypatch.context() as patch:
        for name in ("scandir", "listdir"):
            patch.setattr(os, name, refusing(getattr(os, name)))
        with pytest.raises(ShardyardError, match="/b: Permission denied"):
            match_local(pattern, tmp_path)


@pytest.mark.parametrize("limit", [4, 1000])
def test_matches_sort_as_paths_within_each_choice_and_come_once(tmp_path, limit):
    paths = [tmp_path / folder / f"{n}.png" for folder in ("a", "a-b", "b") for n in range(3)]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    with spilling_after(limit):
        assert match_local("{b,*}/*.png", tmp_path) == (tmp_path, paths[6:] + paths[:6])
