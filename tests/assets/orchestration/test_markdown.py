"""Users' text through a real Markdown parser, and on its way to a terminal."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from shardyard.terminal import say, say_error, say_table
from shardyard_assets.orchestration.markdown import as_markdown, markdown_table, python_block

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PIECES = [
    *"\\`*_[]()<>&|~#!$-+=:.1a ",
    *["http://127.0.0.1/", "www.", "a@b.localhost", "&amp;", "<b>", "```", "1. ", "---", "猫"],
]
LINES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join).map(str.strip)
# What remark-gfm, which Dagster uses, makes a link of in any text that is not code.
BARE_ADDRESS = re.compile(r"https?://[-.\w]|www\.|[-.\w+]@[-\w]+\.[-\w]")


def shown(inline):
    assert {each.type for each in inline.children} <= {"text", "code_inline", "hardbreak"}
    assert not any(BARE_ADDRESS.search(t.content) for t in inline.children if t.type == "text")
    return "".join("\n" if t.type == "hardbreak" else t.content for t in inline.children)


@given(st.lists(LINES.filter(bool), min_size=1, max_size=4))
def test_any_text_is_one_paragraph_of_that_text(lines):
    opening, inline, _ = PARSER.parse(as_markdown("\n".join(lines)))
    assert opening.type == "paragraph_open"
    assert shown(inline) == "\n".join(lines)


@given(st.lists(st.lists(LINES, min_size=2, max_size=2), min_size=2, max_size=3))
def test_any_text_keeps_to_its_cell(rows):
    tokens = PARSER.parse(markdown_table(rows[0], rows[1:], 1))
    assert (tokens[0].type, tokens[-1].type) == ("table_open", "table_close")
    assert [shown(t) for t in tokens if t.type == "inline"] == [c for row in rows for c in row]


@given(LINES)
def test_code_cannot_leave_its_fence(line):
    [fence] = PARSER.parse(python_block(f"{line}\n```"))
    assert fence.content == f"{line}\n```\n"


@pytest.mark.parametrize(
    ("raw", "seen"),
    [("\x1b[2J", r"\x1b[2J"), ("\u202e", r"\u202e"), ("\r", r"\r"), ("\udc80", r"\udc80")],
)
def test_control_codes_are_spelled_out(raw, seen, capsys):
    assert shown(PARSER.parse(as_markdown(f"a{raw}b"))[1]) == f"a{seen}b"
    say(f"a{raw}b")
    say_error(f"[bold]a{raw}b")
    assert capsys.readouterr() == (f"a{seen}b\n", f"error: [bold]a{seen}b\n")


def test_a_terminal_table_lines_up_wide_letters_and_keeps_a_row_to_a_line(capsys):
    say_table([["猫", "1"], ["a\nb", "22"]], indent="")
    assert capsys.readouterr().out == "猫     1\na\\nb  22\n"
