"""A text file that is streamed in blocks gives the types and values of one that is read whole."""

import json
from unittest.mock import patch

import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pyarrow import csv

from shardyard_assets.recipes.view import join_files
from shardyard_store.errors import SourceError

CELLS = ["", "1", "7", "-2.5", "true", "2020-01-02", "2020-01-02 03:04:05", "03:04:05", '"a,\nb"']
CELLS += ["2020-01-02 03:04:05.5", "2020-01-02T03:04:05Z"]
COLUMN = st.lists(st.sampled_from(CELLS), min_size=3, max_size=3)


def streamed(path, block_size=128):
    with patch.object(join_files, "_BLOCK_SIZE", block_size):
        file = join_files.JoinFile(path)
        tables = list(file.tables(file.schema.names))
    assert len(tables) > 1
    return pa.concat_tables(tables)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(COLUMN, COLUMN)
@example(["", "1", "-2.5"], ["1", "true", ""])
@example(["", "2020-01-02", "2020-01-02 03:04:05.5"], ["", "", "2020-01-02T03:04:05Z"])
def test_a_csv_has_the_types_that_fit_all_rows(tmp_path_factory, first, second):
    path = tmp_path_factory.getbasetemp() / "streamed.csv"
    rows = (f"{n:07d},{first[n // 15]},{second[n // 15]}\n" for n in range(45))
    path.write_text(f"key,a,b\n{''.join(rows)}")
    whole = csv.read_csv(
        path,
        parse_options=csv.ParseOptions(newlines_in_values=True),
        convert_options=csv.ConvertOptions(
            column_types={"key": pa.string()}, null_values=[""], strings_can_be_null=True
        ),
    )
    kinds = {c.name: pa.string() if c.type == pa.null() else c.type for c in whole.schema}
    assert streamed(path) == whole.cast(pa.schema(kinds))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_id_in_a_late_row_keeps_its_zeros(tmp_path, encoding):
    ids = [*map(str, range(60)), "007"]
    text = "".join(f"é{n};{each}\r\n" for n, each in enumerate(ids))
    (path := tmp_path / "ids.csv").write_bytes(f"key;id\r\n{text}".encode(encoding))
    assert streamed(path).to_pydict() == {"key": [f"é{n}" for n in range(61)], "id": ids}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_may_gain_and_widen_fields_late(tmp_path, encoding):
    early = {"key": "é", "n": 1, "day": "2020-01-02", "none": None, "tags": [], "meta": {"a": 1}}
    late = early | {"n": 0.5, "day": "never", "tags": ["x"], "meta": {"b": "2020-01-02"}, "new": 1}
    lines = [json.dumps(row, ensure_ascii=False) for row in [early] * 9 + [late]]
    (path := tmp_path / "rows.jsonl").write_bytes(("\n".join(lines) + "\n" * 300).encode(encoding))
    rows = streamed(path).to_pylist()
    assert rows[:9] == [early | {"meta": {"a": 1, "b": None}, "new": None}] * 9
    assert rows[9:] == [late | {"meta": {"a": None, "b": "2020-01-02"}}]


@pytest.mark.parametrize(
    ("name", "row", "last", "message"),
    [
        ("a.csv", "key,n", "a,1,2", "Expected 2 columns, got 3"),
        ("a.jsonl", '{"key": "a", "n": 1}', '{"key": "a", "n": ', "counted from line 57"),
        ("a.jsonl", '{"key": "a", "n": 1}', '{"key": "a", "n": "x"}', "Field n has incompatible"),
    ],
)
def test_a_late_fault_is_reported(tmp_path, name, row, last, message):
    (path := tmp_path / name).write_text(f"{row}\n" * 56 + last)
    with pytest.raises(SourceError, match=f"Cannot join {path}: .*{message}"):
        streamed(path)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("above", ["", "sep=;\n", "Scores of May;\n;\n", "\n\nScores\n\n"])
def test_a_spreadsheets_title_and_empty_rows_are_left_out(tmp_path, above, newline):
    rows = "".join(f"{n:03d};{n}\n;\n" for n in range(40))
    path = tmp_path / "scores.csv"
    path.write_text(f"{above}key;score\n{rows};\n", "utf-8-sig", newline=newline)
    expected = {"key": [f"{n:03d}" for n in range(40)], "score": list(range(40))}
    assert streamed(path).to_pydict() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("id,word\n1,key\n2,lock\n", "has no column 'key'"), ("key,n\n,\n,2\n", "has no key")],
)
def test_a_row_of_values_is_neither_a_header_nor_empty(tmp_path, text, message):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(SourceError, match=message):
        streamed(path)
