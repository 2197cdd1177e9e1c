import io
import random
import tarfile
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_store.errors import SourceError
from shardyard_store.formats.tar import remote_scan as tar_ranges
from shardyard_store.formats.tar.index import TarIndex

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


def tar_of(members, format=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), 1.5  # as WebDataset's, it needs a PAX header
            tar.addfile(info, io.BytesIO(content))
    return file.getvalue()


def scanned(data, scouts):
    """Each member's content, and the sizes of the replies to the scouts and to the scan itself."""
    replies, by_scouts = [], []

    def fetch(offset, size):
        replies.append(len(reply := data[offset : offset + size]))
        return reply

    def at_once(function, items):
        found = list(map(function, items))
        by_scouts[:], replies[:] = replies, []
        return found

    index = TarIndex(tar_ranges.scan_by_ranges(fetch, len(data), "a.tar", scouts, at_once).index)
    spans = {
        f"{index.key(row)}.{suffix}": index.span(member)
        for row in range(len(index))
        for suffix, member in index.members(row).items()
    }
    return {name: data[at : at + size] for name, (at, size) in spans.items()}, by_scouts, replies


DECOY = tar_of({f"inner{n}.txt": b"x" * 700 for n in range(9)})
CONTENTS = st.sampled_from([0, 1, 512, 3000, 40_000, 150_000]).map(bytes) | st.just(DECOY)


@given(st.lists(CONTENTS, max_size=25), st.sampled_from(FORMATS), st.integers(1, 40))
def test_any_tar_is_indexed_as_it_was_written(contents, format, scouts):
    folder = "" if format == tarfile.USTAR_FORMAT else "long" * 40 + "/"
    members = {f"{folder}{n // 2}.{'ab'[n % 2]}": each for n, each in enumerate(contents)}
    with mock.patch.object(tar_ranges, "_SHORTEST_STRETCH", 4096):
        assert scanned(tar_of(members, format), scouts)[0] == members


@pytest.fixture(scope="module")
def photos():
    sizes = random.Random(0)
    return {
        f"{n}.{suffix}": bytes(size)
        for n in range(300)
        for suffix, size in (("jpg", sizes.randrange(50_000, 170_000)), ("txt", 90), ("json", 700))
    }


def test_photos_are_skipped_at_a_request_each_and_scouts_make_nearly_all(photos):
    data = tar_of(photos)
    found, by_scouts, by_scan = scanned(data, 32)
    assert found == photos
    assert sum(by_scouts + by_scan) < 0.1 * len(data)
    assert len(by_scouts) < 1.25 * 300
    assert len(by_scan) < 10


@pytest.mark.parametrize("scouts", [1, 32])
def test_small_members_come_once_in_few_requests(scouts):
    data = tar_of({f"{n}.bin": bytes(3000) for n in range(2000)})
    _, by_scouts, by_scan = scanned(data, scouts)
    assert sum(by_scouts + by_scan) < 1.02 * len(data)
    assert len(by_scouts + by_scan) < 40


def test_a_cut_tar_is_refused_whatever_the_scouts_found(photos):
    with pytest.raises(SourceError, match=r"a\.tar is truncated"):
        scanned(tar_of(photos)[:-200_000], 32)
