"""Takes requests in, each within its key's share of connections, body bytes, threads, the queue and memory."""

import contextlib
from collections.abc import Callable
from typing import Any

from starlette.requests import ClientDisconnect, Request

from ..configs.server import ServerSettings
from .bodies import SMALL_BYTES, Bodies
from .connections import Connections
from .json_text import parse_body
from .notices import Notices
from .shares import Shares
from .threads import Result, Threads

MAX_HELD_BYTES = 1 << 30


class Intake:
    """What a request takes here, it holds until its response has been sent."""

    def __init__(self, settings: ServerSettings) -> None:
        self.notices = Notices()
        self.connections = Connections(settings, self.notices)
        self.threads = Threads()
        self.sequences = Shares(settings.max_queued_seqs)  # and the engine's slots, once it has loaded
        self._bodies = Bodies(settings.read_timeout, self.notices)
        self._memory = Shares(MAX_HELD_BYTES, "The prompts and responses of open requests fill their memory.")

    async def read(self, request: Request, work: Callable[[Any], Result], is_slow: Callable[[Any], bool]) -> Result:
        """`work` takes the parsed body, in a thread if that is large or `is_slow`."""
        tenant, transport = request.state.tenant, request.scope["extensions"]["connection"]["transport"]

        def check_wanted() -> None:
            if transport.is_closing():
                raise ClientDisconnect
            self._memory.check(tenant, 1)

        self.connections.assign(transport, tenant)
        async with self._bodies.receive(request, tenant) as body:
            _held(request).enter_context(self.connections.serving(transport, tenant))
            if len(body) <= SMALL_BYTES and not is_slow(data := parse_body(body)):
                check_wanted()
                return work(data)
            return await self.threads.run(tenant, len(body), lambda: work(parse_body(body)), check_wanted)

    def admit(self, request: Request, sequences: int, size: int) -> None:
        """Takes places in the queue and `size` bytes, or raises a 429."""
        tenant = request.state.tenant
        self.sequences.check(tenant, sequences)
        self._memory.check(tenant, size)
        _held(request).enter_context(self.sequences.holding(tenant, sequences))
        self.count(request, size)

    def count(self, request: Request, size: int) -> None:
        """For bytes that exist already. They may get the key's later requests refused."""
        _held(request).enter_context(self._memory.holding(request.state.tenant, size))


def _held(request: Request) -> contextlib.ExitStack:
    return request.state.held
