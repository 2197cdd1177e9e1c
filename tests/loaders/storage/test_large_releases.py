"""What keeps a very large release cheap to read, with the limits lowered to fit small ones."""

import json
import pickle
import shutil
from contextlib import closing
from itertools import islice
from pathlib import Path

import pytest

from shardyard_loaders import Loader, Mix, Records, Samples
from shardyard_loaders.cache import eviction
from shardyard_loaders.storage import open_shards, released_split, view_rows
from shardyard_store.errors import StoreError
from shardyard_store.releases import index_pages, store
from tests.assets.recipes.view.viewing import build, view, write_records
from tests.helpers import Project
from tests.loaders.data import write_release, write_tar
from tests.servers.proxy import Proxy
from tests.servers.web import serving

COUNT = 600


def text(number):
    return (b"%d " % number) * (1 + number % 3)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Tars, records and a view of each, in four shards of three pages, with stored lists."""
    project = Project(tmp_path_factory.mktemp("large"))
    for first in range(0, COUNT, 150):
        members = {}
        for n in range(first, first + 150):
            members[f"{n:04d}.txt"] = text(n)
            members |= {f"{n:04d}.bin": b"b"} if n % 2 else {}
        write_tar(project.data / f"tars/{first:04d}.tar", members)
    rows = {f"{n:04d}": {"number": n, "values": [n] * 200} for n in range(COUNT)}
    number = "key::int"
    # The second shard is left out whole, and only the last has nulls.
    where = f"{number} % 10 > 0 and {number} not between 150 and 299"
    columns = {"twice": f"2 * {number}", "some": f"if({number} > 590, null, {number})"}
    project.write_catalog(
        tars={"recipe": "tars", "source": "data/tars"},
        records=write_records(project, "records", rows, per_tar=150),
        tars_view=view("tars", where=where, columns=columns),
        records_view=view("records", where=where, columns=columns),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "MAX_INLINE_SHARDS", 2)
        patch.setattr(index_pages, "_MIN_INDEX_BYTES", 0)
        build(project)
        for name in ("tars", "records", "tars_view", "records_view"):
            assert project.run("copy", name, project.root / "served").status == 0
    return project


@pytest.fixture(autouse=True)
def small_limits(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDYARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SHARDYARD_CACHE_LIMIT", "0")
    monkeypatch.setattr(index_pages, "_MIN_INDEX_BYTES", 0)
    monkeypatch.setattr(released_split, "_MAX_WHOLE_INDEX_BYTES", 0)
    monkeypatch.setattr(view_rows, "_MAX_HELD_ROWS", 0)


@pytest.fixture
def served(project, tmp_path):
    return shutil.copytree(project.root / "served", tmp_path / "served")


@pytest.fixture
def proxy(served):
    with serving(served) as url, closing(Proxy(url)) as proxy:
        yield proxy


def open_dataset(name, where):
    if name.startswith("tars"):
        own = ["twice", "some"] if name.endswith("view") else None
        return Samples(name, store=where, columns=own)
    own = ["number", "values", "twice", "some"] if name.endswith("view") else None
    return Records(name, store=where, columns=own)


def numbers_of(name):
    selected = [n for n in range(COUNT) if n % 10 and not 150 <= n < 300]
    return selected if name.endswith("view") else list(range(COUNT))


def check_batches(name, batches):
    seen = []
    for batch in batches:
        seen += (numbers := list(map(int, batch["key"])))
        if name.startswith("tars"):
            assert batch["txt"] == list(map(text, numbers))
        else:
            assert batch["values"].tolist() == [[n] * 200 for n in numbers]
        if name.endswith("view"):
            assert batch["twice"].tolist() == [2 * n for n in numbers]
            assert batch["some"] == [None if n > 590 else n for n in numbers]
    return seen


NAMES = ["tars", "records", "tars_view", "records_view"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("mapped", [True, False])
def test_every_sample_is_read_from_a_disk_within_a_tiny_budget(project, monkeypatch, name, mapped):
    monkeypatch.setattr(open_shards, "_MAX_OPEN", 3)
    monkeypatch.setattr(released_split, "_MAX_MAPPINGS", 0)
    for module in ("released_split", "records.storage"):
        monkeypatch.setattr(f"shardyard_loaders.storage.{module}.can_map", lambda _: mapped)
    dataset = pickle.loads(pickle.dumps(open_dataset(name, project.store)))
    seen = check_batches(name, Loader(dataset, 50, workers=0, drop_last=False))
    assert sorted(seen) == numbers_of(name)
    assert dataset.table(["key"])["key"].to_pylist() == [f"{n:04d}" for n in numbers_of(name)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("limit", ["0", "100kB"])
def test_remote_indexes_are_read_in_pages(proxy, monkeypatch, name, limit):
    monkeypatch.setenv("SHARDYARD_CACHE_LIMIT", limit)
    monkeypatch.setattr(released_split, "_CACHE_SHARE_OF_INDEXES", 1000)
    with Loader(open_dataset(name, proxy.url), 100, workers=0, shuffle=False) as loader:
        assert check_batches(name, loader) == numbers_of(name)
    assert proxy.fetched(".pages")
    assert not proxy.fetched("index.arrow") + proxy.fetched("ranges.arrow")


def test_one_sample_costs_one_line_and_one_page(proxy, served):
    dataset = Samples("tars", store=proxy.url)
    assert not [each for each in proxy.requests if "/shards/" in each.path or "jsonl" in each.path]
    assert dataset[440]["txt"] == text(440)
    [lines] = served.glob("datasets/tars/lists/*.jsonl")
    assert proxy.fetched("jsonl") == len(line := lines.read_bytes().splitlines(True)[2])
    assert 0 < proxy.fetched("/index.") < 0.6 * json.loads(line)["files"]["index.arrow"]["size"]


@pytest.mark.parametrize("harm", ["remove", "flip", "swap"])
def test_without_a_good_page_the_whole_index_is_read(proxy, served, harm):
    files = sorted(served.glob("datasets/tars/shards/*/index.pages"))
    contents = [path.read_bytes() for path in files]
    for path, own, other in zip(files, contents, contents[1:] + contents[:1], strict=True):
        path.write_bytes(other if harm == "swap" else own[:99] + bytes([own[99] ^ 1]) + own[100:])
        if harm == "remove":
            path.unlink()
    with Loader(Samples("tars", store=proxy.url), 100, workers=0, shuffle=False) as loader:
        assert check_batches("tars", loader) == list(range(COUNT))
    indexes = served.glob("datasets/tars/shards/*/index.arrow")
    assert proxy.fetched("index.arrow") == sum(path.stat().st_size for path in indexes)


def test_whole_indexes_are_held_within_the_budget(proxy, served, monkeypatch):
    monkeypatch.setattr(released_split, "_MAX_WHOLE_INDEX_BYTES", 1 << 30)
    size = max(path.stat().st_size for path in served.glob("datasets/tars/shards/*/index.arrow"))
    monkeypatch.setattr(open_shards, "_MAX_HELD_BYTES", 2 * size)
    dataset = Samples("tars", store=proxy.url)
    for index in (0, 150, 1, 151, 300, 152, 2):  # the third shard displaces the first
        assert dataset[index]["txt"] == text(index)
    assert sum("index.arrow" in each.path for each in proxy.requests) == 4


def test_a_stored_list_protects_its_files_in_a_full_cache(proxy, monkeypatch, tmp_path):
    monkeypatch.setattr(released_split, "_MAX_WHOLE_INDEX_BYTES", 1 << 30)
    monkeypatch.setattr(eviction, "_RESCAN_SECONDS", 0)
    monkeypatch.setenv("SHARDYARD_CACHE_LIMIT", "200kB")
    dataset = Records("records", store=proxy.url)
    dataset[0]
    [lease] = (tmp_path / "cache/remote").glob("*.lease")
    assert not lease.read_text()
    for index in range(300):  # these exceed the limit
        dataset[index]
    cached = {path.stem for path in lease.parent.glob("*.[rw]*")}
    assert cached
    assert all(key in lease.read_text() for key in cached)
    before = len(proxy.requests)
    dataset[0]
    assert len(proxy.requests) == before


def test_a_collected_list_is_an_error_that_says_so(served):
    dataset = Records("records", store=served)
    shutil.rmtree(served / "datasets/records/lists")
    with pytest.raises(StoreError, match=r"jsonl .*gone.*collected"):
        dataset[COUNT - 1]


def test_the_sources_of_a_mix_share_one_budget_of_mappings(tmp_path, monkeypatch):
    monkeypatch.setattr(open_shards, "_MAX_OPEN", 10)
    shards = [{f"{n:04d}": {"txt": text(n)}} for n in range(8)]
    write_release(tmp_path / "store", "one", shards, {})
    sources = {f"{n}": (Samples("one", store=tmp_path / "store"), 1) for n in range(20)}
    loader = Loader(Mix(sources), 4, workers=0, steps_per_epoch=100)
    assert len(check_batches("tars", islice(loader, 100))) == 400
    assert 0 < Path("/proc/self/maps").read_text().count(f"{tmp_path}/store") <= 10


def test_the_tables_of_many_datasets_share_one_limit_of_mappings(project, monkeypatch):
    def mapped():
        return Path("/proc/self/maps").read_text().splitlines()

    monkeypatch.setattr(released_split, "_MAX_MAPPINGS", len(mapped()) + 100)
    dataset = Samples("tars", store=project.store)
    tables = [dataset.table(["key"]) for _ in range(100)]  # each of four shards
    assert sum("samples.arrow" in line for line in mapped()) < 200
    assert tables[0] == tables[-1]
