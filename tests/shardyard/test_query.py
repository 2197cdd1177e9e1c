"""`shardyard query`, on synthetic records whose answers are known by arithmetic."""

import json

import pyarrow.parquet as pq
import pytest

from shardyard_loaders import Records
from tests.assets.recipes.view.viewing import build, view, write_records
from tests.helpers import Project


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("numbers"))
    rows = {f"k{n:03d}": {"n": n, "digit": n % 10, "pair": [n, -n]} for n in range(120)}
    splits = {"train": {}, "val": {"from": "train", "where": "n < 3"}}
    project.write_catalog(
        base=write_records(project, "base", rows, per_tar=50),
        view=view(splits=splits, where="digit <> 7", columns={"half": "n / 2"}),
    )
    build(project)
    return project


def ask(project, ref, sql):
    result = project.run("query", ref, sql, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def test_it_sees_every_split_with_the_views_columns(numbers):
    sql = "select split, count(*) n, sum(n) total, max(half) top from samples group by 1 order by 1"
    assert ask(numbers, "view", sql) == [
        {"split": "train", "n": 105, "total": 7140 - 744 - 3, "top": 59.5},
        {"split": "val", "n": 3, "total": 3, "top": 1.0},
    ]


def test_a_star_has_the_numbers_and_an_array_is_read_when_named(numbers):
    [row] = ask(numbers, "base", "from samples limit 1 offset 61")
    assert (row["key"], row["n"], "pair" in row) == ("k061", 61, False)
    assert ask(numbers, "base", "select PAIR from samples where n = 61") == [{"pair": [61, -61]}]


def test_it_lists_what_a_view_left_out(numbers):
    assert ask(numbers, "view", "select key, split, cause, duplicate_of from left_out") == [
        {"key": f"k{n:03d}", "split": "train", "cause": "where", "duplicate_of": None}
        for n in range(7, 120, 10)
    ]
    assert ask(numbers, "base", "select * from left_out") == []


def test_json_has_no_value_that_json_lacks(numbers):
    sql = "select 'nan'::double a, '\\xFF'::blob b, date '2020-01-02' c, 1.5 d"
    assert ask(numbers, "base", sql) == [{"a": None, "b": "ff", "c": "2020-01-02", "d": 1.5}]


def test_a_long_table_says_that_it_is_cut_and_a_file_has_all_of_it(numbers, tmp_path):
    lines = numbers.run("query", "base", "select key, n from samples").out.splitlines()
    assert (lines[0].split(), lines[100].split()) == (["key", "n"], ["k099", "99"])
    assert "first 100 rows" in lines[101]
    path = tmp_path / "n.parquet"
    assert "120 rows" in numbers.run("query", "base", "select n from samples", "--output", path).out
    failing = "select if(n < 119, n, error('late')) from samples"
    assert numbers.run("query", "base", failing, "--output", path).status == 2
    assert pq.read_table(path)["n"].to_pylist() == list(range(120))
    assert list(tmp_path.glob("*n.parquet*")) == [path]


@pytest.mark.parametrize(
    ("sql", "said"),
    [
        ("select digt from samples", "no column 'digt'. Did you mean 'digit'?"),
        ("selec 1", "syntax error"),
        ("select * from sample_table", "The tables are `samples` and `left_out`"),
        ("select 1; select 2", "Give one query"),
        ("delete from samples", "Give one query"),
        ("", "Give one query"),
        ("select n, n from samples", "two columns 'n'"),
        ("select key::int from samples", "Could not convert"),
    ],
)
def test_bad_sql_gets_one_message(numbers, sql, said):
    result = numbers.run("query", "base", sql)
    assert (result.status, result.out) == (2, "")
    assert said in result.err


def test_captions_that_a_view_replaced_do_not_show_through_a_view_of_it(project):
    write_records(project, "base", {"a": {}})
    (project.root / "captioned.py").write_text(
        "def fields(sample, rng):\n    return {'captions': ['old'], 'tokens': ['old/ADJ']}\n"
    )
    project.write_catalog(
        base={
            "recipe": "records",
            "source": "data/base",
            "params": {"function": "captioned:fields"},
        },
        new=view(columns={"text": "'new'"}),
        view=view("new"),
    )
    build(project)
    assert ask(project, "base", "select captions from samples") == [{"captions": ["old"]}]
    assert ask(project, "view", "select text from samples") == [{"text": "new"}]
    for name in ("captions", "tokens"):
        assert "has no column" in project.run("query", "view", f"select {name} from samples").err
    item = Records("view", store=project.store)[0]
    assert (item["captions"], item["tokens"]) == (["new"], ["null"])
