import io
import subprocess
import tarfile
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_store.errors import SourceError
from shardyard_store.formats.tar.index import TarIndex
from shardyard_store.formats.tar.scan import scan_tar, split_name

FORMATS = st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
WORDS = st.text("abXY09 _-é猫", min_size=1, max_size=70).filter(lambda word: "__" not in word)
NAMES = st.builds(
    lambda folders, stem, suffixes: "/".join([*folders, ".".join([stem, *suffixes])]),
    st.lists(WORDS | st.just("v1.0"), max_size=3),
    WORDS | st.sampled_from("ab"),
    st.lists(st.sampled_from(["jpg", "TXT", "left", "1"]), min_size=1, max_size=2),
)
CONTENTS = st.binary(max_size=20) | st.sampled_from([bytes(512), b"x" * 513, bytes(1024)])
MEMBERS = st.dictionaries(NAMES, CONTENTS, max_size=8)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("scan") / "shard.tar"


def write(path, members, format=tarfile.PAX_FORMAT, **options):
    with tarfile.open(path, "w", format=format, **options) as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), 1.5
            with suppress(ValueError):  # too long a name for ustar
                tar.addfile(info, io.BytesIO(content))
    return path


def scanned(path):
    """Each sample's members, in order, read at the offsets that the index gives."""
    index, data = TarIndex(scan_tar(path).index), path.read_bytes()
    return [
        (
            index.key(row),
            {
                s: data[at : at + n]
                for s, m in index.members(row).items()
                for at, n in [index.span(m)]
            },
        )
        for row in range(len(index))
    ]


def by_libraries(path):
    from webdataset.tariterators import base_plus_ext

    samples = {}
    with tarfile.open(path) as tar:
        for info in tar:
            if info.isfile() or info.islnk():
                key, suffix = base_plus_ext(info.name)
                samples.setdefault(key, {})[suffix.lower()] = tar.extractfile(info).read()
    return list(samples.items())


@given(MEMBERS, FORMATS)
def test_the_index_equals_what_tarfile_and_webdataset_read(path, members, format):
    write(path, members, format, pax_headers={"comment": "global"} if members else {})
    assert scanned(path) == by_libraries(path)


@given(MEMBERS.filter(bool), st.data())
def test_a_tar_cut_anywhere_is_refused(path, members, data):
    with tarfile.open(write(path, members)) as tar:
        tar.getmembers()
        end = tar.offset
    cut = data.draw(st.integers(0, end + 511) | st.integers(0, end // 512).map(lambda n: 512 * n))
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(SourceError, match=r"shard.tar is (truncated|empty|not a tar)"):
        scan_tar(path)


@given(st.sampled_from([0, 1024]), st.integers(0, 511), st.integers(1, 255))
def test_a_changed_header_is_refused_or_harmless(path, header, at, flip):
    expected = scanned(write(path, {"a.jpg": b"1", "b.jpg": b"2"}, tarfile.USTAR_FORMAT))
    data = bytearray(path.read_bytes())
    data[header + at] ^= flip
    path.write_bytes(data)
    try:
        assert scanned(path) == expected
        assert 148 <= at < 156  # only the checksum has more than one spelling
    except SourceError:
        pass


@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_tars_made_by_tar_with_links_and_long_names(tmp_path, format):
    folder = tmp_path / "files" / ("long" * 30)
    folder.mkdir(parents=True)
    (folder / "a.jpg").write_bytes(b"pixels")
    (folder / "b.jpg").hardlink_to(folder / "a.jpg")
    (folder / "c.jpg").symlink_to("a.jpg")
    tar = tmp_path / "made.tar"
    subprocess.run(["tar", f"--format={format}", "-cf", tar, "-C", folder.parent, "."], check=True)
    assert scanned(tar) == by_libraries(tar)
    assert [members for _, members in scanned(tar)] == [{"jpg": b"pixels"}] * 2
    assert scan_tar(tar).passed_over == 3


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_an_absurd_size_is_refused(path, kind, format):
    info = tarfile.TarInfo("a.jpg")
    info.size, info.type = 1 << 60, kind
    header = info.tobuf(format if kind == tarfile.REGTYPE else tarfile.GNU_FORMAT)
    path.write_bytes(header + bytes(10240))
    with pytest.raises(SourceError, match="1,152,921,504,606,846,976 bytes"):
        scan_tar(path)


def test_a_member_of_nine_gigabytes_is_stepped_over(path):
    large, small = tarfile.TarInfo("a.bin"), tarfile.TarInfo("b.bin")
    large.size = 9 << 30
    with open(path, "wb") as file:  # sparse, so it takes no room
        file.write(large.tobuf(tarfile.GNU_FORMAT))
        file.seek(large.size, io.SEEK_CUR)
        file.write(small.tobuf() + bytes(1024))
    index = TarIndex(scan_tar(path).index)
    path.unlink()
    assert [index.span(0), index.span(1)] == [(512, 9 << 30), (1024 + (9 << 30), 0)]


def test_what_other_readers_would_silently_lose_is_refused(path):
    whole = write(path, {"a.jpg": b"1", "b.jpg": b"2"}, tarfile.USTAR_FORMAT).read_bytes()
    for data, message in [
        (whole + whole, "data after its end mark"),
        (bytes(512) + whole[512:], "data after its end mark"),
        (whole[:1024] + bytes(8 << 20), "unfinished download"),
        (whole[:1024] + whole, "key 'a' has the member 'jpg' twice"),
    ]:
        path.write_bytes(data)
        with pytest.raises(SourceError, match=message):
            scan_tar(path)


@pytest.mark.parametrize(
    "name", ["._a.jpg", "d/.DS_Store", "x/__MACOSX/a.jpg", "__meta__/a.txt", "README", "1.0/README"]
)
def test_names_of_no_sample(name):
    assert split_name(name) is None
