"""Tars and indexes come from `tarfile` and pyarrow here, unless our writer is under test."""

import io
import pickle
import subprocess
import sys
import tarfile
import zlib

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardyard_store.errors import StoreError
from shardyard_store.formats.tar.conformance import webdataset_mismatch
from shardyard_store.formats.tar.writer import TarWriter, safe_key
from shardyard_store.io.arrow import table_to_bytes

SAMPLES = {"a": {"cls": b"1", "txt": b"one"}, "b": {"cls": b"2", "txt": b"two"}}
MEMBERS = [(f"{key}.{s}", data) for key, sample in SAMPLES.items() for s, data in sample.items()]


def tar_of(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return file.getvalue()


def index_of(samples, without=()):
    rows = [
        {
            "key": key,
            "members": [{"suffix": s, "offset": 0, "size": len(d)} for s, d in members.items()],
            "crc32": list(map(zlib.crc32, members.values())),
        }
        for key, members in samples.items()
    ]
    return table_to_bytes(pa.Table.from_pylist(rows).drop_columns(list(without)))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.dictionaries(
        st.text("a_./% é\n", min_size=1, max_size=8) | st.text(min_size=90, max_size=110),
        st.dictionaries(st.sampled_from(["jpg", "txt", "image.npy"]), st.binary(), min_size=1),
        max_size=5,
    ),
    st.integers(100, 20_000),
)
def test_whatever_we_write_is_a_webdataset(samples, step):
    file = io.BytesIO()
    writer = TarWriter(file)
    for name, members in samples.items():
        writer.add(safe_key(name), members)
    writer.finish()
    tar, index = file.getvalue(), table_to_bytes(writer.checked_index())
    assert (
        webdataset_mismatch((tar[at : at + step] for at in range(0, len(tar), step)), index) == ""
    )
    assert "the key 'x'," in webdataset_mismatch([tar_of([("x.y", b"")])], index)


@pytest.mark.parametrize(
    ("tar", "words"),
    [
        (tar_of(MEMBERS[:2]), "does not find the key 'b'"),
        (tar_of([*MEMBERS, ("c.txt", b"")]), "the key 'c', which is not in the index"),
        (tar_of(MEMBERS + MEMBERS[:2]), "the key 'a' twice"),
        (tar_of(MEMBERS[::2] + MEMBERS[1::2]), "['cls'] for the key 'a', and the index lists"),
        (tar_of([*MEMBERS, ("b.json", b"")]), "['cls', 'json', 'txt'] for the key 'b'"),
        (tar_of([*MEMBERS[:3], ("b.txt", b"owt")]), "other bytes for 'b.txt'"),
        (tar_of([*MEMBERS, MEMBERS[3]]), "cannot read it: b.txt: duplicate file name"),
        (tar_of(MEMBERS)[: 513 + 1024], "cannot read it: unexpected end of data"),
        (b"x" * 2000, "cannot read it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_disagreement_is_named(tar, words):
    mismatch = webdataset_mismatch([tar], index_of(SAMPLES))
    assert words in mismatch
    assert "BufferedReader" not in mismatch


def test_an_index_without_checksums_is_compared_by_size():
    index = index_of(SAMPLES, without=["crc32"])
    assert webdataset_mismatch([tar_of([*MEMBERS[:3], ("b.txt", b"owt")])], index) == ""
    assert "'b.txt'" in webdataset_mismatch([tar_of([*MEMBERS[:3], ("b.txt", b"")])], index)


def test_no_member_is_decoded(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    members = {"pyd": pickle.dumps(Touch()), "jpg": b"no image", "json": b"{"}
    tar = tar_of((f"a.{suffix}", data) for suffix, data in members.items())
    assert webdataset_mismatch([tar], index_of({"a": members})) == ""
    assert not (tmp_path / "unpickled").exists()


def test_a_failed_read_is_not_taken_for_a_bad_tar():
    def chunks():
        yield tar_of(MEMBERS)[:700]
        raise StoreError("The store cannot be reached.")

    with pytest.raises(StoreError, match=r"^The store cannot be reached\.$"):
        webdataset_mismatch(chunks(), index_of(SAMPLES))


def test_the_check_imports_no_torch_and_leaves_the_real_package_alone():
    program = f"""
import sys
from shardyard_store.formats.tar.conformance import webdataset_mismatch
print(webdataset_mismatch([bytes(1024)], {index_of(SAMPLES)!r}))
print(sorted({{"torch", "webdataset"}} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "webdataset does not find the key 'a'\n[]\n", result.stderr
