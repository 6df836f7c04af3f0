"""How many tokens the HTTP process streams on one core: `python benchmarks/http_streams.py`.

The engine is a stand-in that gives every stream one token of English a step, at a set pace. The tokenizer,
the pipe and the sockets are real. The server's process has one core, and the engine and the reader another.
"""

import argparse
import asyncio
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import fields
from typing import Any

import psutil
import uvloop
from octavo import cli
from octavo.engine import process
from octavo.engine.child import host
from octavo.engine.messages import EngineInfo, Finish, Outputs, Request, Stats

PROMPT = "The quick brown fox, having read 42 naïve books, jumps over the lazy dog. "


class PacedEngine:
    """Repeats each prompt. A request's salt is the seconds between steps."""

    def __init__(self, _: object) -> None:
        self.info = EngineInfo("none", "none", "float32", "float32", 1 << 20, 1 << 16, 4096, 4096, 0, 1, 1, 0, 1, False)
        self._counts: dict[int, int] = {}
        self._requests: dict[int, Request] = {}
        self._due = self._interval = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def submit(self, request: Request) -> None:
        self._requests[request.id], self._counts[request.id] = request, 0
        self._interval = float(request.salt)

    def step(self) -> Outputs:
        time.sleep(max(0, self._due - time.monotonic()))
        self._due = max(self._due + self._interval, time.monotonic())
        outputs = Outputs()
        for id, request in list(self._requests.items()):
            count = self._counts[id] = self._counts[id] + 1
            outputs.tokens[id] = [request.prompt[count % len(request.prompt)]]
            if count == request.sampling.max_tokens:
                outputs.finished[id] = Finish("length")
                del self._requests[id]
        return outputs

    def prepare(self) -> bool:
        return False

    def stats(self) -> Stats:
        return Stats(*[0] * len(fields(Stats)))


async def read_stream(port: int, body: bytes) -> int:
    """Returns the number of events with content."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 26)
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n")
    writer.write(b"content-length: %d\r\n\r\n%s" % (len(body), body))
    response = await reader.read()
    writer.close()
    assert b"data: [DONE]" in response, response[:500]
    return response.count(b'"delta":{"content"')


async def measure(server: psutil.Process, port: int, streams: int, tokens: int, pace: float) -> dict[str, Any]:
    request = {"messages": [{"role": "user", "content": PROMPT * 8}], "max_tokens": tokens, "stream": True}
    body = json.dumps(request | {"cache_salt": str(streams / pace)}).encode()
    started, busy = time.perf_counter(), sum(server.cpu_times()[:2])
    events = sum(await asyncio.gather(*(read_stream(port, body) for _ in range(streams))))
    seconds, busy = time.perf_counter() - started, sum(server.cpu_times()[:2]) - busy
    return {
        "offered_tokens_per_second": pace,
        "tokens_per_second": round(streams * tokens / seconds),
        "core_share": round(busy / seconds, 2),
        "cpu_microseconds_per_token": round(1e6 * busy / (streams * tokens), 1),
        "events_per_token": round(events / (streams * tokens), 2),  # below 1 when the server falls behind
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=400, help="in each stream")
    parser.add_argument("--pace", type=int, nargs="+", default=[20_000, 40_000, 60_000], help="tokens a second")
    options = parser.parse_args()

    cores = sorted(os.sched_getaffinity(0))
    command = [sys.executable, __file__, "serve", options.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            log = ""
            while not (found := re.search(r"Serving on .*:(\d+)", log)):
                log += child.stderr.readline() or sys.exit(log)
            server = psutil.Process(child.pid)
            for thread in server.threads():
                os.sched_setaffinity(thread.id, cores[:1])
            for other in (psutil.Process(), *server.children()):
                other.cpu_affinity(cores[-1:])
            for pace in options.pace:
                print(json.dumps(uvloop.run(measure(server, int(found[1]), options.streams, options.tokens, pace))))
        finally:
            child.terminate()


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        process.COMMAND = [sys.executable, __file__, "engine"]
        cli.main()
    elif sys.argv[1:2] == ["engine"]:
        del sys.argv[1]
        host(PacedEngine)
    else:
        main()
