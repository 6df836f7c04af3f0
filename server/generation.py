"""A request in progress: its choices' tokens become text as they arrive, and wait for the caller."""

import asyncio
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..configs.errors import OctavoError, RequestError, ServerError
from ..engine.messages import Logprobs
from .markers import MarkerScanner
from .prompts import Job
from .reply import ReplyParser, ReplyParts
from .tokenizer import Tokenizer, utf8_decoder

MAX_UNREAD_TOKENS = 32768
MAX_UNSTREAMED_VALUES = 1 << 23
LOGPROB_VALUES = 8  # a token's own logprob takes the memory of this many tokens or alternatives


class Scored(NamedTuple):
    id: int
    logprob: float
    top: list[tuple[int, float]]  # likeliest first


def scored(ids: Sequence[int], chunks: Sequence[Logprobs]) -> Iterator[Scored]:
    """Logprobs stay in arrays until here. Those past `ids` belong to tokens after a stop string."""
    rows = (row for chunk in chunks for row in zip(*(array.tolist() for array in chunk), strict=True))
    for id, (chosen, top_ids, top) in zip(ids, rows, strict=False):
        yield Scored(id, chosen, list(zip(top_ids, top, strict=True)))


class Prompt:
    """What the choices of one job share. The engine reports it for choice 0."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.cached_tokens = 0
        self.logprobs: list[Logprobs] = []
        self.unscored = 0 if job.sampling.prompt_logprobs is None else len(job.ids) - 1


class Delta(NamedTuple):
    """What a choice has gained since it was last read."""

    choice: "Choice"
    first: bool
    parts: ReplyParts
    ids: list[int]
    logprobs: list[Logprobs]
    offsets: list[int]  # where each token starts in the choice's text, if logprobs are on
    finish_reason: str | None


class Choice:
    def __init__(self, generation: "Generation", prompt: Prompt, index: int, tokenizer: Tokenizer) -> None:
        self.generation, self.prompt, self.index = generation, prompt, index
        self.job = job = prompt.job
        self.number = index % job.params.n  # within its prompt
        self.id = -1  # the engine's
        self.count = 0
        self.last_token_at = 0.0
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None  # the request's own stop string or id that ended it
        self.logprobs: list[Logprobs] = []
        self._piece = tokenizer.piece
        self._decoder = utf8_decoder()
        self._decoder.decode(b"".join(map(self._piece, job.ids[-3:])))  # a prompt may end inside a character
        self._stops = MarkerScanner(job.stops) if job.stops else None
        self._parser = ReplyParser(job.shape) if job.shape else None
        self._read = False
        self._length = 0
        self._text: list[str] = []
        self._ids: list[int] = []
        self._offsets: list[int] = []

    def add(self, tokens: list[int], ends_with_stop_id: bool) -> bool:
        """True if a stop string has ended the choice. One token at a time, so drafts change nothing."""
        job = self.job
        stop_id_at = self.count + len(tokens) if ends_with_stop_id else -1
        for token in tokens:
            self.count += 1
            self._ids.append(token)
            if job.sampling.logprobs is not None:
                self._offsets.append(self._length)
            if token in job.hidden or (self.count == stop_id_at and not job.params.include_stop_str_in_output):
                continue
            text = self._decoder.decode(self._piece(token))
            self._length += len(text)
            if self._stops:
                text, stop, _ = self._stops.feed(text, armed=self.count > job.sampling.min_tokens)
                if stop:
                    self._text.append(text + stop if job.params.include_stop_str_in_output else text)
                    self.finish_reason, self.stop_reason = "stop", stop
                    return True
            self._text.append(text)
        if ends_with_stop_id and tokens and tokens[-1] in job.params.stop_token_ids:
            self.stop_reason = tokens[-1]
        return False

    def finish(self, reason: str) -> None:
        self._text.append((self._stops.held if self._stops else "") + self._decoder.decode(b"", final=True))
        self.finish_reason = reason

    def take(self) -> Delta:
        text, reason = "".join(self._text), self.finish_reason
        parts = self._parser.feed(text, last=reason is not None) if self._parser else ReplyParts("", text, [])
        if parts.calls and reason == "stop":
            reason = "tool_calls"
        delta = Delta(self, not self._read, parts, self._ids, self.logprobs, self._offsets, reason)
        self._read, self._text, self._ids, self.logprobs, self._offsets = True, [], [], [], []
        return delta


class Generation:
    """`read` gives deltas as they come if `stream`, or else once, with each choice whole."""

    def __init__(self, jobs: Sequence[Job], tokenizer: Tokenizer, stream: bool, arrival: float | None) -> None:
        self.arrival = arrival or time.monotonic()
        self.prompts = [Prompt(job) for job in jobs]
        self.choices: list[Choice] = []
        for prompt in self.prompts:
            start = len(self.choices)
            self.choices += [Choice(self, prompt, start + i, tokenizer) for i in range(prompt.job.params.n)]
        self.error: OctavoError | None = None
        self._stream = stream
        self._unfinished = len(self.choices)
        self._changed: dict[Choice, None] = {}
        self._reading = True
        self._unread = 0  # tokens that came while the caller was busy writing
        self._wake = asyncio.Event()
        self._kept, self._most_kept = 0, sys.maxsize  # tokens, unless `stream`

    def bound_unstreamed(self) -> None:
        """For a process that others share. It counts what comes, since `max_tokens` defaults to the whole context."""
        alternatives = self.prompts[0].job.sampling.logprobs
        self._most_kept = MAX_UNSTREAMED_VALUES // (1 if alternatives is None else LOGPROB_VALUES + alternatives)

    def changed(self, choice: Choice, tokens: int) -> None:
        self._unfinished -= choice.finish_reason is not None
        if self._stream:
            if self._unread > MAX_UNREAD_TOKENS:
                self.fail(ServerError(f"The client fell {MAX_UNREAD_TOKENS} tokens behind its stream.", 408))
            self._unread += 0 if self._reading else tokens
            self._changed[choice] = None
        else:
            self._kept += tokens
            if self._kept > self._most_kept:
                self.fail(RequestError(f"The response has passed {self._most_kept} tokens. Stream it.", "stream"))
            if self._unfinished:
                return
            self._changed = dict.fromkeys(self.choices)
        self._wake.set()

    def fail(self, error: OctavoError) -> None:
        self.error = self.error or error
        self._wake.set()

    def release(self) -> None:
        """Choices and an error's traceback refer back here, and should not wait for the cycle collector."""
        self.choices, self._changed, self.error = [], {}, None

    @property
    def done(self) -> bool:
        return not (self._unfinished or self._changed)

    async def read(self) -> list[Delta]:
        self._reading, self._unread = True, 0
        while True:
            await self._wake.wait()
            if self.error:
                raise self.error
            self._wake.clear()
            # An echo comes first, so a choice waits until choice 0 has scored the prompt.
            ready = [choice for choice in self._changed if not choice.prompt.unscored]
            if ready:
                self._reading = False
                for choice in ready:
                    del self._changed[choice]
                return [choice.take() for choice in ready]
