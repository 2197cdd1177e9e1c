import logging
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_store.errors import MissingError, SourceError
from shardyard_store.errors.messages import Lines, as_lines, displayed, one_line, quoted

FORGED = "a\nerror: \x1b[2Kb\r\u2028\x85"
ESCAPED = r"a\nerror: \x1b[2Kb\r\u2028\x85"


@given(st.lists(st.text(st.characters(max_codepoint=0x2070)), min_size=1))
def test_each_part_is_exactly_one_line(parts):
    text = as_lines(*parts)
    assert len(f"{text}.".splitlines()) == len(parts)
    assert not any(c < " " or "\x7f" <= c <= "\x9f" for c in text.replace("\n", ""))
    assert displayed(text) == text


def test_ordinary_text_is_unchanged():
    text = "C:\\new\\żółw 白い猫 🐈.jpg"
    assert (one_line(text), one_line(text, 2)) == (text, "C:...")


def test_lines_survive_addition_but_no_formatting():
    lines = as_lines("x", "y", indent=" ")
    assert displayed(FORGED + lines + FORGED) == f"{ESCAPED} x\n y{ESCAPED}"
    assert displayed(f"{lines}{FORGED}") == rf" x\n y{ESCAPED}"
    assert Lines("a\n\x1b") == "a\n\\x1b"


def test_quoted_lines_are_marked():
    assert quoted("Traceback\nerror: x") == "  | Traceback\n  | error: x"


@pytest.mark.parametrize("kind", [SourceError, MissingError])
def test_an_error_is_one_line(kind):
    assert str(kind(FORGED)).startswith(ESCAPED)


def test_an_error_keeps_its_own_lines_between_processes():
    error = pickle.loads(pickle.dumps(SourceError(as_lines("first", FORGED))))
    assert displayed(str(error)) == f"first\n{ESCAPED}"


def test_a_log_record_is_one_line(caplog):
    logging.getLogger("shardyard").warning("100%% of %s", FORGED)
    assert caplog.messages == [f"100% of {ESCAPED}"]
