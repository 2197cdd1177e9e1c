"""Tables of URLs, against a server on loopback. No test sends anything elsewhere."""

import gzip
import json
import time
from dataclasses import replace

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from shardyard_assets.inputs import url_packs
from shardyard_assets.inputs.downloads import many_urls, public_web
from shardyard_loaders import Images
from tests.assets.recipes.images.sources.building import encoded
from tests.servers.raw import self_signed
from tests.servers.scripted import scripted_server


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(many_urls, "_BUDGET", replace(many_urls._BUDGET, first_pause=0))


@pytest.fixture
def web():
    with scripted_server() as server:
        server.answers = {f"/{n}.png": encoded(n) for n in range(12)}
        yield server


def write_table(project, urls, name="urls.parquet", columns=None, **params):
    columns = {"URL": urls, "TEXT": [f"about {url[-6:-4]}" for url in urls], **(columns or {})}
    table, path = pa.table(columns), project.root / name
    if name.endswith("jsonl"):
        path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    else:
        (pa.csv.write_csv if name.endswith("csv") else pa.parquet.write_table)(table, path)
    params = {"url_column": "url", "allow_private_urls": True, "max_count": 4} | params
    entry = {"recipe": "images", "source": name, "params": params, "checks": {"max_rejected": 1}}
    project.write_catalog(pets=entry)


def good(web, numbers):
    return [f"{web.url}/{n}.png" for n in numbers]


def reasons(project, web):
    return {source.removeprefix(web.url): x for source, x in project.rejects().items()}


@pytest.mark.parametrize("name", ["urls.parquet", "urls.csv", "urls.jsonl"])
def test_each_row_becomes_a_sample_with_its_caption_and_columns(project, web, name):
    write_table(project, good(web, range(5)), name, {"similarity": [0.5, 1.5, 2.5, 3.5, 4.5]})
    project.build()
    samples = {json.loads(each["json"])["url"]: each for each in project.samples().values()}
    assert [samples[url]["png"] for url in good(web, range(5))] == list(map(encoded, range(5)))
    assert samples[f"{web.url}/3.png"]["txt"] == b"about /3"
    table = Images("pets", "train", store=project.store).table(["url", "similarity"])
    assert {"url": f"{web.url}/3.png", "similarity": 3.5} in table.to_pylist()


def test_a_rebuild_fetches_only_what_is_new_and_keeps_the_keys(project, web, monkeypatch):
    monkeypatch.setattr(url_packs, "_MAX_PACK_BYTES", 2 * len(encoded(0)))
    write_table(project, good(web, range(1, 12)))
    assert "must be downloaded" in project.run("plan").out
    assert not web.requests
    project.build()
    keys = set(project.samples())
    assert project.run("gc", "--keep", "0", "--grace", "0").status == 0
    assert project.build("--offline")["built"] == 0
    write_table(project, good(web, range(12)))
    assert "1 of its URLs must be downloaded" in project.try_build("--offline").err
    project.build()
    assert keys < set(project.samples())
    assert web.requests == dict.fromkeys(web.answers, 1)


def test_a_failed_url_is_a_reject_with_its_cause(project, web):
    def drip(head):
        def write(out):
            out.write(head)
            for _ in range(100):
                out.write(b"a")
                time.sleep(0.1)

        return write

    web.answers |= {
        "/page": b"<html>Moved</html>",
        "/large": bytes(6000),
        "/endless": lambda out: out.write(b"HTTP/1.1 200 OK\r\n\r\n" + bytes(6000)),
        "/bomb": (200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(10**6))),
        "/cut": lambda out: out.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nab"),
        "/slow-body": drip(b"HTTP/1.1 200 OK\r\n\r\n"),
        "/slow-head": drip(b"HTTP/1.1 200 OK\r\nA: "),
        "/opt-out": (200, {"X-Robots-Tag": "nofollow, NoAI"}, encoded(1)),
        "/for-others": (200, {"X-Robots-Tag": "otherbot: noindex"}, encoded(2)),
        "/loop": (302, {"Location": "/loop"}, b""),
        "/to-file": (302, {"Location": project.catalog.as_uri()}, b""),
        "/moved": (301, {"Location": "/3.png"}, b""),
    }
    expected = {
        "/gone": "answers 404",
        "/page": "HTML",
        "/large": "max_url_size",
        "/endless": "max_url_size",
        "/bomb": "max_url_size",
        "/cut": "connection",
        "/slow-body": "url_timeout",
        "/slow-head": "url_timeout",
        "/opt-out": "noai",
        "/loop": "redirects",
        "/to-file": "invalid",
    }
    urls = [web.url + path for path in (*expected, "/for-others", "/moved")]
    write_table(project, [*urls, "not a URL", ""], max_url_size=5000, url_timeout=1)
    project.build()
    found = reasons(project, web)
    expected |= {"not a URL": "not a valid", "no URL": "has no URL"}
    assert found.keys() == expected.keys()
    assert {path: x for path, x in found.items() if expected[path] not in x} == {}
    assert {each["png"] for each in project.samples().values()} == {encoded(2), encoded(3)}


def test_only_a_transient_failure_is_tried_again(project, web):
    web.answers["/0.png"] = (503, {}, b"")
    write_table(project, [*good(web, range(3)), f"{web.url}/gone"])
    assert "tries them again" in project.try_build().err
    web.answers["/0.png"] = (429, {}, b"")
    assert project.build()["built"] == 0
    web.answers |= {"/0.png": encoded(0), "/gone": encoded(9)}
    project.build()
    assert list(reasons(project, web)) == ["/gone"]
    assert web.requests == {"/0.png": 5, "/1.png": 1, "/2.png": 1, "/gone": 1}


