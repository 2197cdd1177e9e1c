"""The `view` recipe: conditions, columns, joins and splits."""

import hashlib
import json
import shutil

import pyarrow as pa
import pytest
from pyarrow import parquet

from shardyard_store.releases.released_shards import shards_of
from tests.assets.recipes.view.viewing import (
    build,
    keys,
    left_out,
    refusal,
    rows,
    view,
    write_records,
)
from tests.every_recipe import DATASETS, with_every_recipe
from tests.helpers import Project, write_classes, write_image
from tests.loaders.data import write_tar

# The keys descend, so that the parent's order is not the sorted one.
BASE = {f"{59 - n:03d}": {"n": n, "word": f"w{n % 7}", "text": f"old {n}"} for n in range(60)}
KEYS = list(BASE)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("views"))
    entries = {
        "base": write_records(project, "base", BASE),
        "scores": write_records(
            project, "scores", {k: {"score": int(k) / 2} for k in KEYS[5:]}, 17
        ),
    }
    project.write_catalog(**entries)
    build(project)
    return project, entries


@pytest.fixture
def parents(template, tmp_path):
    project = Project(shutil.copytree(template[0].root, tmp_path / "project"))
    project.add = lambda **more: project.write_catalog(**template[1], **more)
    return project


def where(condition):
    return [key for key, fields in BASE.items() if condition(fields["n"])]


def test_it_selects_in_the_parents_order_and_accounts_for_the_rest(parents):
    parents.add(view=view(where="n % 3 = 0 and n >= 12 -- a comment", columns={"twice": "2 * n"}))
    report = parents.build("view")
    chosen = where(lambda n: n % 3 == 0 and n >= 12)
    assert (report["samples"], report["rejected"]) == (16, 0)
    assert {row["key"]: row["twice"] for row in rows(parents)} == {
        k: 2 * BASE[k]["n"] for k in chosen
    }
    assert keys(parents) == chosen
    assert left_out(parents) == {key: "where" for key in KEYS if key not in chosen}
    stored = {path.name for path in parents.store.glob("datasets/view/shards/*/*")}
    assert stored == {"rows.arrow", "left-out.arrow"}
    status = parents.run("status", "view")
    assert "left out of train: 44 (where)" in status.out
    assert f"from: {parents.release('base').ref}" in status.out
    assert parents.build("view") == report | {"built": 0, "reused": 6}


def test_a_view_of_a_view_reads_the_base_and_keeps_the_columns(parents):
    parents.add(
        first=view(where="n >= 15", columns={"text": "'new ' || n", "half": "n / 2"}),
        view=view("first", where="half < 12 and text <> 'new 20'", columns={"half": "-half"}),
    )
    build(parents)
    assert parents.release("view").manifest.view.base == parents.release("base").ref
    found = []
    for shard in shards_of(parents.release("view"), "train"):
        with shard.open() as samples:
            found += [(s.key, s.fields["n"], s.fields["text"], s.columns["half"]) for s in samples]
    assert found == [(KEYS[n], n, f"new {n}", -n / 2) for n in range(15, 24) if n != 20]


@pytest.mark.parametrize("name", ["pets", "web", "words", "houses", "moves", "latents", "hashes"])
def test_every_kind_of_release_has_views(every_recipe, name):
    everything = keys(every_recipe, name)
    every_recipe.write_catalog(**DATASETS, view=view(name, where=f"key <> '{everything[1]}'"))
    every_recipe.build("view")
    assert keys(every_recipe) == everything[:1] + everything[2:]
    assert every_recipe.run("verify", "view").status == 0


@pytest.fixture(scope="module")
def every_recipe(tmp_path_factory):
    project = with_every_recipe(Project(tmp_path_factory.mktemp("every")))
    build(project)
    return project


def test_a_grid_has_none(every_recipe):
    every_recipe.write_catalog(**DATASETS, times=view("ocean"))
    assert "is a grid" in refusal(every_recipe, "times")


