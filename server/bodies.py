"""Reads a request's JSON within limits, and keeps a large one off the event loop."""

import asyncio
import re
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic_core import from_json
from starlette.requests import Request

from ..configs.errors import RequestError, ServerError

MAX_BODY_BYTES = 16 << 20
MAX_CONTAINERS = 1 << 17
INLINE_BYTES = 8 << 10  # a larger body is parsed and tokenized in a thread

Result = TypeVar("Result")


async def read_body(request: Request, work: Callable[[Any], Result]) -> Result:
    """`work` takes the parsed body."""
    declared, body = int(request.headers.get("content-length", 0)), bytearray()
    async for chunk in request.stream():
        body += chunk
        if max(declared, len(body)) > MAX_BODY_BYTES:
            raise ServerError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", 413)

    if len(body) <= INLINE_BYTES:
        return work(_parse(body))
    return await asyncio.to_thread(lambda: work(_parse(body)))


def _parse(body: bytearray) -> Any:
    def crowded(text: bytes | bytearray) -> bool:
        return text.count(b"{") + text.count(b"[") > MAX_CONTAINERS

    # The parser holds the GIL, and containers are what it is slow to make. Brackets in strings do not count.
    if crowded(body) and crowded(re.sub(rb'"(?:[^"\\]++|\\.)*+"?', b"", body)):
        raise RequestError(f"The body has more than {MAX_CONTAINERS} objects and arrays.")
    try:
        return from_json(body.removeprefix(b"\xef\xbb\xbf"))  # it refuses nesting past 200 levels
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
