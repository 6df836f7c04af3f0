"""Writes deltas as OpenAI-style responses and stream events."""

import functools
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

from pydantic_core import to_json

from ..configs.errors import RequestError
from .generation import Delta, Generation, Scored, scored
from .prompts import Job
from .protocol import ChatRequest, GenerationRequest
from .tokenizer import Tokenizer, utf8_decoder

LOGPROB_FLOOR = -9999.0
INLINE_TOKENS = 256
MAX_ECHOED = 1 << 22
MAX_ECHOED_BYTES = 1 << 25
VALUE_BYTES = 32  # about what a token or an alternative takes in a response
QUIET_SECONDS = 2  # a tool call is held until it is whole, and proxies close a stream that stays silent


def encode(value: Any) -> bytes:
    """ASCII, because some clients split a stream's lines at U+2028."""
    return to_json(value, ensure_ascii=True)


def echoed_bytes(request: GenerationRequest, jobs: list[Job], tokenizer: Tokenizer) -> int:
    """About what the prompts take in the response. They are repeated for each choice and alternative, so a small
    request can ask for gigabytes, and is refused."""
    values = sum(_repeats(request, job) for job in jobs) * request.n * (1 + (request.prompt_logprobs or 0))
    if values > MAX_ECHOED:
        raise RequestError(f"The response would repeat prompt tokens more than {MAX_ECHOED} times.", "n")
    text = sum(tokenizer.text_bytes(job.ids) for job in jobs) * request.n if request.echo else 0
    if text > MAX_ECHOED_BYTES:
        raise RequestError(f"The response would repeat more than {MAX_ECHOED_BYTES >> 20} MiB of prompts.", "n")
    return values * VALUE_BYTES + text


def _repeats(request: GenerationRequest, job: Job) -> int:
    return len(job.ids) if request.echo or request.return_token_ids else 0