def write_join(path, table):
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(table), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(f"{json.dumps(row)}\n" for row in table))
    else:
        lines = [table[0], *(row.values() for row in table)]
        path.write_text("".join(",".join(f'"{cell}"' for cell in line) + "\n" for line in lines))


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_joins_are_left_joins_and_one_edit_rebuilds_one_shard(parents, suffix):
    path = parents.data / f"new.{suffix}"
    captions = {"007": "null", "030": "two\nlines, é", "041": "2020-01-01"}
    write_join(path, [{"key": key, "text": text} for key, text in captions.items()])
    parents.add(
        view=view(
            join={"scores": "scores", "new": f"data/{path.name}"},
            where="scores.score is null or score > 3",
            columns={"text": "coalesce(new.text, text)", "score": "scores.score"},
        )
    )
    first = parents.build("view")
    assert [(row["key"], row["text"], row["score"]) for row in rows(parents)] == [
        (key, captions.get(key, BASE[key]["text"]), None if key in KEYS[:5] else int(key) / 2)
        for key in KEYS[:53]
    ]
    assert parents.release("view").manifest.parents == {
        "from": parents.release("base").ref,
        "join.scores": parents.release("scores").ref,
    }

    write_join(path, [{"key": k, "text": t} for k, t in (captions | {"030": "edited"}).items()])
    stale = parents.run("plan", "view", "--json").json["view"]["stale"]
    assert list(stale.values()) == ["the dataset's joined rows changed"]
    assert parents.build("view")["built"] == 1
    diff = json.loads(parents.run("diff", f"view@{first['version']}", "view", "--json").out)
    assert diff["splits"]["train"]["changed"]["keys"] == ["030"]

    refreshed = parents.release("view").ref
    shutil.rmtree(parents.store / "datasets/view")
    assert parents.run("build", "view", "--no-dagster", "--workers", "2").status == 0
    assert parents.release("view").ref == refreshed


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffkey,caption\r\n007,café\r\n".encode(),
        "key\tcaption\n007\tcafé\n".encode("utf-16"),
        "caption;key\ncafé;007\n".encode(),
        ",key,caption\n0,007,café".encode(),
    ],
)
def test_a_csv_as_people_save_it(parents, content):
    (parents.data / "new.csv").write_bytes(content)
    parents.add(view=view(join={"new": "data/new.csv"}, where="new.caption = 'café'"))
    parents.build("view")
    assert keys(parents) == ["007"]


def test_keys_that_splits_share_are_matched_within_their_split(project):
    def entry(name, offset):
        for split, start in (("train", 0), ("val", 100)):
            fields = {f"k{n}": {name: start + offset + n} for n in range(8)}
            found = write_records(project, name, fields, split=split)
        return found | {"splits": ["train", "val"]}

    (project.data / "a").mkdir(parents=True)
    (project.data / "both.csv").write_text("key,split,c\nk1,val,1\nk1,test,101\n")
    (project.data / "plain.csv").write_text("key,d\nk1,1\nk99,2\n")
    joins = {"other": "b", "both": "data/both.csv", "plain": "data/plain.csv"}
    project.write_catalog(
        a=entry("a", 0),
        b=entry("b", 0.5),
        renamed=view("a", {"val": {"from": "train"}, "test": {"from": "val"}}),
        view=view("renamed", join=joins, columns={"gap": "other.b - a", "c": '"both".c - a'}),
    )
    result = project.try_build()
    assert result.status == 0, result.err
    for split in ("val", "test"):
        assert {row["gap"] for row in rows(project, "view", split)} == {0.5}
        assert [row["c"] for row in rows(project, "view", split)][:2] == [None, 0]
    assert "1 of the 2 rows of `join.plain`" in result.err
    assert "names a sample in several splits" in " ".join(result.err.split())


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("n > (select avg(n) from samples)", lambda n: n >= 30),
        ("row_number() over (partition by word order by n desc) = 1", lambda n: n >= 53),
        (
            "n < (with few as (select n from samples where n < 4) select max(n) from few)",
            lambda n: n < 3,
        ),
        ("key not in (select key from scores)", lambda n: n < 5),
        ("scores.score >= max(scores.score) over () - 1", lambda n: 5 <= n <= 7),
    ],
)
def test_windows_and_subqueries_see_all_shards(parents, condition, expected):
    parents.add(view=view(join={"scores": "scores"}, where=condition))
    parents.build("view")
    assert keys(parents) == where(expected)
    assert len(left_out(parents)) == 60 - len(where(expected))


