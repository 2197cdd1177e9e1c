"""Tars that are read in place from a stand-in for the Hub, whose resolver has a rate limit."""

import io
import tarfile
import time

import pytest

from shardyard_loaders import Samples
from shardyard_store.errors import StoreError
from shardyard_store.io.opening import open_folder
from tests.servers.hub import TOKEN, running_hub

TEXTS = {f"{number:03d}": b"text %d" % number for number in range(60)}


def tar_of(keys):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for key in keys:
            info = tarfile.TarInfo(f"{key}.bin")
            info.size = len(TEXTS[key])
            tar.addfile(info, io.BytesIO(TEXTS[key]))
    return buffer.getvalue()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDYARD_CACHE", str(tmp_path))
    with running_hub("team/texts") as hub:
        hub.commit({f"data/{n}.tar": tar_of(list(TEXTS)[30 * n : 30 * n + 30]) for n in (0, 1)})
        yield hub


@pytest.fixture(params=["hf", "http"])
def url(request, hub):
    if request.param == "hf":
        return "hf://datasets/team/texts/data"
    answer = hub.server.intercept

    def public(handler):
        handler.headers["Authorization"] = f"Bearer {TOKEN}"
        return answer(handler)

    hub.server.intercept = public
    return f"{hub.url}/datasets/team/texts/resolve/main/data"


def test_samples_cost_no_call_of_the_hub_until_a_signature_expires(hub, url):
    data = Samples(f"{url}/{{0..1}}.tar")
    found = {}
    for rows, calls in ((range(0, 60, 2), 2), (range(1, 60, 2), 2)):
        hub.server.requests.clear()
        hub.signature += 1
        found |= {item["key"]: item["bin"] for item in map(data.__getitem__, rows)}
        assert (len(hub.calls("resolvers")), hub.calls("api")) == (calls, [])
    assert found == TEXTS
    assert TOKEN not in str(hub.cdn.requests)


def test_a_new_commit_is_noticed_when_the_signature_expires(hub, url):
    data = Samples(f"{url}/0.tar")
    hub.commit({"data/0.tar": tar_of(list(TEXTS)[30:])})
    hub.signature += 1
    with pytest.raises(StoreError, match="has changed since the dataset was opened"):
        data[0]
    assert Samples(f"{url}/0.tar")[0]["bin"] == TEXTS["030"]


def test_a_rate_limit_may_outlast_the_timeout_for_outages(hub, url, monkeypatch):
    folder = open_folder(url)
    assert folder.size("2.tar") is None
    monkeypatch.setenv("SHARDYARD_TIMEOUT", "0.9")
    hub.blocked_until["resolvers"] = time.time() + 1
    assert folder.read_range("0.tar", 0, 7) == b"000.bin"
    assert 1 <= hub.refused <= 2


@pytest.mark.parametrize("rest", ["/data/*.tar", "/data", "@main/data/*.tar"])
def test_a_folder_of_the_hub_can_be_listed(hub, rest):
    assert len(Samples(f"hf://datasets/team/texts{rest}")) == len(TEXTS)
