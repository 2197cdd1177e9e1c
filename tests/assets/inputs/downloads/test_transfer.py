"""One download, against a server that misbehaves."""

import hashlib
import threading
import time

import pytest

from shardyard_assets.inputs.downloads import http
from shardyard_assets.inputs.remote_file import UnreachableError, retry_source
from shardyard_store.io.retry import TransientError
from tests.assets.counting import set_words, tar_bytes
from tests.helpers import wait_for

OLD, NEW = (tar_bytes(0, words, padding=300_000) for words in (3, 4))


@pytest.fixture
def fetch(project, server):
    server.files["/0.tar"] = OLD
    set_words(project, f"{server.url}/0.tar")
    return lambda: project.run("fetch", "--json")


def stored(project):
    return [path.read_bytes() for path in project.store.glob("downloads/files/*/*")]


def drop(after):
    return lambda handler: handler.serve(cut=after)


def test_429_503_and_drops_are_retried_and_the_download_resumes(project, server, fetch):
    times = []

    def busy(handler):
        times.append(time.monotonic())
        handler.reply(429, Retry_After=1) if len(times) == 1 else handler.reply(503)

    server.on_gets(busy, busy, drop(100_000), drop(100_000))
    assert fetch().json["words"] == {"files": 1, "bytes": len(OLD), "failed": 0}
    assert stored(project) == [OLD]
    ranges = [each.headers.get("Range") for each in server.gets()]
    assert ranges == [None, None, None, "bytes=100000-", "bytes=200000-"]
    assert times[1] - times[0] >= 1


def test_retries_are_bounded_and_their_pauses_grow():
    pauses = []

    class Clock(threading.Event):
        def wait(self, timeout=None):
            pauses.append(timeout)

    def fail():
        raise TransientError("it fails")

    with pytest.raises(UnreachableError, match="attempt 6"):
        retry_source(fail, Clock())
    assert pauses == sorted(pauses)
    assert pauses[4] > 10 * pauses[0]


def test_a_server_that_stays_down_is_named_and_the_next_run_resumes(project, server, fetch):
    server.on_gets(drop(100_000), *[lambda handler: handler.reply(503)] * 5)
    result = fetch()
    assert (result.status, stored(project)) == (1, [])
    assert f"{server.url}/0.tar answers 503" in result.err
    assert fetch().status == 0
    assert (stored(project), server.gets()[-1].sent) == ([OLD], len(OLD) - 100_000)


def test_a_poor_line_that_makes_headway_is_not_given_up(project, server, fetch):
    server.on_gets(*[drop(20_000)] * 14)
    assert (fetch().status, stored(project)) == (0, [OLD])


def test_a_stall_times_out(project, server, fetch, monkeypatch):
    monkeypatch.setattr(http, "READ_TIMEOUT", 0.5)
    over = threading.Event()
    server.on_gets(lambda handler: (handler.serve(cut=1000), over.wait(60)))
    assert (fetch().status, stored(project)) == (0, [OLD])
    over.set()


def test_a_killed_fetch_is_resumed(project, server, fetch):
    over = threading.Event()
    server.on_gets(lambda handler: (handler.serve(cut=100_000), over.wait(60)))
    killed = project.spawn("fetch")
    wait_for(
        lambda: [
            p for p in project.store.glob("downloads/partial/*") if p.stat().st_size == 100_000
        ]
    )
    killed.kill()
    killed.communicate()
    over.set()
    assert (fetch().status, stored(project)) == (0, [OLD])
    assert server.gets()[-1].headers["Range"] == "bytes=100000-"
    assert list(project.store.glob("downloads/partial/*")) == []


def test_a_server_that_ignores_range_starts_over(project, server, fetch):
    server.ranges = False
    server.on_gets(drop(100_000))
    assert (fetch().status, stored(project)) == (0, [OLD])


@pytest.mark.parametrize("etags", [True, False])
def test_a_file_that_changes_between_attempts_is_never_spliced(project, server, fetch, etags):
    def drop_and_replace(handler):
        server.files["/0.tar"] = NEW
        handler.serve(cut=100_000, data=OLD)

    assert len(OLD) == len(NEW)
    server.etags = etags
    server.on_gets(drop_and_replace)
    assert (fetch().status, stored(project)) == (0, [NEW])


def test_an_expired_signature_is_renewed_and_no_token_leaves_its_host(
    project, server, other_server
):
    other_server.files["/blob"] = OLD
    signatures = iter(range(100))
    server.intercept = lambda h: h.reply(
        302, Location=f"{other_server.url}/blob?s={next(signatures)}"
    )
    other_server.on_gets(drop(100_000), lambda handler: handler.reply(403))
    options = {"token": "first-secret", "headers": {"X-Api-Key": "second-secret"}}
    set_words(project, f"{server.url}/0.tar", storage_options=options)
    assert (project.run("fetch").status, stored(project)) == (0, [OLD])
    assert len({each.query for each in other_server.gets()}) == 3
    assert other_server.gets()[-1].headers["Range"] == "bytes=100000-"
    assert all(each.headers["Authorization"] == "Bearer first-secret" for each in server.requests)
    assert all(each.headers["X-Api-Key"] == "second-secret" for each in server.requests)
    assert "secret" not in str(other_server.requests)


@pytest.mark.parametrize("algorithm", ["md5", "sha256"])
def test_a_stated_checksum_is_enforced(project, server, fetch, algorithm):
    checksum = hashlib.new(algorithm, OLD).hexdigest()
    (project.root / "urls.txt").write_text(f"{server.url}/0.tar {checksum}\n")
    set_words(project, "urls.txt")
    server.files["/0.tar"] = NEW
    result = fetch()
    assert (result.status, stored(project)) == (1, [])
    assert checksum in result.err
    assert hashlib.new(algorithm, NEW).hexdigest() in result.err

    server.files["/0.tar"] = OLD
    server.on_gets(lambda handler: handler.serve(data=NEW))
    assert (fetch().status, stored(project)) == (0, [OLD])
    server.requests.clear()
    assert (project.build()["built"], server.requests) == (1, [])


def test_a_url_that_is_signed_for_get_alone(project, server, fetch):
    server.intercept = lambda handler: handler.command == "HEAD" and handler.reply(403)
    assert (fetch().json["words"]["files"], fetch().json["words"]["files"]) == (1, 0)
    assert [each.sent for each in server.gets()] == [1, len(OLD), 1]
