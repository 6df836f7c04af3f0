"""Connections that send nothing, half a head or half a body, beside clients that behave."""

import contextlib
import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.bystander import KEYS, OTHER_KEY, harmless, suspended
from support.serving import SCRIPTED, Server, script, until

COMPLETIONS = "/v1/completions"
HALF_A_HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nx: "


def head(length, key="key-one"):
    return HALF_A_HEAD + b"y\r\nauthorization: Bearer %s\r\ncontent-length: %d\r\n\r\n" % (key.encode(), length)


def post(body):
    return head(len(encoded := json.dumps(body).encode())) + encoded


@pytest.fixture
def connect():
    """Opens a socket and sends the bytes, as far as the server takes them."""
    with contextlib.ExitStack() as stack:

        def connect(server, sent=b""):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60))
            with contextlib.suppress(ConnectionError):
                connection.sendall(sent)
            return connection

        yield connect


def until_closed(connection):
    received = b""
    with contextlib.suppress(ConnectionError):
        while data := connection.recv(1 << 16):
            received += data
    return received


def status(connection):
    with contextlib.closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        response.read()
        return response.status


@pytest.fixture(scope="module")
def impatient(start):
    with start("--read-timeout", 2, *KEYS, key="key-one") as server:
        yield server


def test_unfinished_requests_are_closed_and_logged_once(impatient, connect):
    def drip(connection):
        """Never silent for long, and far too slow."""
        with contextlib.suppress(ConnectionError):
            for _ in range(600):
                connection.sendall(b"\r\n" if connection is between else b"a")
                time.sleep(0.1)
            pytest.fail("It was never closed.")

    with harmless(impatient), ThreadPoolExecutor(4) as pool:
        silent = [connect(impatient, sent) for sent in (b"", HALF_A_HEAD) * 10]
        half_bodies = [connect(impatient, head(1 << 20) + b" " * 500_000) for _ in range(10)]
        refused = connect(impatient, head(1000, "wrong") + b"{")
        between = connect(impatient, post({"prompt": "a"}))
        assert (status(refused), status(between)) == (401, 200)
        list(pool.map(drip, [refused, between, connect(impatient, HALF_A_HEAD), connect(impatient, head(1000))]))
        assert [until_closed(connection) for connection in silent] == [b""] * 20
        assert all(until_closed(connection).startswith(b"HTTP/1.1 408") for connection in half_bodies)
    assert [impatient.log.count(said) for said in ("no whole request", "arrived too slowly")] == [1, 1]


def test_slow_uploads_idle_connections_and_long_answers_outlast_the_deadline(impatient, connect):
    idle = connect(impatient, post({"prompt": "a"}))
    assert status(idle) == 200
    answers = [
        impatient.send(COMPLETIONS, {"prompt": "a", "stream": s} | script("a", pause=2.5)) for s in (True, False)
    ]
    body = b'{"prompt": "a"}'.ljust(30_000)
    slow = connect(impatient, head(len(body)))
    for start in range(0, len(body), 1000):
        slow.sendall(body[start : start + 1000])
        time.sleep(0.1)
    idle.sendall(post({"prompt": "a"}))
    assert (status(slow), status(idle)) == (200, 200)
    assert all(b'"finish_reason":"stop"' in answer.getresponse().read() for answer in answers)


def test_unfinished_bodies_hold_a_bounded_memory_and_keep_nobody_out(server, connect):
    honest = b'{"prompt": "a"}'.ljust(4 << 20)
    with harmless(server, 340):
        other = connect(server, head(len(honest), "key-two") + honest[:-1])
        stalled = [connect(server, head(16 << 20) + bytes(15 << 20)) for _ in range(30)]
        assert status(stalled[0]) == 429
        assert server.fetch(COMPLETIONS, honest).status == 200
        other.sendall(honest[-1:])
        assert status(other) == 200
    assert server.log.count("Refused an unfinished body") == 1


@pytest.fixture(scope="module")
def cramped(bare):
    """It may open 256 files."""
    command = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *SCRIPTED]
    with Server(bare, "--load-format", "dummy", *KEYS, command=command, key="key-one") as server:
        yield server


@pytest.mark.parametrize("sent", [b"", HALF_A_HEAD, head(9, "wrong"), head(9)], ids=["silent", "head", "401", "body"])
def test_more_connections_than_files_keep_nobody_out(cramped, connect, sent):
    kept = connect(cramped, head(15, "key-two") + b'{"prompt": "a"}')
    assert status(kept) == 200
    with harmless(cramped):
        for _ in range(20):
            for _ in range(20):
                connect(cramped, sent)
            assert cramped.fetch(COMPLETIONS, {"prompt": "a"}).status == 200
        kept.sendall(post({"prompt": "a"}))
        assert status(kept) == 200
    assert 1 <= cramped.log.count("Closed a silent connection") <= 3


def test_one_keys_open_requests_leave_connections_to_another(cramped, connect):
    with harmless(cramped):
        for _ in range(15):
            for _ in range(20):
                last = connect(cramped, post({"prompt": "a"} | script("x", pause=1000)))
            assert cramped.fetch(COMPLETIONS, {"prompt": "a"}, OTHER_KEY).status == 200
        assert status(last) == 429


@pytest.mark.parametrize(
    ("sent", "said"),
    [
        (HALF_A_HEAD + b"y" * 70_000 + b"\r\n\r\n", b"too large"),
        (HALF_A_HEAD + b"y\r\nx: " * 300, b"too large"),
        (head(0).replace(b"content-length: 0", b"transfer-encoding: chunked") + b"0\r\n" + b"x:y\r\n" * 300, b"large"),
        (b"GET /health HTTP/1.1\r\n\r\n" * 1000, b"pipelined"),
    ],
    ids=["long", "many", "trailers", "pipelined"],
)
def test_a_head_has_bounds(server, connect, sent, said):
    assert said in until_closed(connect(server, sent))


def test_a_length_with_thousands_of_zeros(server, connect):
    assert status(connect(server, head(15).replace(b": 15", b": " + b"0" * 5000 + b"15") + b'{"prompt": "a"}')) == 200


def test_pipelined_requests_are_answered_and_end_with_their_client(server, connect):
    last = b"GET /health HTTP/1.1\r\nconnection: close\r\n\r\n"
    assert until_closed(connect(server, post({"prompt": "a"}) * 3 + last)).count(b"HTTP/1.1 200") == 4
    until(lambda: server.stats()["running"] == 0)
    connection = connect(server, post({"prompt": "a"} | script("x", pause=1000)) + last)
    until(lambda: server.stats()["running"] == 1)
    connection.close()
    until(lambda: server.stats()["running"] == 0, 20)


def test_requests_given_up_on_a_paused_engine_leave_nothing_behind(start, connect):
    request = post({"prompt": [[1] * 4000] * 64})  # a megabyte on the pipe
    with start("--max-num-seqs", 1, "--max-queued-seqs", 0, *KEYS, key="key-one") as server, harmless(server, 20):
        with suspended(server.engine):
            for _ in range(25):
                with connect(server, request):
                    until(lambda: b"queue is full" in server.fetch(COMPLETIONS, {}).body)
                until(lambda: server.fetch(COMPLETIONS, {}).status == 400)
        assert server.fetch(COMPLETIONS, {"prompt": "a"}).status == 200
