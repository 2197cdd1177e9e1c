"""Requests for ranges, against a server on loopback that answers with given bytes."""

import io
import logging
from http.client import HTTPResponse
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardyard_store.errors import StoreError
from shardyard_store.io import http, http_ranges, socket_client
from shardyard_store.io.http_ranges import get_range
from shardyard_store.io.retry import TransientError
from tests.helpers import wait_for
from tests.servers.raw import PARTIAL, PLAIN, answering, self_signed


@pytest.mark.parametrize("once", [False, True])
def test_a_connection_is_used_again_unless_the_server_has_closed_it(once):
    with answering(PLAIN, once=once) as (url, connections):
        assert [get_range(url, 2, 4).data for _ in range(3)] == [b"2345"] * 3
    assert len(connections) == (3 if once else 1)


@pytest.mark.parametrize(
    "answer",
    [
        PARTIAL + b"Transfer-Encoding: chunked\r\n\r\n1\r\n2\r\n3\r\n345\r\n0\r\n\r\n",
        PARTIAL + b"Connection: close\r\n\r\n2345",
        b"HTTP/1.0 200 OK\r\nContent-Length: 10\r\n\r\n0123456789",
        b"HTTP/1.1 302 Found\r\nLocation: /moved\r\nConnection: close\r\nContent-Length: 0\r\n\r\n",
    ],
)
def test_other_ways_to_answer(answer):
    with answering(answer, once=True) as (url, _):
        assert get_range(url, 2, 4).data == b"2345"


@pytest.mark.parametrize(
    "answer", [PLAIN[:-1], PLAIN[:20], PLAIN.replace(b"2-5", b"3-6"), b"no HTTP\r\n\r\n", b""]
)
def test_a_broken_answer_is_no_data(answer):
    with answering(answer, once=True) as (url, _), pytest.raises(TransientError):
        get_range(url, 2, 4)


def test_an_error_in_chunks_does_not_slow_later_requests(monkeypatch):
    error = b"HTTP/1.1 503 Slow Down\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n"
    monkeypatch.setattr(http_ranges, "_needs_general_client", set())
    with answering(error) as (url, _):
        with pytest.raises(TransientError, match="503"):
            get_range(url, 2, 4)
        monkeypatch.setattr(http, "_pool", None)
        assert get_range(f"{url}/moved", 2, 4).data == b"2345"


@pytest.mark.parametrize("secure", [False, True])
def test_a_reply_is_collected_without_waiting(tmp_path, secure):
    context, certificate = self_signed(tmp_path, "IP:127.0.0.1")
    client = http_ranges.StoreClient(bundle=str(certificate))
    with answering(PLAIN, context=context if secure else None) as (url, connections):
        assert http_ranges.start_range(url, 2, 4, {}, client) is None  # connecting would wait
        for _ in range(2):
            assert get_range(url, 2, 4, {}, client).data == b"2345"
            assert wait_for(http_ranges.start_range(url, 2, 4, {}, client).receive) == b"2345"
        with pytest.raises(TransientError, match="wrong range"):
            wait_for(http_ranges.start_range(url, 3, 4, {}, client).receive)
    assert len(connections) == 1


def test_no_log_gets_a_signature(caplog):
    moved = b"HTTP/1.1 302 Found\r\nLocation: /moved?sig=hidden\r\nContent-Length: 0\r\n\r\n"
    with answering(moved) as (url, _), caplog.at_level(logging.DEBUG):
        assert get_range(f"{url}?sig=hidden", 2, 4).data == b"2345"
        logging.getLogger("urllib3.poolmanager").info("another's request")
    assert caplog.messages == ["another's request"]


def parsed(answer, sizes):
    """As it arrives in packets of these sizes, and then all the rest."""
    stream, sizes = io.BytesIO(answer), iter(sizes)
    connection = SimpleNamespace(
        sendall=len, recv=lambda most: stream.read(min(most, next(sizes, most)))
    )
    return socket_client._exchange(connection, b"", 100)


BODIES = st.lists(st.sampled_from([b"\r\n", b"0", b"HTTP/1.1 ", b"\xff"]), max_size=9).map(b"".join)
PACKETS = st.lists(st.integers(1, 30), max_size=30)
HARMLESS = ["ETag: a:b", "Connection: Close", "connection:keep-alive", "X-Content-Length: 1", "A:"]
ODD = ["Transfer-Encoding: chunked", "Content-Encoding: gzip", "Content-Length: 2", "\xb2: \x85"]
STATUS_LINES = ["HTTP/1.1 206 Partial", "HTTP/1.0 200 OK", "HTTP/1.1 503", "HTTP/1.1 404 "]
ODD_STATUS_LINES = ["HTTP/1.1 2060 No", "HTTP/1.1 100 Go", "HTTP/1.1 204 No", "HTTP/2 206", ""]


@settings(max_examples=300)
@given(st.booleans(), BODIES, PACKETS, st.data())
def test_an_answer_is_read_as_the_standard_library_reads_it_or_not_at_all(plain, body, sizes, data):
    first = data.draw(st.sampled_from(STATUS_LINES + ODD_STATUS_LINES * (not plain)))
    lines = data.draw(st.lists(st.sampled_from(HARMLESS + ODD * (not plain)), max_size=3))
    lengths = [len(body)] + ["", "-1", "\xb2", "9" * 5000, len(body) + 1] * (not plain)
    lines.append(f"content-Length:  {data.draw(st.sampled_from(lengths))} ")
    answer = "\r\n".join([first, *data.draw(st.permutations(lines)), "", ""]).encode("latin-1")
    answer += body
    with pytest.raises((OSError, socket_client.UnsupportedResponse)):
        parsed(answer[: data.draw(st.integers(0, len(answer) - len(body) - 1))], sizes)
    try:
        reply, stays_open = parsed(answer, sizes)
    except (OSError, socket_client.UnsupportedResponse):
        assert not plain
        return
    theirs = HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(answer)))
    theirs.begin()
    assert (reply.status, reply.body) == (theirs.status, theirs.read()) == (int(first[9:12]), body)
    assert not (stays_open and theirs.will_close)
    if body:
        with pytest.raises(ConnectionError):
            parsed(answer[:-1], sizes)


@pytest.mark.parametrize(
    ("name", "trusted"), [("IP:127.0.0.1", True), ("IP:127.0.0.1", False), ("DNS:other.test", True)]
)
def test_a_certificate_must_be_trusted_and_the_server_s_own(tmp_path, monkeypatch, name, trusted):
    context, certificate = self_signed(tmp_path, name)
    if trusted:
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
    with answering(PLAIN, context=context) as (url, connections):
        if trusted and name.startswith("IP"):
            assert [get_range(url, 2, 4).data for _ in range(2)] == [b"2345"] * 2
            assert len(connections) == 1
        else:
            with pytest.raises(StoreError, match="is not trusted"):
                get_range(url, 2, 4)
