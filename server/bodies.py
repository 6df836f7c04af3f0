"""Receives requests' bodies, within a deadline and a bound on the bytes of all of them."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from starlette.requests import Request

from ..configs.errors import ServerError
from .notices import Notices
from .shares import Shares

MAX_BODY_BYTES = 16 << 20
MAX_TOTAL_BYTES = 256 << 20
SMALL_BYTES = 8 << 10  # such a body is not counted, since the bound on connections covers it
LEAST_BYTES_A_SECOND = 512


@dataclass(eq=False, slots=True)
class _Upload:
    tenant: str
    started: float
    timeout: asyncio.Timeout
    body: bytearray = field(default_factory=bytearray)
    counted: int = 0
    dropped: bool = False


class Bodies:
    """A body may fall `read_timeout` behind the least rate, and gains nothing by having been quick."""

    def __init__(self, read_timeout: float, notices: Notices) -> None:
        self._read_timeout, self._notices = read_timeout, notices
        self._bytes = Shares(MAX_TOTAL_BYTES, "Too many large bodies are arriving.")
        self._unfinished: defaultdict[str, set[_Upload]] = defaultdict(set)  # those that are counted

    @contextlib.asynccontextmanager
    async def receive(self, request: Request, tenant: str) -> AsyncIterator[bytearray]:
        """The body is counted, and holds its bytes, until the block ends."""
        now = asyncio.get_running_loop().time()
        upload = _Upload(tenant, now, asyncio.timeout_at(now + self._read_timeout))
        try:
            await self._fill(upload, request)
            yield upload.body
        finally:
            self._release(upload)

    async def _fill(self, upload: _Upload, request: Request) -> None:
        declared = float(request.headers.get("content-length", 0))  # int() refuses thousands of leading zeros
        try:
            async with upload.timeout:
                async for chunk in request.stream():
                    if max(declared, len(upload.body) + len(chunk)) > MAX_BODY_BYTES:
                        raise ServerError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", 413)
                    if chunk and not upload.dropped:
                        self._append(upload, chunk, more=len(upload.body) + len(chunk) != declared)
        except TimeoutError:
            if not upload.dropped:
                self._notices.note("Refused a body that arrived too slowly (--read-timeout).")
                raise ServerError("The body arrived too slowly.", 408) from None
        self._unfinished[upload.tenant].discard(upload)
        if upload.dropped:
            raise self._bytes.refusal()

    def _append(self, upload: _Upload, chunk: bytes, more: bool) -> None:
        now = asyncio.get_running_loop().time()
        upload.body += chunk
        if more and not upload.timeout.expired():
            earned = (upload.timeout.when() or now) + len(chunk) / LEAST_BYTES_A_SECOND
            upload.timeout.reschedule(min(earned, now + self._read_timeout))
        if len(upload.body) <= SMALL_BYTES:
            return
        unfinished, gained = self._unfinished[upload.tenant], len(upload.body) - upload.counted
        unfinished.add(upload)
        while not (upload.dropped or self._bytes.fits(upload.tenant, gained)):
            # Dropping the newcomer would let stalled bodies keep out everyone who has the same key, or none.
            self._drop(max(unfinished, key=lambda other: len(other.body) * (now - other.started)), now)
        if not upload.dropped:
            self._bytes.add(upload.tenant, gained)
            upload.counted += gained

    def _drop(self, upload: _Upload, now: float) -> None:
        self._notices.note(f"Refused an unfinished body: {MAX_TOTAL_BYTES >> 20} MiB of bodies are held.")
        self._release(upload)
        upload.dropped = True
        if not upload.timeout.expired():
            upload.timeout.reschedule(now)

    def _release(self, upload: _Upload) -> None:
        self._unfinished[upload.tenant].discard(upload)
        self._bytes.add(upload.tenant, -upload.counted)
        upload.counted = 0
        upload.body.clear()
