"""Mends two gaps in uvicorn's fast HTTP parser: unbounded headers, and offers of HTTP/2."""

import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    _head_bytes: int | None = 0  # None inside a body

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            if self._head_bytes > MAX_HEAD_BYTES:
                return self.send_400_response("The headers are too large.")
            # Java's client offers HTTP/2 by default, and the parser drops the body of such a request.
            head, blank, body = data.partition(b"\r\n\r\n")
            data = re.sub(rb"(?i)\r\nupgrade: *h2c", b"", head) + blank + body
            self._head_bytes += len(head)
        return super().data_received(data)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()
