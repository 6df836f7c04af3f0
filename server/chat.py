"""`octavo chat`: a terminal client of a running server."""

import contextlib
import json
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from typing import Annotated, Any

from typer import Option

from ..configs.errors import OctavoError
from .terminal import Temperature, read_input_as_text, server_root, show


def chat(
    url: Annotated[str, Option(help="The server.")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, Option(envvar="OCTAVO_API_KEY", help="The server's key.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The most tokens in a reply.")] = None,
    temperature: Temperature = None,
) -> None:
    """Chat with a running server. Ctrl-C stops a reply, /clear starts again, and Ctrl-D leaves."""
    url = f"{server_root(url)}/v1"
    key = (api_key or "").split(",")[0].strip()
    try:
        model = json.loads(b"".join(_lines(f"{url}/models", key)))["data"][0]["id"]
    except (ValueError, LookupError, TypeError):
        raise OctavoError(f"{url}/models lists no model. Is that an OpenAI-style server?") from None
    options = {"model": model, "max_tokens": max_tokens, "temperature": temperature, "stream": True}
    messages = start = [{"role": "system", "content": system}] if system else []
    if sys.stdin.isatty():
        import readline  # noqa: F401 - importing it gives input() line editing

        show("", f"Chatting with {model}.\n")
    else:
        read_input_as_text()
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line in ("", "/clear"):
            messages = start if line else messages
            continue
        asked, reply = [*messages, {"role": "user", "content": line}], ""
        try:
            with contextlib.suppress(KeyboardInterrupt):
                for delta in _deltas(_lines(f"{url}/chat/completions", key, options | {"messages": asked})):
                    show(delta.get("reasoning_content") or "", delta.get("content") or "")
                    reply += delta.get("content") or ""
            messages = [*asked, {"role": "assistant", "content": reply}]
            print()
        except OctavoError as error:
            if not sys.stdin.isatty():
                raise
            show(f"{error}\n", "")


def _lines(url: str, key: str, body: dict[str, Any] | None = None) -> Iterator[bytes]:
    headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
    try:
        request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers)
        with urllib.request.urlopen(request) as response:
            yield from response
    except urllib.error.HTTPError as error:
        if error.code == 401:
            raise OctavoError(f"{url} needs a valid key. Give it as --api-key or OCTAVO_API_KEY.") from None
        with contextlib.suppress(ValueError, LookupError, TypeError):
            raise OctavoError(json.load(error)["error"]["message"]) from None
        raise OctavoError(f"{url} answered {error.code}.") from None
    except (OSError, HTTPException) as error:
        raise OctavoError(f"Cannot reach {url}: {getattr(error, 'reason', error)}. Is the server running?") from None


def _deltas(lines: Iterator[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        if line.startswith(b"data: {"):
            if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                raise OctavoError(event["error"]["message"])
            yield from (choice["delta"] for choice in event["choices"])
