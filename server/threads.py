"""Runs slow work on text off the event loop, in turns that are fair among the API keys."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from .shares import Shares

THREADS = 8
# Tokenizing takes up to 300 bytes for each byte, so turns go by size: four small ones, or a large and a small.
BYTES_AT_ONCE = 2 << 20
LEAST_BYTES = BYTES_AT_ONCE // 4

Result = TypeVar("Result")


class Threads:
    """A tenant's work starts in order, and never waits for the backlog of another."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(THREADS, "text")
        self._running = Shares(BYTES_AT_ONCE)
        self._waiting: dict[str, deque[tuple[int, asyncio.Future[None]]]] = {}

    async def run(
        self, tenant: str, size: int, work: Callable[[], Result], check: Callable[[], None] | None = None
    ) -> Result:
        """`size` is the bytes that `work` reads or writes. `check` may raise, if the work is no longer wanted."""
        loop, size = asyncio.get_running_loop(), min(max(size, LEAST_BYTES), BYTES_AT_ONCE - LEAST_BYTES)
        turn = loop.create_future()
        self._waiting.setdefault(tenant, deque()).append((size, turn))
        self._give_turns()
        try:
            await turn
            if check:
                check()
            return await loop.run_in_executor(self._pool, work)
        finally:
            if not turn.cancelled():
                self._running.add(tenant, -size)
            self._give_turns()

    def _give_turns(self) -> None:
        for tenant, queue in self._waiting.items():
            while queue and self._running.fits(tenant, queue[0][0]):
                size, turn = queue.popleft()
                if not turn.cancelled():
                    self._running.add(tenant, size)
                    turn.set_result(None)