def test_a_subquery_sees_a_joined_row_once_though_two_splits_look_it_up(parents):
    halves = view(splits={"train": {}, "val": {"from": "train", "share": 0.5}})
    counted = view("halves", join={"s": "scores"}, columns={"c": "(select count(*) from s)"})
    parents.add(halves=halves, view=counted)
    build(parents)
    assert {row["c"] for row in rows(parents)} == {len(KEYS[5:])}


def test_a_files_split_column_counts_though_the_view_reads_one_split(project):
    for split in ("train", "val"):
        base = write_records(project, "base", {"a": {"n": split}, "b": {"n": split}}, split=split)
    (project.data / "new.csv").write_text("key,split,c\na,train,ours\nb,val,theirs\n")
    joined = view(splits=["train"], join={"new": "data/new.csv"}, columns={"c": "new.c"})
    project.write_catalog(base=base | {"splits": ["train", "val"]}, view=joined)
    build(project)
    assert [row["c"] for row in rows(project)] == ["ours", None]


def test_an_alias_as_a_whole_has_all_of_its_columns(parents):
    (parents.data / "new.csv").write_text("key,x\n059,1\n")
    columns = {"whole": "to_json(new)::varchar", "one": "new['x']"}
    parents.add(view=view(join={"new": "data/new.csv"}, columns=columns))
    parents.build("view")
    first = rows(parents)[0]
    assert (json.loads(first["whole"]), first["one"]) == ({"key": "059", "x": 1}, 1)


def test_nan_is_missing_and_not_the_highest_score(project):
    scores = {"a": 9.0, "b": float("nan"), "c": 1.0}
    base = write_records(project, "base", {key: {"score": x} for key, x in scores.items()})
    (project.data / "s.csv").write_text(
        "key,x\n" + "".join(f"{k},{x}\n" for k, x in scores.items())
    )
    columns = {"own": "score > 5", "joined": "s.x > 5"}
    project.write_catalog(base=base, view=view(join={"s": "data/s.csv"}, columns=columns))
    build(project)
    found = [(row["own"], row["joined"]) for row in rows(project)]
    assert found == [(True, True), (None, None), (False, False)]


@pytest.mark.parametrize("condition", ["{} > 1", "coalesce({}, 0) > 1", "{} * 0.5 > 0.5"])
def test_a_stray_word_among_numbers_is_named_as_the_cause(parents, condition):
    (parents.data / "new.csv").write_text("key,x\n007,2.5\n008,NA\n009,0.5\n")
    join = {"new": "data/new.csv"}
    parents.add(view=view(join=join, where=condition.format("new.x")))
    assert "try_cast(COLUMN as double)" in " ".join(parents.try_build("view").err.split())
    parents.add(view=view(join=join, where=condition.format("try_cast(new.x as double)")))
    parents.build("view")
    assert keys(parents) == ["007"]


def test_ids_in_a_csv_keep_their_digits(parents):
    long = "12345678901234567890123"
    (parents.data / "new.csv").write_text(f"key,a,b,c\n059,007,{long},0.5\n058,8,1,0\n")
    parents.add(view=view(join={"new": "data/new.csv"}, columns={x: f"new.{x}" for x in "abc"}))
    parents.build("view")
    found = [[row[x] for x in "abc"] for row in rows(parents)[:2]]
    assert found == [["007", long, 0.5], ["8", "1", 0]]


def drawn(text, earlier=0):
    """The documented draw, from 0 to 1."""
    return int(hashlib.md5(f"{earlier}:{text}".encode()).hexdigest()[:13], 16) / 16**13


def test_splits_are_disjoint_and_a_share_is_a_hash_of_the_key(parents):
    splits = {
        "train": {},
        "val": {"from": "train", "share": 0.2},
        "test": {"from": "train", "share": "10%"},
        "first": {"from": "train", "where": "n < 4"},
    }
    again = {"train": {}, "val": {"from": "train", "share": 0.2}}
    parents.add(view=view(splits=splits, where="n <> 9"), again=view("view", again))
    build(parents)
    free = where(lambda n: n >= 4 and n != 9)
    assert keys(parents, split="first") == KEYS[:4]
    assert keys(parents, split="val") == [key for key in free if drawn(key) < 0.2]
    assert keys(parents, split="test") == [key for key in free if 0.2 <= drawn(key) < 0.3]
    assert keys(parents) == [key for key in free if drawn(key) >= 0.3]
    assert left_out(parents) == {KEYS[9]: "where"}
    assert keys(parents, "again", "val") == [key for key in keys(parents) if drawn(key, 1) < 0.2]