class Writer:
    """One request's response. `in_thread` takes a size in bytes, and the work that writes them."""

    def __init__(
        self,
        request: GenerationRequest,
        tokenizer: Tokenizer,
        model: str,
        request_id: str,
        in_thread: Callable[[int, Callable[[], bytes]], Awaitable[bytes]],
    ) -> None:
        self._request, self._tokenizer, self._in_thread = request, tokenizer, in_thread
        self._chat = isinstance(request, ChatRequest)
        self._choice = self._chat_choice if self._chat else self._text_choice
        self._every_token = request.logprobs is not None or request.return_token_ids
        self._last_event_at = time.monotonic()
        self._echoed: dict[int, int] = {}  # characters, by choice
        kind = "chat.completion" + ".chunk" * request.stream if self._chat else "text_completion"
        id = f"{'chatcmpl' if self._chat else 'cmpl'}-{request_id}"
        fixed = {"id": id, "object": kind, "created": int(time.time()), "model": model}
        self._head = encode(fixed)[:-1] + b',"choices":['
        self._event_head = b"data: " + self._head
        self._event_tail = b'],"usage":null}\n\n' if request.stream_options.include_usage else b"]}\n\n"

    async def next(self, generation: Generation) -> bytes:
        """The next events, or the whole body. Logprobs can run to megabytes, which a thread then writes."""
        deltas = await generation.read()
        write = self._stream_events if self._request.stream else functools.partial(self._body, generation)
        if self._every_token or self._request.echo:
            tokens = sum(len(delta.ids) + delta.first * _repeats(self._request, delta.choice.job) for delta in deltas)
            if tokens > INLINE_TOKENS:
                size = tokens * (1 + (self._request.logprobs or 0)) * VALUE_BYTES
                return await self._in_thread(size, lambda: write(deltas))
        return write(deltas)

    def opening(self) -> bytes:
        """The OpenAI SDK needs every choice's role, in order, before any content."""
        roles = ({"index": index, "delta": {"role": "assistant", "content": ""}} for index in range(self._request.n))
        return self._events(role | {"logprobs": None, "finish_reason": None} for role in roles if self._chat)

    def closing(self, generation: Generation) -> bytes:
        usage = b'%s],"usage":%s}\n\n' % (self._event_head, _usage(generation))
        return usage * self._request.stream_options.include_usage + b"data: [DONE]\n\n"

    def _body(self, generation: Generation, deltas: list[Delta]) -> bytes:
        choices = b",".join(encode(self._choice(delta)) for delta in deltas)
        return b'%s%s],"usage":%s}' % (self._head, choices, _usage(generation))

    def _stream_events(self, deltas: list[Delta]) -> bytes:
        now = time.monotonic()
        even_empty = self._every_token or now > self._last_event_at + QUIET_SECONDS
        events = self._events(
            self._choice(delta)
            for delta in deltas
            if any(delta.parts) or delta.finish_reason or even_empty or (delta.first and self._request.echo)
        )
        self._last_event_at = now if events else self._last_event_at
        return events

    def _events(self, choices: Iterable[dict[str, Any]]) -> bytes:
        return b"".join([self._event_head + encode(choice) + self._event_tail for choice in choices])

    def _common(self, delta: Delta, fields: dict[str, Any]) -> dict[str, Any]:
        choice = {"index": delta.choice.index, **fields, "finish_reason": delta.finish_reason}
        if self._request.return_token_ids:
            choice["token_ids"] = delta.ids
            choice["prompt_token_ids"] = list(delta.choice.job.ids) if delta.first else None
        return choice

    def _chat_choice(self, delta: Delta) -> dict[str, Any]:
        reasoning, content, calls = delta.parts
        stream = self._request.stream
        if stream:
            message: dict[str, Any] = {"content": content} if content else {}
        else:
            message = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [
                {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
                | ({"index": index} if stream else {})
                for index, call in enumerate(calls)
            ]
        logprobs = None
        if self._request.logprobs is not None:
            entries = (  # `encode` takes them one at a time: all at once would take ten times their JSON
                self._chat_entry(id, logprob) | {"top_logprobs": [self._chat_entry(*other) for other in top]}
                for id, logprob, top in scored(delta.ids, delta.logprobs)
            )
            logprobs = {"content": entries, "refusal": None}
        return self._common(delta, {"delta" if stream else "message": message, "logprobs": logprobs})

    def _chat_entry(self, id: int, logprob: float) -> dict[str, Any]:
        token, piece = self._tokenizer.label(id), self._tokenizer.piece(id)
        return {"token": token, "logprob": max(LOGPROB_FLOOR, logprob), "bytes": list(piece)}

    def _text_choice(self, delta: Delta) -> dict[str, Any]:
        choice, text = delta.choice, delta.parts.content
        echo = self._request.echo and delta.first
        echoed, offsets = self._echo(choice.job) if echo else ("", [])
        if self._request.logprobs is None:
            return self._common(delta, {"text": echoed + text, "logprobs": None})
        ids = list(choice.job.ids) if echo else []

        def column(value: Callable[[Scored], Any]) -> Iterator[Any]:
            yield from [None] * echo
            prompt = scored(ids[1:], choice.prompt.logprobs if echo else [])
            yield from map(value, itertools.chain(prompt, scored(delta.ids, delta.logprobs)))

        start = self._echoed.setdefault(choice.index, len(echoed))
        logprobs = {
            "tokens": list(map(self._tokenizer.label, ids + delta.ids)),
            "token_logprobs": column(lambda token: max(LOGPROB_FLOOR, token.logprob)),
            "top_logprobs": column(self._alternatives),
            "text_offset": offsets + [start + offset for offset in delta.offsets],
        }
        return self._common(delta, {"text": echoed + text, "logprobs": logprobs})

    def _alternatives(self, token: Scored) -> dict[str, float]:
        named: dict[str, float] = {}
        for id, logprob in (*token.top, (token.id, token.logprob)):
            named.setdefault(self._tokenizer.label(id), max(LOGPROB_FLOOR, logprob))
        return named

    def _echo(self, job: Job) -> tuple[str, list[int]]:
        """The prompt's text, and where each token starts in it."""
        decoder, pieces, offsets, length = utf8_decoder(), [], [], 0
        for id in job.ids:
            offsets.append(length)
            pieces.append(decoder.decode(self._tokenizer.piece(id)))
            length += len(pieces[-1])
        if job.text is None:
            return "".join(pieces), offsets
        added = max(0, length - len(job.text))  # BOS, and SentencePiece's first space
        return job.text, [max(0, offset - added) for offset in offsets]


def _usage(generation: Generation) -> bytes:
    prompt = sum(len(prompt.job.ids) for prompt in generation.prompts)
    cached = sum(prompt.cached_tokens for prompt in generation.prompts)
    output = sum(choice.count for choice in generation.choices)
    counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    return encode(counts | {"prompt_tokens_details": {"cached_tokens": cached}})
