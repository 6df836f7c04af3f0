"""What the soak sends beside its ordinary requests. None of it may get a 5xx, or harm another request."""

import contextlib
import select
import socket

from support import hostile_grammars

HALF_REQUESTS = [
    b"",
    b"POST /v1/completions HTTP/1.1\r\nhost: localh",
    b"POST /v1/completions HTTP/1.1\r\nauthorization: Bearer key-0\r\ncontent-length: 9000000\r\n\r\n{"
    + b" " * 100_000,
]


def hostile_grammar(server, rng, headers):
    """It is refused or answered, unless its client hangs up first: a slow one gets only the machine's idle time."""
    build = rng.choice(hostile_grammars.AT_COMPILE + hostile_grammars.WHILE_MASKING)
    body = {"prompt": "a", "max_tokens": 20, "structured_outputs": build(tag=rng.randrange(10**6))}
    with contextlib.closing(server.send("/v1/completions", body, headers)) as connection:
        if select.select([connection.sock], [], [], rng.choice([rng.random(), 20]))[0]:
            response = connection.getresponse()
            assert response.status in (200, 400, 429), (build.__name__, response.read())


def giant_fields(server, rng, headers):
    """Each is at or past a limit, and has one right status, unless its key's queue is full."""
    small, tool = {"prompt": "a", "max_tokens": 2}, {"role": "tool", "tool_call_id": "1", "content": "x"}
    path, build, status = rng.choice(
        [
            ("/v1/completions", lambda: small | {"n": 128, "logit_bias": dict.fromkeys(range(256), 1)}, 200),
            ("/v1/completions", lambda: small | {"n": 8, "stop": ["a" * 1000 + str(n) for n in range(256)]}, 200),
            ("/v1/completions", lambda: small | {"prompt": [[5] * 131_000] * 8, "n": 128}, 400),
            ("/v1/chat/completions", lambda: {"messages": [tool] * 8000}, 400),
            ("/tokenize", lambda: {"prompt": "a1" * (1 << 21)}, 400),
        ]
    )
    reply = server.fetch(path, build(), headers)
    assert reply.status in (status, 429), (path, reply.status, reply.body[:300])


@contextlib.contextmanager
def idle_connections(server, count):
    """They send nothing, half a header or half a body. By the end of the block the server must have closed them."""
    with contextlib.ExitStack() as stack:
        connections = [
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60)) for _ in range(count)
        ]
        for number, connection in enumerate(connections):
            connection.sendall(HALF_REQUESTS[number % len(HALF_REQUESTS)])
        yield
        for connection in connections:
            with contextlib.suppress(ConnectionResetError):
                while connection.recv(1 << 16):  # times out if it is still open
                    pass
