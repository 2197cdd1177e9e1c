"""The tar writer, captions, encoded pixels and text, each against an independent reader."""

import io
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from webdataset.tariterators import group_by_keys, tar_file_iterator

from shardyard_store.formats.images.encoding import encode_pixels
from shardyard_store.formats.tar.captions import encode_captions
from shardyard_store.formats.tar.writer import TarWriter, confirm_index, safe_key
from shardyard_store.io.text import decode_text

NAMES = st.text(st.sampled_from("ab._%/ é猫\n"), min_size=1, max_size=120)
MEMBERS = st.dictionaries(st.sampled_from(["jpg", "cls", "image.npy"]), st.binary(), min_size=1)


def written(samples):
    file = io.BytesIO()
    tar = TarWriter(file)
    for key, members in samples.items():
        tar.add(key, members)
    tar.finish()
    return file.getvalue(), tar.index.table()


@given(st.dictionaries(NAMES, MEMBERS, max_size=4))
def test_any_names_read_back_through_webdataset_and_the_index(named):
    samples = {safe_key(name): members for name, members in named.items()}
    assert len(samples) == len(named)
    data, index = written(samples)
    files = ({**each, "__url__": ""} for each in tar_file_iterator(io.BytesIO(data)))
    assert {
        sample["__key__"]: {k: v for k, v in sample.items() if k[:2] != "__"}
        for sample in group_by_keys(files)
    } == samples
    assert {
        row["key"]: {m["suffix"]: data[m["offset"] :][: m["size"]] for m in row["members"]}
        for row in index.to_pylist()
    } == samples


def test_the_bytes_are_tarfiles():
    expected = io.BytesIO()
    with tarfile.open(fileobj=expected, mode="w") as tar:
        for name, content in (("a.cls", b"7"), ("a.jpg", bytes(513))):
            info = tarfile.TarInfo(name)
            info.size, info.mode = len(content), 0o444
            tar.addfile(info, io.BytesIO(content))
    assert written({"a": {"jpg": bytes(513), "cls": b"7"}})[0] == expected.getvalue()


def test_an_index_of_another_tar_is_noticed(tmp_path):
    (tmp_path / "a.tar").write_bytes(written({"a": {"jpg": b"x"}})[0])
    with pytest.raises(ValueError, match="not where the index says"):
        confirm_index(tmp_path / "a.tar", written({"a": {"jpg": b"xy"}})[1])


@given(st.lists(st.text(st.sampled_from("a \n\r\x0b\x1c\x85\u2028")).filter(lambda x: "a" in x)))
def test_a_caption_stays_one_line(captions):
    lines = encode_captions(captions).decode().splitlines()
    assert [line.count("a") for line in lines] == [caption.count("a") for caption in captions]


@given(arrays(np.uint8, st.tuples(st.integers(1, 20), st.integers(1, 20), st.just(3))))
def test_lossless_formats_lose_nothing(pixels):
    for encoding in ("png", "webp"):
        assert np.array_equal(Image.open(io.BytesIO(encode_pixels(pixels, encoding)[1])), pixels)
    assert np.array_equal(np.load(io.BytesIO(encode_pixels(pixels[::-1], "raw")[1])), pixels[::-1])


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")))
def test_unicode_text_decodes_in_each_encoding(text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize(
    "data", ["кошка".encode("cp1251"), "é".encode() + b" \xe9", "cat".encode("utf-16-le")]
)
def test_text_that_would_be_a_guess_is_refused(data):
    with pytest.raises(ValueError, match="save it as UTF-8"):
        decode_text(data)
