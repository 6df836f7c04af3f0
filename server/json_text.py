"""Parses a client's JSON, once counting has shown that it is cheap to."""

from typing import Any

from pydantic_core import from_json

from ..configs.errors import RequestError

MAX_CONTAINERS = 1 << 17
MAX_STRINGS = 1 << 19
MAX_VALUES = 1 << 22


def parse_body(body: bytes | bytearray) -> Any:
    body = body.removeprefix(b"\xef\xbb\xbf")
    if len(body) > MAX_CONTAINERS and _excess(body.count(b'"'), body):  # what is inside strings does not count
        unescaped = bytes(body).replace(b"\\\\", b"").replace(b'\\"', b"")
        quotes = unescaped.count(b'"')
        if excess := _excess(quotes, b"") or _excess(quotes, b"".join(unescaped.split(b'"')[::2])):
            raise RequestError(f"The body has more than {excess}.")
    try:
        return from_json(body)  # it refuses nesting past 200 levels
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None


def _excess(quotes: int, structure: bytes | bytearray) -> str | None:
    """The parser holds the GIL, and each of these costs it tens of bytes and up to a microsecond."""
    if quotes > 2 * MAX_STRINGS:
        return f"{MAX_STRINGS} strings"
    if structure.count(b"{") + structure.count(b"[") > MAX_CONTAINERS:
        return f"{MAX_CONTAINERS} objects and arrays"
    return f"{MAX_VALUES} values" if structure.count(b",") >= MAX_VALUES else None
