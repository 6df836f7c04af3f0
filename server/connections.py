"""Bounds the number of connections, so that those which only wait cannot keep out one that has a request."""

import asyncio
import contextlib
import resource
from collections import OrderedDict, defaultdict
from collections.abc import Iterator

from ..configs.server import ServerSettings
from .notices import Notices
from .shares import Shares

LEAST_WANTED = 8192
OTHER_FILES = 64  # pipes, the loop's own, and connections that are being closed


def _limit(settings: ServerSettings) -> int:
    wanted = max(LEAST_WANTED, 2 * (settings.max_queued_seqs + (settings.max_num_seqs or 0)))
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return wanted if files == resource.RLIM_INFINITY else min(wanted, max(files - OTHER_FILES, files // 2))


class Connections:
    """At the limit, a new connection replaces one that is not being served: the longest silent of the tenant that has
    the most such. Until a connection posts with a valid key, its tenant is None."""

    def __init__(self, settings: ServerSettings, notices: Notices) -> None:
        self._limit, self._notices = _limit(settings), notices
        self._tenants: dict[asyncio.Transport, str | None] = {}
        self._unserved: defaultdict[str | None, OrderedDict[asyncio.Transport, None]] = defaultdict(OrderedDict)
        self._most_served = self._limit * 15 // 16  # the other places are for new connections to take
        shared = self._most_served * 2 // 3 if len(settings.api_key) > 1 else self._most_served  # see `Shares`
        self._kept_for_idle_keys = min(max(0, len(settings.api_key) - 1), self._most_served // 8)
        self._served = Shares(shared, "Too many requests are open.")

    def add(self, transport: asyncio.Transport) -> None:
        self._tenants[transport] = self._unserved[None][transport] = None
        if len(self._tenants) > self._limit:
            replaced = next(iter(max(self._unserved.values(), key=len)))
            self.remove(replaced)
            replaced.abort()
            self._notices.note(f"Closed a silent connection for a new one: {self._limit:,} is the most.")

    def remove(self, transport: asyncio.Transport) -> None:
        self._unserved[self._tenants.pop(transport, None)].pop(transport, None)

    def assign(self, transport: asyncio.Transport, tenant: str | None) -> None:
        if transport in self._tenants:
            self.remove(transport)
            self._tenants[transport], self._unserved[tenant][transport] = tenant, None

    def heard(self, transport: asyncio.Transport) -> None:
        if transport in (unserved := self._unserved[self._tenants.get(transport)]):
            unserved.move_to_end(transport)

    @contextlib.contextmanager
    def serving(self, transport: asyncio.Transport, tenant: str) -> Iterator[None]:
        """Keeps the connection from being replaced, or raises a 429."""
        most = self._most_served - self._kept_for_idle_keys * self._served.holds_any(tenant)
        if self._served.total >= most or not self._served.fits(tenant, 1):
            raise self._served.refusal()
        self._unserved[tenant].pop(transport, None)
        try:
            with self._served.holding(tenant, 1):
                yield
        finally:
            self.assign(transport, tenant)
