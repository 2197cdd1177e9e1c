"""A clone made without Git LFS: every kind of source file is named as a pointer."""

import hashlib

import pytest

from tests.assets.recipes.images.sources.building import build, failure, write_pets
from tests.helpers import write_image


def write_pointer(path, size=1234, newline="\n"):
    """The three lines of the Git LFS specification."""
    lines = [
        "version https://git-lfs.github.com/spec/v1",
        f"oid sha256:{hashlib.sha256(path.name.encode()).hexdigest()}",
        f"size {size}",
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(line + newline for line in lines).encode())
    return path


@pytest.mark.parametrize(
    "name", ["a.parquet", "a.arrow", "a.tar", "a.tar.gz", "a.zip", "a.csv", "a.json", "cat/a.jpg"]
)
@pytest.mark.parametrize(("size", "newline"), [(1, "\n"), (10**12, "\r\n")])
def test_an_image_source(project, name, size, newline):
    pointer = write_pointer(project.data / name, size, newline)
    message = failure(project, project.data if name.endswith("jpg") else pointer)
    assert pointer.name in message
    assert "Git LFS pointer" in message


def test_a_pointer_is_never_published_as_a_caption(project):
    write_image(project.data / "a.jpg").with_suffix(".txt").write_text("a cat")
    write_pointer(write_image(project.data / "b.jpg").with_suffix(".txt"))
    assert "b.txt is a Git LFS pointer" in failure(project, "data", rejects=1)


def test_a_real_preview_is_not_taken_for_the_dataset(project):
    write_pointer(project.data / "data/train-00000-of-00001.parquet")
    write_image(project.data / "preview.jpg")
    assert "parquet is a Git LFS pointer" in failure(project, "data")


def test_a_table_that_may_be_unrelated_is_named_and_the_folders_are_read(project):
    write_pointer(write_pets(project.data) / "labels.csv")
    assert build(project, "data")["samples"] == 3
    assert "labels.csv is a Git LFS pointer" in project.try_build().err


@pytest.mark.parametrize(
    ("recipe", "name"),
    [("tars", "0.tar"), ("scenes", "0.tar"), ("posteriors", "0.pt"), ("grid", "a.nc")],
)
def test_other_recipes(project, recipe, name):
    pointer = write_pointer(project.data / name)
    source = pointer if recipe == "grid" else project.data
    project.write_catalog(pets={"recipe": recipe, "source": str(source)})
    result = project.try_build()
    assert result.status == 1
    assert "Git LFS pointer" in result.err