def test_a_private_address_gets_no_request_until_it_is_allowed(project, web):
    urls = [f"{web.url}/0.png", f"http://localhost:{web.server_port}/1.png"]
    write_table(project, urls, allow_private_urls=False)
    assert project.try_build().status == 1
    assert ["allow_private_urls" in x for x in project.rejects().values()] == [True, True]
    assert not web.requests
    write_table(project, urls)
    project.build()
    assert len(project.samples()) == 2


@pytest.mark.parametrize(
    ("stricter", "cause"),
    [
        ({"respect_robots_tag": True}, "noai"),
        ({"max_url_size": 10}, "max_url_size"),
        ({"allow_private_urls": False}, "not public"),
    ],
)
def test_a_stricter_setting_also_holds_for_earlier_downloads(project, web, stricter, cause):
    web.answers["/0.png"] = (200, {"X-Robots-Tag": "noai"}, encoded(0))
    loose = {"respect_robots_tag": False}
    write_table(project, good(web, [0]), **loose)
    project.build()
    write_table(project, good(web, [0]), **loose | stricter)
    assert project.try_build().status == 1
    assert cause in reasons(project, web)["/0.png"]
    web.requests.clear()
    write_table(project, good(web, [0]), **loose)
    project.build()
    assert not web.requests


def test_a_repeated_id_that_changes_every_key_is_a_warning(project, web):
    write_table(project, good(web, range(3)), columns={"id": [7, 8, 8]})
    assert "The id is repeated" in project.try_build().err


def test_a_redirect_to_a_private_address_is_refused(project, web, monkeypatch):
    verdicts = iter([True, False])  # the first server stands for a public one
    monkeypatch.setattr(public_web, "is_public", lambda _: next(verdicts))
    with scripted_server() as private:
        web.answers["/0.png"] = (302, {"Location": f"{private.url}/secret"}, b"")
        write_table(project, good(web, [0]), allow_private_urls=False)
        project.try_build()
        assert (dict(web.requests), private.requests) == ({"/0.png": 1}, {})
    assert "not public" in reasons(project, web)["/0.png"]


def test_which_addresses_are_public():
    """By IANA's registries of special-purpose addresses. Nothing is connected to."""
    private = "0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.2 169.254.1.1 172.16.0.1 192.168.0.1 224.0.0.1"
    private += " 255.255.255.255 :: ::1 fe80::1 fec0::1 fd00::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1"
    private += " 64:ff9b::a00:1 2002:a00:1::1"
    assert list(filter(public_web.is_public, private.split())) == []
    public = ["1.2.3.4", "172.32.0.1", "2a00::1", "::ffff:1.2.3.4", "64:ff9b::102:304"]
    assert list(filter(public_web.is_public, public)) == public


def test_connections_to_a_host_are_concurrent_but_limited(project, web):
    web.delay = 0.2
    write_table(project, good(web, range(12)), connections_per_host=4)
    project.build()
    assert 1 < web.most_busy <= 4


def test_a_repeated_url_is_fetched_once_and_no_login_is_stored(project, web):
    url = web.url.replace("://", "://user:hunter2@") + "/0.png"
    write_table(project, [url, url], columns={"TEXT": ["one", "two"]})
    project.build()
    assert sorted(each["txt"] for each in project.samples().values()) == [b"one", b"two"]
    assert web.requests == {"/0.png": 1}
    assert not [x for x in project.store.rglob("*") if x.is_file() and b"hunter2" in x.read_bytes()]


def test_ids_are_keys_and_a_column_divides_the_splits(project, web):
    write_table(
        project, good(web, range(3)), columns={"id": [7, 8, 9], "split": ["train"] * 2 + ["val"]}
    )
    project.build()
    assert list(project.samples()) == ["7", "8"]
    assert "/2.png" not in web.requests


def test_a_wrong_or_missing_url_column_is_named(project, web):
    write_table(project, good(web, [0]), url_column="urls")
    assert "no column 'urls', which `url_column` names" in project.try_build().err
    for name in ("urls.parquet", "urls.csv"):
        write_table(project, good(web, [0]), name, url_column=None)
        assert "url_column" in project.try_build().err


@pytest.mark.parametrize(("keys", "kept"), [(["a", "b"], False), (["a", "a"], True)])
def test_a_key_column_is_metadata_only_if_it_does_not_give_the_keys(project, web, keys, kept):
    write_table(project, good(web, range(2)), columns={"key": keys})
    project.build()
    assert ("json_key" in Images("pets", store=project.store).table().column_names) == kept


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_https_is_fetched_once_its_certificate_is_trusted(
    project, web, tmp_path, monkeypatch, variable
):
    for name in public_web.PublicWebClient.ca_variables:
        monkeypatch.delenv(name, raising=False)
    context, certificate = self_signed(tmp_path, "IP:127.0.0.1")
    with scripted_server(context) as secure:
        secure.answers = dict(web.answers)
        web.answers["/moved"] = 301, {"Location": f"{secure.url}/2.png"}, b""
        misnamed = good(secure, [3])[0].replace("127.0.0.1", "localhost")
        write_table(project, [*good(web, [0]), *good(secure, [1]), f"{web.url}/moved", misnamed])
        assert project.build()["rejected"] == 3
        assert "certificate that is not trusted" in project.rejects()[f"{secure.url}/1.png"]
        monkeypatch.setenv(variable, str(certificate))
        project.build()
    assert {each["png"] for each in project.samples().values()} == set(map(encoded, range(3)))
    assert list(project.rejects()) == [misnamed]
