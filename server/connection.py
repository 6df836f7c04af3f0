"""Mends the gaps in uvicorn's fast HTTP protocol: it has no deadline or bound for a request's head, no bound on
pipelined requests, and it mistakes an offer of HTTP/2."""

import asyncio
import re
from collections import deque
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from .connections import Connections
from .notices import Notices

MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256
MAX_PIPELINED = 32


class Connection(HttpToolsProtocol):
    """While no request is open, the client has `read_timeout` to finish a head, from connecting or from its first
    byte after a response. A request's body has its deadline in `bodies.py`."""

    def __init__(self, connections: Connections, notices: Notices, read_timeout: float, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._connections, self._notices, self._read_timeout = connections, notices, read_timeout
        self._deadline: asyncio.TimerHandle | None = None
        self._open: deque[RequestResponseCycle] = deque()  # requests that are not yet answered, oldest first
        self._in_body = False
        self._head_bytes = 0  # of the URL, headers and trailers that the parser has given
        self._pending_bytes = 0  # since it last gave a head or body, so no less than it holds back
        self._excess = ""

    def connection_made(self, transport: asyncio.Transport) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        super().connection_made(transport)
        self._close_in(self._read_timeout)
        self._connections.add(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_requests()
        self._close_in(None)
        self._connections.remove(self.transport)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._connections.heard(self.transport)
        if not self._in_body:
            # Java's client offers HTTP/2 by default, and the parser drops the body of such a request.
            head, blank, body = data.partition(b"\r\n\r\n")
            data = re.sub(rb"(?i)\r\nupgrade: *h2c", b"", head) + blank + body
        self._pending_bytes += len(data)
        super().data_received(data)
        if self.transport.is_closing():
            return
        if self._pending_bytes > MAX_HEAD_BYTES:
            self.send_400_response("The headers are too large.")
        elif not (self._open or self._deadline):
            self._close_in(self._read_timeout)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0
        if len(self._open) >= MAX_PIPELINED:
            self._stop_parsing(f"More than {MAX_PIPELINED} requests are pipelined.")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value)
        if self._head_bytes + len(self.url) > MAX_HEAD_BYTES or len(self.headers) >= MAX_HEADERS:
            self._stop_parsing("The headers are too large.")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._in_body, self._pending_bytes = True, 0
        self.scope["extensions"] = {"connection": {"transport": self.transport}}
        super().on_headers_complete()
        self._open.append(self.cycle)
        self._close_in(None)

    def on_body(self, body: bytes) -> None:
        self._pending_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_body, self._pending_bytes = False, 0
        super().on_message_complete()
        if not self._open:  # the rest of a refused body has come
            self._close_in(self.timeout_keep_alive, late=False)

    def on_response_complete(self) -> None:
        if self._open:
            self._open.popleft()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._end_requests()
        super().send_400_response(self._excess or msg)

    def _end_requests(self) -> None:
        for cycle in self._open:  # uvicorn tells only the last, and only once the socket has closed
            cycle.disconnected = True
            cycle.message_event.set()

    def _stop_parsing(self, excess: str) -> None:
        """uvicorn answers any error in a callback with a 400."""
        self._excess = excess
        raise ValueError(excess)

    def _close_in(self, seconds: float | None, late: bool = True) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None if seconds is None else self.loop.call_later(seconds, self._close, late)

    def _close(self, late: bool) -> None:
        if late and not self.transport.is_closing():
            self._notices.note("Closed a connection that sent no whole request in time (--read-timeout).")
        self.transport.close()
