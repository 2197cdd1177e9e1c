import hashlib
import os

import pytest

from shardyard_assets.inputs.listing import SourceFile
from shardyard_assets.inputs.source_cache import SourceCache
from shardyard_assets.progress import Progress
from shardyard_store.releases.store import Store


@pytest.fixture
def new_cache(tmp_path):
    return lambda: SourceCache(Store(tmp_path / "store").dataset("pets"), Progress())


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / name for name in ("a", os.fsdecode(b"b\xff"), "c")]
    for number, path in enumerate(paths):
        path.write_bytes(b"%d" % number)
    return list(map(SourceFile.at, paths))


DIGESTS = [hashlib.sha256(b"%d" % number).hexdigest() for number in range(3)]


def test_two_builds_keep_each_others_hashes(new_cache, files):
    first, second = new_cache(), new_cache()
    for cache, file in zip((first, second), files, strict=False):
        assert cache.all_known(files) == ["", "", ""]
        cache.hash_all([file])
        cache.save()
    assert new_cache().all_known(files) == [*DIGESTS[:2], ""]


def test_a_file_that_changed_or_left_the_source_has_no_hash(new_cache, files):
    for listed in (files[:2], files[1:]):
        (cache := new_cache()).hash_all(listed)
        cache.save()
    assert new_cache().all_known(files) == ["", *DIGESTS[1:]]
    assert new_cache().known(files[2]._replace(changed=0)) == ""


@pytest.mark.parametrize("count", [0, 3000])
def test_rows_are_parsed_once_unless_their_entry_is_cut(new_cache, files, tmp_path, count):
    rows, calls = [[n, "a\nb"] for n in range(count)], []

    def read_twice_and_save():
        cache = new_cache()
        for _ in range(2):
            assert list(cache.parsed_rows(files[0], lambda: calls.append(1) or iter(rows))) == rows
        cache.save()

    read_twice_and_save()
    read_twice_and_save()
    assert len(calls) == 1
    [entry] = tmp_path.glob("store/datasets/pets/sources/parsed/*")
    entry.write_bytes(b"".join(entry.read_bytes().splitlines(keepends=True)[:-1]))
    read_twice_and_save()
    assert len(calls) == 2
