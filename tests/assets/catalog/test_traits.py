"""The keys that only Dagster reads, judged by what Dagster makes of them."""

from datetime import timedelta

import dagster as dg
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from shardyard.definitions import load_definitions
from shardyard_assets.catalog import load_catalog
from shardyard_assets.catalog.traits import Traits

TRAITS = """\
    description: Cats and **dogs**.
    owners: [ann@example.org, team:vision]
    tags: {tier: gold, year: 2024, rate: 1.50, reviewed: true, public: }
    freshness: {warn: 36h, fail: 2d}
    pool: gpu
"""


def write(project, lines):
    entry = "  pets:\n    recipe: images\n    source: data/train\n"
    child = "  few:\n    recipe: view\n    from: pets\n"
    project.catalog.write_text(f"datasets:\n{child}{entry}{lines}")
    return project.catalog


def test_dagster_shows_them(project):
    definitions = load_definitions(write(project, TRAITS))
    graph = definitions.resolve_asset_graph()
    shards, release = (graph.get(dg.AssetKey(["pets", name])) for name in ("shards", "release"))
    tags = {"tier": "gold", "year": "2024", "rate": "1.50", "reviewed": "true", "public": ""}
    for node in (shards, release):
        assert node.owners == ["ann@example.org", "team:vision"]
        assert node.tags == tags | {"dagster/kind/images": ""}
        assert node.pools == {"gpu"}
    assert release.description == "Cats and **dogs**."
    assert release.freshness_policy == dg.FreshnessPolicy.time_window(
        timedelta(days=2), timedelta(hours=36)
    )
    assert [op.pool for op in definitions.resolve_job_def("build_pets").all_node_defs] == ["gpu"]
    child = graph.get(dg.AssetKey(["few", "release"]))
    assert (child.owners, child.freshness_policy, child.kinds) == ([], None, {"view"})


def test_they_change_no_version(project):
    write(project.with_pets(each=2), "")
    first = project.build("pets")
    write(project, f"{TRAITS}    auto: true\n")
    second = project.build("pets")
    assert (second["version"], second["built"]) == (first["version"], 0)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("owners: ann@example.org", {"owners": ["ann@example.org"]}),
        ("tags: [gold, '2024']", {"tags": {"gold": "", "2024": ""}}),
        ("tags: gold", {"tags": {"gold": ""}}),
        ("freshness: 90m", {"freshness": {"fail": 5400}}),
        ("auto: yes", {"auto": True}),
        ("description: 1.50", {"description": "1.50"}),
        ("pool: 4", {"pool": "4"}),
        ("tags:", {}),
    ],
)
def test_short_forms(project, line, expected):
    traits = load_catalog(write(project, f"    {line}\n")).datasets["pets"].traits
    assert traits.model_dump(exclude_defaults=True) == expected


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("owners: [Ann]", "'Ann' is not allowed: an owner is an email address"),
        ("owners: ann@example.org, bob@example.org", "an owner is an email address"),
        ("owners: [team: vision]", "no space after the colon"),
        ("tags: {use: for training}", "'for training' is not allowed: a tag's value"),
        ("tags: {my tag: x}", "'my tag' is not allowed: a tag's name"),
        ("tags: {dagster/priority: 1}", "a prefix of your own"),
        ("tags: [2024]", "numbers in quotes"),
        ("freshness: 24", "such as 90s, 30m, 2h"),
        ("freshness: 30s", "from a minute"),
        ("freshness: {warn: 2d, fail: 1d}", "`warn` should be shorter"),
        ("freshness: {warn: 2d}", "'fail' is missing"),
        ("freshness: {fail: 2d, wran: 1d}", "Did you mean 'warn'"),
        ("pool: big gpus", "one word"),
        ("auto: sometimes", "'sometimes' is not allowed"),
    ],
)
def test_a_bad_one_is_named_and_spares_derived_datasets(project, line, told):
    catalog = load_catalog(write(project, f"    {line}\n"))
    assert "shardyard.yaml, line 8" in catalog.broken["pets"]
    assert told in catalog.broken["pets"]
    assert list(catalog.datasets) == ["few"]


TEXT = st.lists(
    st.sampled_from(["a", "team:", "@", ".", "org", "/", "-", "+", " ", "é", "\n", "x" * 62]),
    max_size=5,
).map("".join)


@given(st.sampled_from(["", "a@b.", "a", "team:"]), TEXT, st.sampled_from(["", "@b.org"]))
def test_dagster_accepts_whatever_the_catalog_does(start, middle, end):
    text = start + middle + end
    for keys in ({"owners": [text]}, {"tags": {text: ""}}, {"tags": {"a": text}}, {"pool": text}):
        try:
            traits = Traits(**keys)
        except ValidationError:
            continue
        dg.asset(name="a", owners=traits.owners, tags=traits.tags, pool=traits.pool)(lambda: None)
