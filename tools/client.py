"""An HTTP client that only stamps what arrives. Parsing waits until the clock has stopped."""

import asyncio
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

import httptools

from ..configs.errors import OctavoError


class Exchange(asyncio.Protocol):
    """One request on a connection of its own, which the server closes after its answer."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.sent = time.perf_counter()
        self.pieces: list[tuple[float, bytes]] = []
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.pieces.append((time.perf_counter(), data))

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def body(self) -> list[tuple[float, bytes]]:
        """The body's pieces with their arrival times. Raises unless the status is 200."""
        pieces: list[tuple[float, bytes]] = []
        arrived = 0.0
        callbacks: Any = SimpleNamespace(on_body=lambda piece: pieces.append((arrived, piece)))
        parser = httptools.HttpResponseParser(callbacks)
        try:
            for arrived, data in self.pieces:  # noqa: B007
                parser.feed_data(data)
        except httptools.HttpParserError:
            raise OctavoError(f"{self.url} did not answer in HTTP.") from None
        if not self.pieces:
            raise OctavoError(f"{self.url} closed the connection without an answer.")
        if (status := parser.get_status_code()) != 200:
            text = b"".join(piece for _, piece in pieces).decode(errors="replace")
            raise OctavoError(f"{self.url} answered {status}: {' '.join(text.split())[:400]}")
        return pieces

    def json(self) -> dict[str, Any]:
        return self._parse(b"".join(piece for _, piece in self.body()))

    def events(self) -> Iterator[tuple[float, dict[str, Any]]]:
        """Each server-sent event, with the time when its last byte came."""
        rest = b""
        for arrived, piece in self.body():
            *lines, rest = (rest + piece).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    yield arrived, self._parse(data)

    def _parse(self, data: bytes) -> dict[str, Any]:
        try:
            content = dict(json.loads(data))
        except (ValueError, TypeError):
            raise OctavoError(f"{self.url} did not answer with a JSON object.") from None
        if content.get("error"):
            raise OctavoError(f"{self.url} reported an error: {content['error']}")
        return content


@dataclass(frozen=True)
class Client:
    url: str  # without /v1
    api_key: str | None
    timeout: float

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise OctavoError(f"{self.url!r} is not a URL such as http://127.0.0.1:8000.")
        if self.api_key and not self.api_key.isprintable():
            raise OctavoError("The API key holds a control character.")

    async def send(self, path: str, body: bytes = b"") -> Exchange:
        """A POST if there is a body, or else a GET."""
        parts = urlsplit(self.url)
        head = [
            f"{'POST' if body else 'GET'} {parts.path}{path} HTTP/1.1",
            f"Host: {parts.netloc}",
            "Connection: close",
            "Content-Type: application/json",
            f"Content-Length: {len(body)}",
            *([f"Authorization: Bearer {self.api_key}"] if self.api_key else []),
        ]
        secure = parts.scheme == "https"
        exchange = Exchange(self.url + path)
        try:
            async with asyncio.timeout(self.timeout):
                transport, _ = await asyncio.get_running_loop().create_connection(
                    lambda: exchange, parts.hostname or "", parts.port or (443 if secure else 80), ssl=secure
                )
                try:
                    transport.write("\r\n".join([*head, "", ""]).encode() + body)
                    await exchange.closed.wait()
                finally:
                    transport.abort()
        except TimeoutError:
            raise OctavoError(f"{exchange.url} took more than --timeout, {self.timeout:g} s.") from None
        except OSError as error:
            raise OctavoError(f"Cannot reach {self.url}: {error}") from None
        return exchange
