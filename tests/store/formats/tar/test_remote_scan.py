import io
import random
import tarfile
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_store.errors import SourceError
from shardyard_store.formats.tar import remote_scan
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


def scanned(data, segments):
    """Each member's content, and the sizes of the replies to the prefetch and to the scan."""
    replies, prefetched = [], []

    def fetch(offset, size):
        replies.append(len(reply := data[offset : offset + size]))
        return reply

    def at_once(function, items):
        found = list(map(function, items))
        prefetched[:], replies[:] = replies, []
        return found

    index = TarIndex(remote_scan.scan_by_ranges(fetch, len(data), "a.tar", segments, at_once).index)
    spans = {
        f"{index.key(row)}.{suffix}": index.span(member)
        for row in range(len(index))
        for suffix, member in index.members(row).items()
    }
    return {name: data[at : at + size] for name, (at, size) in spans.items()}, prefetched, replies


DECOY = tar_of({f"inner{n}.txt": b"x" * 700 for n in range(9)})
CONTENTS = st.sampled_from([0, 1, 512, 3000, 40_000, 150_000]).map(bytes) | st.just(DECOY)


@given(st.lists(CONTENTS, max_size=25), st.sampled_from(FORMATS), st.integers(1, 40))
def test_any_tar_is_indexed_as_it_was_written(contents, format, segments):
    folder = "" if format == tarfile.USTAR_FORMAT else "long" * 40 + "/"
    members = {f"{folder}{n // 2}.{'ab'[n % 2]}": each for n, each in enumerate(contents)}
    with mock.patch.object(remote_scan, "_MIN_SEGMENT", 4096):
        assert scanned(tar_of(members, format), segments)[0] == members


@pytest.fixture(scope="module")
def photos():
    sizes = random.Random(0)
    return {
        f"{n}.{suffix}": bytes(size)
        for n in range(300)
        for suffix, size in (("jpg", sizes.randrange(50_000, 170_000)), ("txt", 90), ("json", 700))
    }


def test_photos_are_skipped_at_a_request_each_and_prefetches_make_nearly_all(photos):
    data = tar_of(photos)
    found, prefetched, by_scan = scanned(data, 32)
    assert found == photos
    assert sum(prefetched + by_scan) < 0.1 * len(data)
    assert len(prefetched) < 1.25 * 300
    assert len(by_scan) < 10


@pytest.mark.parametrize("segments", [1, 32])
def test_small_members_come_once_in_few_requests(segments):
    data = tar_of({f"{n}.bin": bytes(3000) for n in range(2000)})
    _, prefetched, by_scan = scanned(data, segments)
    assert sum(prefetched + by_scan) < 1.02 * len(data)
    assert len(prefetched + by_scan) < 40


def test_a_cut_tar_is_refused_whatever_the_prefetches_found(photos):
    with pytest.raises(SourceError, match=r"a\.tar is truncated"):
        scanned(tar_of(photos)[:-200_000], 32)
