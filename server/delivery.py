"""Sends a generation to its client, whole or as server-sent events, and ends it if the client leaves."""

import asyncio
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..configs.errors import OctavoError
from .dispatcher import Dispatcher
from .failures import error_response, hang_up
from .generation import Generation
from .prompts import Job
from .responses import Writer

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
BUFFERED_BYTES = 64 << 10  # what a connection may keep of a response once its request has ended


class Whole(Response):
    """JSON. A large one's request stays open, and `count` is told its size, until the client has taken it."""

    def __init__(self, body: bytes, count: Callable[[int], None]) -> None:
        super().__init__(body, media_type="application/json")
        self._count = count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await _send_last(bytes(self.body), send, self._count)


async def _send_last(body: bytes, send: Send, count: Callable[[int], None]) -> None:
    if len(body) > BUFFERED_BYTES:
        count(len(body))
        await send({"type": "http.response.body", "body": body, "more_body": True})
        body = b""  # sending this waits until the rest has gone
    await send({"type": "http.response.body", "body": body})


class Delivery(Response):
    """Generates while it responds. The status waits for the first output, so an early failure gets its own."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        jobs: list[Job],
        stream: bool,
        arrival: float,
        writer: Writer,
        count: Callable[[int], None],
    ) -> None:
        super().__init__()
        self._dispatcher, self._jobs, self._writer = dispatcher, jobs, writer
        self._stream, self._arrival, self._count = stream, arrival, count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tenant = scope["state"]["tenant"]
        with self._dispatcher.generate(self._jobs, self._stream, tenant, self._arrival) as generation:
            watch = asyncio.create_task(self._abort_on_hang_up(receive, generation))
            try:
                if self._stream:
                    await self._send_events(generation, send)
                else:
                    generation.bound_unstreamed()
                    await Whole(await self._writer.next(generation), self._count)(scope, receive, send)
            finally:
                watch.cancel()

    async def _abort_on_hang_up(self, receive: Receive, generation: Generation) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._dispatcher.abort(generation, hang_up())

    async def _send_events(self, generation: Generation, send: Send) -> None:
        writer = self._writer
        events = writer.opening() + await writer.next(generation)
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            while not generation.done:
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                events = await writer.next(generation)
            events += writer.closing(generation)
        except OctavoError as error:
            events = b"data: %s\n\ndata: [DONE]\n\n" % error_response(error).body
        await _send_last(events, send, self._count)