def test_a_group_stays_on_one_side_and_what_no_split_takes_is_counted(parents):
    parents.add(view=view(splits={"val": {"from": "train", "share": 0.5, "group_by": "word"}}))
    parents.build("view")
    chosen = [key for key, fields in BASE.items() if drawn(fields["word"]) < 0.5]
    assert keys(parents, split="val") == chosen != KEYS
    assert left_out(parents) == {key: "no split" for key in KEYS if key not in chosen}


@pytest.mark.parametrize("spelling", ["{}", "{}.0"])
def test_a_group_keeps_its_side_when_its_column_turns_to_floats(parents, spelling):
    lines = (f"{key},{spelling.format(n)}\n" for n, key in enumerate(KEYS))
    (parents.data / "new.csv").write_text("key,patient\n" + "".join(lines))
    splits = {"val": {"from": "train", "share": 0.5, "group_by": "new.patient"}}
    parents.add(view=view(splits=splits, join={"new": "data/new.csv"}))
    parents.build("view")
    assert keys(parents, split="val") == where(lambda n: drawn(n) < 0.5)


def test_a_new_sample_rebuilds_its_shards_and_replaced_labels_are_counted(project):
    write_classes(project.data / "pets", each=12)
    pets = {"recipe": "images", "source": "data/pets", "params": {"max_count": 6}}
    flipped = view("pets", where="label = 0 or key like '%1'", columns={"label": "1 - label"})
    project.write_catalog(pets=pets, view=flipped, many=view("pets", columns={"label": "width"}))
    build(project)
    tables = project.release("view").manifest.tables
    assert (tables["classes"], tables["class_counts"]) == (["cat", "dog"], {"train": [2, 12]})
    assert project.release("many").manifest.tables["classes"] == []

    write_image(project.data / "pets/cat/005.jpg", seed=1)
    assert project.run("plan", "--json").json["view"]["waits_for"] == ["pets"]
    assert [report["built"] for report in build(project).values()] == [1, 1, 1]


def test_a_join_of_another_version_of_the_samples_is_a_warning(parents):
    parents.add(
        most=view(where="n > 3"), view=view(join={"most": "most"}, where="most.key is null")
    )
    result = parents.try_build()
    assert (result.status, result.err) == (0, "")
    write_records(parents, "base", BASE | {"new": BASE["000"]})
    assert "out of date" in parents.try_build("base", "view").err


