"""What a download takes from the environment and from the server: logins, proxies, encodings."""

import base64
import gzip
import os

import pytest

from shardyard_assets.inputs.downloads.http import HttpTransport
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.io.retry import TransientError
from tests.servers.ports import free_port
from tests.servers.raw import answering, self_signed

DATA = b"some bytes " * 100


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path, server):
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_ca_bundle")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server.files["/file"] = DATA


def download(url, **headers):
    with HttpTransport(url, headers).open(0) as response:
        return b"".join(response.chunks)


def basic(login):
    return f"Basic {base64.b64encode(login.encode()).decode()}"


@pytest.mark.parametrize(
    ("login", "headers", "sent"),
    [
        ("", {}, basic("from:netrc")),
        ("me:p%40ss%3A@", {}, basic("me:p@ss:")),
        ("me:pass@", {"authorization": "Bearer mine"}, "Bearer mine"),
    ],
)
def test_the_most_explicit_login_is_sent_and_survives_a_redirect_on_its_host(
    server, tmp_path, login, headers, sent
):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login from password netrc")
    server.intercept = lambda h: h.path == "/old" and h.reply(301, Location="/file")
    assert download(server.url.replace("//", f"//{login}") + "/old", **headers) == DATA
    logins = [
        [value for name, value in each.headers.items() if name.lower() == "authorization"]
        for each in server.requests
    ]
    assert logins == [[sent], [sent]]


def test_a_login_in_the_url_stays_on_its_host(server, other_server):
    other_server.intercept = lambda h: h.reply(302, Location=f"{server.url}/file")
    assert download(other_server.url.replace("//", "//me:pass@") + "/file") == DATA
    assert "Authorization" not in server.requests[0].headers


def test_a_portal_that_logs_in_on_another_host_and_sets_a_cookie(server, other_server, tmp_path):
    (tmp_path / "netrc").write_text("machine localhost login me password pass")

    def portal(handler):
        if handler.path == "/back":
            return handler.reply(302, Location="/file", Set_Cookie="session=1; Path=/file")
        if handler.headers.get("Cookie") != "session=1":
            return handler.reply(302, Location=other_server.url.replace("127.0.0.1", "localhost"))
        return False

    server.intercept = portal
    other_server.intercept = lambda h: h.reply(302, Location=f"{server.url}/back")
    assert download(f"{server.url}/file") == DATA
    assert [each.headers["Authorization"] for each in other_server.requests] == [basic("me:pass")]
    assert not any("Authorization" in each.headers for each in server.requests)


def test_a_redirect_to_a_name_in_utf8(server):
    server.files["/ż ó"] = DATA
    location = "/ż ó".encode().decode("latin-1")
    server.intercept = lambda h: h.path == "/old" and h.reply(302, Location=location)
    assert download(f"{server.url}/old") == download(f"{server.url}/ż ó") == DATA


@pytest.mark.parametrize(
    ("location", "message"),
    [("/file?SECRET", "redirects more than 30 times"), ("ftp://127.0.0.1/SECRET", "is invalid")],
)
def test_a_bad_redirect_is_not_retried(server, location, message):
    server.intercept = lambda handler: handler.reply(302, Location=location)
    with pytest.raises(SourceError, match=message) as raised:
        download(f"{server.url}/file")
    assert "SECRET" not in str(raised.value)


def test_compression_is_not_requested_and_is_undone_only_if_it_is_a_content_encoding(server):
    server.files["/file.gz"] = packed = gzip.compress(DATA)
    server.intercept = lambda h: h.path == "/file" and h.reply(200, packed, Content_Encoding="gzip")
    assert download(f"{server.url}/file", **{"accept-encoding": "gzip"}) == DATA
    assert download(f"{server.url}/file.gz") == packed
    assert {each.headers["Accept-Encoding"] for each in server.requests} == {"identity"}


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy"])
def test_a_proxy_gets_its_own_login(server, other_server, monkeypatch, variable):
    other_server.files[f"{server.url}/file"] = b"proxied"
    monkeypatch.setenv(variable, other_server.url.replace("http://", "me:p%40ss@"))
    assert download(server.url.replace("//", "//you:other@") + "/file") == b"proxied"
    assert other_server.requests[0].headers["Proxy-Authorization"] == basic("me:p@ss")


@pytest.mark.parametrize("exempt", ["*", "a.test, 127.0.0.1", "127.0.0.0/8", "127.0.0.1:{port}"])
def test_no_proxy(server, other_server, monkeypatch, exempt):
    monkeypatch.setenv("http_proxy", other_server.url)
    monkeypatch.setenv("no_proxy", exempt.format(port=server.url.rpartition(":")[2]))
    assert download(f"{server.url}/file") == DATA


def test_each_redirect_chooses_its_own_proxy(server, other_server, monkeypatch):
    monkeypatch.setenv("http_proxy", other_server.url.replace("//", "//me:pass@"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    other_server.intercept = lambda h: h.reply(302, Location=f"{server.url}/file")
    assert download(f"http://localhost:{free_port()}/file") == DATA
    assert "Proxy-Authorization" not in server.requests[0].headers


def test_a_dead_or_invalid_proxy_is_named_without_its_login(server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://me:SECRET@127.0.0.1:{free_port()}")
    with pytest.raises(TransientError, match=r"through the proxy failed \(Connection refused\)$"):
        download(f"{server.url}/file")
    monkeypatch.setenv("http_proxy", "gopher://me:SECRET@127.0.0.1")
    with pytest.raises(UsageError, match=r"^The proxy's URL is invalid"):
        download(f"{server.url}/file")


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_a_ca_bundle(tmp_path, monkeypatch, variable):
    context, certificate = self_signed(tmp_path, "IP:127.0.0.1")
    reply = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
    with answering(reply, context=context) as (url, connections):
        with pytest.raises(SourceError, match=r"is not trusted\. Set REQUESTS_CA_BUNDLE"):
            download(url)
        monkeypatch.setenv(variable, str(tmp_path / "absent"))
        with pytest.raises(SourceError, match="absent, which is missing"):
            download(url)
        monkeypatch.setenv(variable, str(certificate))
        assert download(url) == b"ok"
        connections.clear()
        assert (download(url), connections) == (b"ok", [])
