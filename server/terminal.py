"""`octavo generate` and `octavo chat`."""

import asyncio
import contextlib
import json
import re
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from typing import Annotated, Any

from pydantic import ValidationError
from typer import Argument, Option

from ..configs.errors import OctavoError
from ..configs.settings import EngineSettings
from ..engine.process import EngineProcess
from .params import SamplingParams, request_error
from .serve import hide_torch

MaxTokens = Annotated[int | None, Option(min=1, help="The most tokens to generate.")]
Temperature = Annotated[float | None, Option(min=0, max=2, help="0 is greedy. By default, the model's.")]


def generate(
    settings: EngineSettings,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue; - reads standard input.")],
    as_chat: Annotated[bool, Option("--chat", help="Send PROMPT as a user's message.")] = False,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = None,
    top_p: Annotated[float | None, Option(min=0, max=1, help="By default, the model's.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. Repeatable.")] = None,
) -> None:
    try:
        params = SamplingParams(max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed, stop=stop or [])
        prompt = sys.stdin.read() if prompt == "-" else prompt
        prompt.encode()
    except ValidationError as error:
        raise request_error(error) from None
    except UnicodeError:
        raise OctavoError("The prompt is not valid UTF-8.") from None
    with contextlib.closing(EngineProcess(settings)) as engine:
        hide_torch()
        # Imported only now, while the engine loads.
        from .dispatcher import Dispatcher
        from .prompts import Prompter
        from .protocol import Conversation, Message

        async def stream(dispatcher: Dispatcher) -> None:
            await dispatcher.start()
            prompter, asked = (dispatcher.prompter, Conversation(messages=[Message(role="user", content=prompt)]))
            job = prompter.chat(asked, params) if as_chat else prompter.completion(prompt, params)
            with dispatcher.generate([job], stream=True) as generation:
                while not generation.done:
                    for delta in await generation.read():
                        _show(delta.parts.reasoning, delta.parts.content)
            print()

        asyncio.run(stream(Dispatcher(engine, Prompter(settings), settings.model)))


def chat(
    url: Annotated[str, Option(help="The server.")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, Option(envvar="OCTAVO_API_KEY", help="The server's key.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
) -> None:
    """Chat with a running server. Ctrl-C stops a reply, /clear starts again, and Ctrl-D leaves."""
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") + "/v1"
    key = (api_key or "").split(",")[0].strip()
    model = json.loads(b"".join(_lines(f"{url}/models", key)))["data"][0]["id"]
    options = {"model": model, "max_tokens": max_tokens, "temperature": temperature, "stream": True}
    messages = start = [{"role": "system", "content": system}] if system else []
    if sys.stdin.isatty():
        import readline  # noqa: F401 - importing it gives input() line editing

        _show("", f"Chatting with {model}.\n")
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
                    _show(delta.get("reasoning_content") or "", delta.get("content") or "")
                    reply += delta.get("content") or ""
            messages = [*asked, {"role": "assistant", "content": reply}]
            print()
        except OctavoError as error:
            if not sys.stdin.isatty():
                raise
            _show(f"{error}\n", "")


def _lines(url: str, key: str, body: dict[str, Any] | None = None) -> Iterator[bytes]:
    headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
    try:
        request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers)
        with urllib.request.urlopen(request) as response:
            yield from response
    except urllib.error.HTTPError as error:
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


def _show(aside: str, text: str) -> None:
    """A model's text stays text: a terminal gets none of its control characters."""
    for stream, part in ((sys.stderr, aside), (sys.stdout, text)):
        stream.write(re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", part) if stream.isatty() else part)
        stream.flush()