def split(**settings):
    return {"from": "train", **settings}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (view(where="n >"), "`where` (n >) is not valid SQL"),
        (view(where="true; select 1"), "not a single expression"),
        (view(where="true) or (true"), "is not valid SQL"),
        (view(where="wrod = 'a'"), "names no column 'wrod'. Did you mean 'word'?"),
        (view(join={"s": "scores"}, where="s.scor > 1"), "Did you mean 's.score'?"),
        (view(join={"s": "scores"}, where="score > 1"), "Did you mean 's.score'?"),
        (view(where="n"), "not true or false"),
        (view(where="lenght(word) > 1"), "lenght"),
        (view(where="cast(word as int) > 1"), "Could not convert"),
        (view(where="n > avg(n)"), "`where` (n > avg(n)) fails"),
        (view(where="random() < 0.5"), "not deterministic, as it uses random()"),
        (view(columns={"id": "uuid()"}), "not deterministic"),
        (view(where="year(current_date) > n"), "not deterministic"),
        (view(where="ago(interval 1 day) is null"), "not deterministic"),
        (view(where="year(current_localtimestamp()) > n"), "not deterministic"),
        (view(columns={"d": "timestamp '2020-01-01'", "a": "d.age()"}), "age() with one argument"),
        (view(where="n < (select count(*) from pg_settings)"), "reads 'pg_settings', but can"),
        (view(where="key in (select key from smaples)"), "Did you mean 'samples'?"),
        (view(where="key in (select key from samples using sample 5)"), "not deterministic"),
        (view(where="key in (from read_csv('data/new.csv'))"), "can read only the parent"),
        (view(columns={"x": "unnest([1, 2])"}), "several rows for one sample"),
        (view(where="n < 0"), "selects no sample for the split 'train'. Left out: 60 (where)"),
        (view(columns={"key": "word"}), "cannot replace 'key'"),
        (view(columns={"label": "word"}), "not a class number"),
        (view(columns={"text": "nullif(word, 'w1')"}), "`columns.text` is null for '0"),
        (view(join={"word": "scores"}), "also a column of the parent"),
        (view(join={"s": "socres"}), "Did you mean 'scores'?"),
        (view(join={"s": "view"}), "cycle: view joins view"),
        (view(dedupe={"by": "content_hash", "against": "nothing"}), "no dataset 'nothing'"),
        (view(join={"s": "data/absent.csv"}), "absent.csv"),
        (view(splits={"a": split(share=1.5)}), "less than or equal to 1"),
        (view(splits={"a": split(share=0.7), "b": split(share=0.4)}), "add up to 1.1"),
        (view(splits={"a": split(), "b": split()}), "'a' and 'b' both take the rest"),
        (
            view(splits={"a": split(share=0.1, group_by="word"), "b": split(share=0.1)}),
            "differ in `group_by`",
        ),
        (view(splits={"val": {"share": 0.1}}), "has no split 'val'"),
        (view("base@0123456789ab"), "no version or tag"),
        ({"recipe": "view", "source": "data"}, "needs `from`"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_wrong_entry_is_explained(parents, entry, message):
    parents.add(view=entry)
    assert message in refusal(parents)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "key,x\n007,1\n008,2\n007,3\n", "has the key '007' more than once"),
        ("a.csv", "key,x\n7,1\n", "matches no key of the parent. Its keys are like '7'"),
        ("a.csv", "key,x\n", "matches no key"),
        ("a.csv", "Key,x\n007,1\n", "no column 'key', so it cannot be joined. Did you mean 'Key'"),
        ("a.csv", "key,x\n,1\n", "has no key"),
        ("a.csv", "key,x,X\n007,1,2\n", "two columns named 'x'"),
        ("a.csv", "key,x\n007,1,2\n", "Expected 2 columns"),
        ("a.csv", "", "a.csv"),
        ("a.jsonl", '{"key": "007", "x": 1}\n{"key": "008", "x"', "a.jsonl"),
        ("a.jsonl", '{"key": 7.5}\n', "Write them as text"),
        ("a.jsonl", '{"key": "007", "x": ' + "[" * 100_000 + "]" * 100_000 + "}", "a.jsonl"),
        ("a.parquet", "no parquet", "a.parquet"),
        ("a.xlsx", "", "ends in .parquet"),
    ],
    ids=lambda each: each[:30],
)
def test_a_wrong_file_is_explained(parents, name, content, message):
    (parents.data / name).write_text(content)
    parents.add(view=view(join={"a": f"data/{name}"}))
    assert message in refusal(parents)


def test_a_joined_url_is_fetched_for_an_offline_build(parents):
    (path := parents.data / "new.csv").write_text("key,x\n007,1\n")
    parents.add(view=view(join={"new": f"file://{path}"}, where="new.x = 1"))
    assert parents.run("fetch", "view").status == 0
    path.unlink()
    parents.build("view", "--offline")
    assert keys(parents) == ["007"]


def test_metadata_that_varies_between_shards_and_in_case(project):
    found = {"a": {"Size": 1, "score": 1}, "b": {"Size": 9, "score": 2.5}, "c": {"SIZE": 9}}
    for key, fields in found.items():
        write_tar(project.data / f"web/{key}.tar", {f"{key}.json": json.dumps(fields).encode()})
    project.write_catalog(
        base={"recipe": "tars", "source": "data/web"},
        view=view(where="coalesce(score, 5) > 1", columns={"upper": "json_SIZE"}),
        unclear=view(where="json_size > 1"),
    )
    build(project, "base", "view")
    assert [(row["key"], row["upper"]) for row in rows(project)] == [("b", None), ("c", 9)]
    assert "cannot tell apart" in refusal(project, "unclear")


def test_sql_reads_no_file(parents):
    (path := parents.data / "private.csv").write_text("key\n007\n")
    parents.add(view=view(where=f"key in (select key from '{path}')"))
    assert "`where`" in refusal(parents)
