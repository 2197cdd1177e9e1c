import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from shardyard_assets.catalog import load_catalog

HEAD = "datasets:\n  pets:\n    recipe: images\n    source: data/{split}\n"


def pets(project, text):
    project.catalog.write_bytes(text if isinstance(text, bytes) else text.encode())
    [dataset] = load_catalog(project.catalog).select()
    return dataset


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (HEAD + "    splitz: [a]\n", 5, "unknown key 'splitz'. Did you mean 'splits'?"),
        (HEAD + "    params:\n      max_cuont: 3\n", 6, "Did you mean 'max_count'?"),
        (HEAD + "    checks: {leakge: off}\n", 5, "Did you mean 'leakage'?"),
        (HEAD + "    checks: {leakage: eror}\n", 5, "Did you mean 'error'?"),
        (HEAD + "    checks: {max_rejected: 5}\n", 5, "less than or equal to 1"),
        (HEAD + "    splits:\n      source: {sorce: x}\n", 6, "Did you mean 'source'?"),
        (HEAD + "    splits: [a, a]\n", 5, "names a split twice"),
        (HEAD + "    splits: [a/b]\n", 5, "letters, digits"),
        (HEAD + "    splits: []\n", 5, "at least 1 item"),
        (HEAD + "    params: {max_count: many}\n", 5, "'many' is not allowed"),
        (HEAD + "    params: {max_count: true}\n", 5, "should be a number"),
        (HEAD + "    params: {max_count: 0}\n", 5, "greater than 0"),
        (HEAD + "    params: 3\n", 5, "block of `key: value`"),
        (HEAD + "    source: other\n", 5, "also set on line 4"),
        (HEAD + "    engine: {kind: locl}\n", 5, "Did you mean 'local'?"),
        (HEAD + "    engine: {time: 90}\n", 5, "span of time"),
        (HEAD + "\tsplits: [a]\n", 5, "spaces, not tabs"),
        (HEAD + "    revision: ${NOT_SET_ANYWHERE}\n", 5, "NOT_SET_ANYWHERE is not set"),
        (HEAD + "    params: &a {classes: *a}\n", 5, "contains itself"),
        (HEAD + "  Pets: {recipe: images, source: x}\n", 5, "too much like 'pets'"),
        (HEAD.replace("recipe", "recipie"), 3, "Did you mean 'recipe'?"),
        (HEAD.replace("images", "image"), 3, "Did you mean 'images'?"),
        (HEAD.replace("datasets", "dataset"), 1, "Did you mean 'datasets'?"),
        (HEAD.replace("pets", "my pets"), 2, "letters, digits"),
        (HEAD.replace("data/{split}", "{split}/data"), 4, "quote a value"),
        (HEAD.replace("    source: data/{split}\n", ""), 2, "has no `source`"),
        ("datasets:\n  - pets\n", 1, "each dataset's name"),
        ("- pets\n", 1, "block of `key: value`"),
    ],
)
def test_a_mistake_gives_its_line_and_status_2(project, text, line, message):
    project.catalog.write_text(text)
    result = project.run("build")
    assert result.status == 2
    assert f"shardyard.yaml, line {line}" in result.err
    assert message in result.err
    assert result.err.count("\n") == 1
    assert not project.store.exists()


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [(None, [], "no catalog at"), ("", [], "lists no datasets"), (HEAD, ["pet"], "mean 'pets'")],
)
def test_a_wrong_call_gives_status_2_and_still_json(project, text, arguments, message):
    if text is not None:
        project.catalog.write_text(text)
    result = project.run("build", "--json", *arguments)
    assert (result.status, result.json) == (2, {})
    assert message in result.err


def test_values_that_old_yaml_would_misread_stay_as_typed(project):
    dataset = pets(
        project,
        HEAD
        + "    splits: [no, 007]\n"
        + "    params: {classes: [no, 007, 1.50, 12, true, null, 2020-02-30], max_size: 1.5GB}\n"
        + "    checks: {leakage: off, max_rejected: 1e-3}\n"
        + "    engine: {time: 2:00:00}\n",
    )
    assert [split.split for split in dataset.splits] == ["no", "007"]
    assert dataset.recipe.params.classes == [
        "no",
        "007",
        "1.50",
        "12",
        "true",
        "null",
        "2020-02-30",
    ]
    assert dataset.recipe.params.max_size == 1_500_000_000
    assert (dataset.checks.leakage, dataset.checks.max_rejected) == ("off", 0.001)
    assert dataset.engine.time == 7200


@given(st.lists(st.text("0179.e-+_xnoulTRUE~é", min_size=1, max_size=6), unique=True, min_size=1))
def test_class_names_come_back_as_any_yaml_writer_wrote_them(project, classes):
    entry = {"recipe": "images", "source": "x", "params": {"classes": classes}}
    assert (
        pets(project, yaml.safe_dump({"datasets": {"a": entry}})).recipe.params.classes == classes
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_catalog_saved_on_windows(project, encoding):
    text = HEAD.replace("data/", "données/").replace("\n", "\r\n")
    assert (
        pets(project, text.encode(encoding)).splits[0].location == f"{project.root}/données/train"
    )


def test_variables_anchors_and_sources_of_their_own(project, monkeypatch):
    monkeypatch.setenv("ROOT", "/data")
    monkeypatch.setenv("WORKERS", "3")
    project.catalog.write_text(
        "store: ${ROOT}/store\n"
        "engine:\n  workers: ${WORKERS}\n"
        "datasets:\n"
        "  a: &a\n"
        "    recipe: images\n"
        "    source: ../x/{split}\n"
        "    params:\n"
        "    splits:\n      train:\n      val: {source: '${ROOT}/v'}\n"
        "  b: {<<: *a, source: y, engine: {kind: inline}}\n"
    )
    a, b = load_catalog(project.catalog).select()
    assert (a.store, a.engine.workers, b.engine.kind) == ("/data/store", 3, "inline")
    assert [s.location for s in a.splits] == [f"{project.root.parent}/x/train", "/data/v"]
    assert [s.location for s in b.splits] == [f"{project.root}/y", "/data/v"]


def test_one_wrong_entry_leaves_the_others_usable(project):
    project.with_pets()
    project.catalog.write_text(HEAD + "  other: {recipe: imagez}\n")
    assert project.build("pets")["samples"] == 20
    assert project.try_build().status == 2
