import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from shardyard_store.io.locate import read_catalog_tree
from shardyard_store.io.text import decode, decode_text

WORDS = ["with", "the", "...", "½", "€", "ÉÉ", "à", "猫", "кошка", "🙂", "\x1a", "charset=cp1252"]


@given(st.lists(st.sampled_from(WORDS)).map(" ".join), st.sampled_from([None, "gbk"]))
@example("with ½", None)
@example("€", None)
@example("plain, " * 1000 + "with ½", None)
def test_unicode_is_read_as_unicode_however_odd(text, encoding):
    for actual in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        assert decode(text.encode(actual), encoding) == (text, None)


@pytest.mark.parametrize(
    "text", ["à", "créée", "¡Hola!", "20 °C", "“Tom”", "Größe", "plain, " * 1000 + "café"]
)
def test_western_text_is_read_as_windows_1252(text):
    assert decode(text.encode("cp1252")) == (text, "cp1252")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("白い猫", "shift_jis"), ("고양이 사진", "cp949"), ("кошка", "cp1251"), ("cat", "utf-16-le")],
)
def test_other_encodings_are_refused_until_they_are_named(text, encoding):
    with pytest.raises(ValueError, match="save it as UTF-8"):
        decode(text.encode(encoding))
    assert decode(text.encode(encoding), encoding) == (text, encoding)


def test_text_that_is_not_in_the_named_encoding_is_refused():
    with pytest.raises(ValueError, match="byte 0xe9 in position 3"):
        decode("café.".encode("cp1252"), "utf-8")


def test_very_short_text_that_looks_implausible_needs_windows_1252_named():
    with pytest.raises(ValueError, match="line 1 is not UTF-8"):
        decode("½ €5".encode("cp1252"))
    assert decode("½ €5".encode("cp1252"), "cp1252").text == "½ €5"


def test_a_catalog_that_is_not_unicode_is_warned_of(tmp_path):
    (path := tmp_path / "shardyard.yaml").write_bytes("store: café".encode("cp1252"))
    with pytest.warns(UserWarning, match="shardyard.yaml is not Unicode, and was read as cp1252"):
        assert read_catalog_tree(path).value[0][1].value == "café"


def test_the_warning_escapes_the_name():
    with pytest.warns(UserWarning, match=r"^a\\n\\x1b is not Unicode"):
        decode_text("café".encode("cp1252"), where="a\n\x1b")
