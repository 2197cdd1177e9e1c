"""Hub repositories with subsets, on disk and behind a stand-in for the Hub on loopback."""

import io

import pyarrow as pa
import pyarrow.parquet
import pytest
import yaml

from tests.assets.recipes.images.sources.building import (
    annotations,
    build,
    describe,
    encoded,
    failure,
    snapshot,
    write_tree,
)
from tests.servers.hub import running_hub


def table(*texts):
    file = io.BytesIO()
    images = [encoded(sum(text.encode())) for text in texts]
    pyarrow.parquet.write_table(pa.table({"image": images, "text": texts}), file)
    return file.getvalue()


def card(*configs):
    return f"---\n{yaml.safe_dump({'configs': list(configs)})}---\n# Digits\n"


def config(name, default=False, **splits):
    files = [{"split": split, "path": path} for split, path in splits.items()]
    return {"config_name": name, "data_files": files} | ({"default": True} if default else {})


TABLES = {
    "cropped/train-00000-of-00001.parquet": table("c1", "c2"),
    "cropped/test-00000-of-00001.parquet": table("c3"),
    "full/train-00000-of-00001.parquet": table("f1"),
    "full/extra-00000-of-00001.parquet": table("f2"),
}
CROPPED = config("digits", train="cropped/train-*", test=["cropped/test-*"])
FULL = config("houses", train="full/train-*", extra="full/extra-*")
IN_A_FOLDER = {"config_name": "by_folder", "data_dir": "cropped"}
EVERYTHING = config("all", train="*/train-*")


def repository(project, *configs):
    return write_tree(project.root / "my [repo]", **TABLES, **{"README.md": card(*configs)})


@pytest.mark.parametrize("subset", ["digits", "houses", "by_folder", "all"])
def test_each_subset_holds_what_datasets_loads(project, tmp_path, subset):
    import datasets

    root = repository(project, CROPPED, FULL, IN_A_FOLDER, EVERYTHING)
    plain = write_tree(tmp_path / "plain", **snapshot(root))
    theirs = datasets.load_dataset(str(plain), subset, cache_dir=tmp_path / "cache")
    build(project, root, list(theirs), subset=subset)
    assert annotations(project) == {x: " ".join(sorted(theirs[x]["text"])) for x in theirs}


def test_subsets_are_never_merged(project):
    root = repository(project, CROPPED, FULL)
    assert "has the subsets digits, houses" in failure(project, root)
    assert "Did you mean 'houses'" in failure(project, root, subset="house")
    assert "no split for 'test'" in failure(project, root, ["test"], subset="houses")
    assert "has no subsets" in failure(project, root / min(TABLES), subset="houses")


def test_the_default_subset_is_read_with_a_warning(project):
    describe(project, repository(project, CROPPED, FULL | {"default": True}))
    assert "Only its default, 'houses', is read" in project.try_build().err
    assert annotations(project) == {"train": "f1"}


def test_the_only_subset_that_was_downloaded_needs_no_name(project):
    root = repository(project, CROPPED, config("gone", train="gone/*"))
    build(project, root)
    assert annotations(project) == {"train": "c1 c2"}


def test_without_a_card_folders_of_splits_are_subsets(project):
    write_tree(project.data, **{x: data for x, data in TABLES.items() if "extra" not in x})
    assert "has the subsets cropped, full" in failure(project, "data")
    build(project, "data", subset="full")
    assert annotations(project) == {"train": "f1"}
    assert build(project, "data/*/train-*")["samples"] == 3


def test_a_card_of_one_subset_changes_no_version(project):
    write_tree(project.data, **{x.replace("cropped", "data"): TABLES[x] for x in list(TABLES)[:2]})
    version = build(project, "data", ["train", "test"])["version"]
    configs = config("default", train="data/train-*", test="data/test-*")
    (project.data / "README.md").write_text(card(configs))
    assert build(project, "data", ["train", "test"])["version"] == version


def test_subsets_of_image_folders(project):
    configs = [config(x, train=f"{x}/train/**", test=f"{x}/test/**") for x in ("big", "small")]
    images = "big/train/{cat,dog}/1.jpg", "big/test/cat/2.jpg", "small/{train,test}/emu/1.jpg"
    write_tree(project.data, *images, **{"README.md": card(*configs)})
    build(project, "data", ["train", "test"], subset="big")
    assert annotations(project) == {"train": "cat dog", "test": "cat"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (card(config("a", train="../other/*")), "outside the repository"),
        (card({"data_files": "x"}), "config_name"),
        ("---\nconfigs: [\n---\n", "README.md cannot be used"),
    ],
)
def test_a_faulty_card_is_named(project, text, words):
    assert words in failure(project, write_tree(project.data, **TABLES, **{"README.md": text}))


def test_init_writes_the_subset_and_names_the_others(project):
    root = repository(project, CROPPED, FULL)
    assert "subsets digits, houses. The entry reads 'digits'" in project.run("init", root).err
    assert project.run("init", root, "--param", "subset=houses").err == ""
    assert project.try_build().status == 0
    assert annotations(project, "my_repo") == {"train": "c1 c2", "test": "c3"}
    assert annotations(project, "my_repo_2") == {"train": "f1", "extra": "f2"}


@pytest.fixture
def hub():
    with running_hub("team/digits") as hub:
        hub.commit(TABLES | {"README.md": card(CROPPED, FULL).encode()})
        yield hub


def test_only_the_chosen_subset_is_downloaded(project, hub):
    keys = {"recipe": "images", "source": "hf://datasets/team/digits"}
    keys |= {"storage_options": {"endpoint": hub.url}, "splits": ["train", "extra"]}
    project.write_catalog(pets=keys)
    assert "has the subsets digits, houses" in project.try_build().err
    project.write_catalog(pets=keys | {"params": {"subset": "houses"}})
    version = project.build()["version"]
    assert annotations(project) == {"train": "f1", "extra": "f2"}
    assert not [each for each in hub.calls("resolvers") if "cropped" in each]
    assert not project.stale()
    hub.server.requests.clear()
    assert (project.build("--offline")["version"], hub.server.requests) == (version, [])
    local = build(project, repository(project, CROPPED, FULL), ["train", "extra"], subset="houses")
    assert local["version"] == version
