"""Hands jobs to the engine, and each step's outputs to the generations that they belong to."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..configs.errors import OctavoError, RequestError, ServerError
from ..engine.messages import EngineInfo, Finish, Outputs, Request, Stats
from ..engine.process import EngineProcess
from .generation import Choice, Generation
from .metrics import Metrics
from .prompts import Job, Prompter


class Dispatcher:
    """The text layer that HTTP, `octavo generate` and `LLM` share. It lives on one event loop."""

    info: EngineInfo

    def __init__(self, process: EngineProcess, prompter: Prompter, name: str) -> None:
        self.prompter, self.name = prompter, name
        self.metrics = Metrics(name)
        self.failure: str | None = None  # why nothing more can be served
        self.running: dict[int, Choice] = {}  # by the engine's id
        self.open_choices = 0  # also those that have ended and are not yet read
        self.messages = 0  # from the engine
        self._process = process
        self._ids = itertools.count()

    async def start(self) -> None:
        self.info = self.metrics.info = await self._process.connect(self._on_step, self.fail)
        self.prompter.max_model_len, self.prompter.vocab_size = self.info.max_model_len, self.info.vocab_size

    @property
    def awaits_engine(self) -> bool:
        return bool(self.running) or self._process.unanswered

    def check_alive(self) -> None:
        if self.failure:
            raise ServerError(self.failure, 503)

    @contextlib.contextmanager
    def generate(
        self, jobs: Sequence[Job], stream: bool, tenant: str = "", arrival: float | None = None
    ) -> Iterator[Generation]:
        """Leaving the block aborts whatever still runs."""
        self.check_alive()
        generation = Generation(jobs, self.prompter.tokenizer, stream, arrival)
        requests = []
        for choice in generation.choices:
            job, choice.id = choice.job, next(self._ids)
            sampling = job.sampling
            if choice.number:
                sampling = replace(sampling, choice=choice.number, prompt_logprobs=None)
            requests.append(Request(choice.id, job.ids, sampling, tenant, job.params.cache_salt, job.params.priority))
            self.running[choice.id] = choice
        self._process.call("submit", requests, name=generation)
        self.open_choices += len(requests)
        try:
            yield generation
        finally:
            self.open_choices -= len(requests)
            self.abort(generation)
            generation.release()

    def abort(self, generation: Generation, error: OctavoError | None = None) -> None:
        if error:
            generation.fail(error)
        if ids := [choice.id for choice in generation.choices if self.running.pop(choice.id, None)]:
            self.metrics.finished["abort"] += len(ids)
            if not self._process.withdraw(generation):
                self._process.call("abort", ids)

    def reset_prefixes(self, tenant: str = "") -> None:
        self._process.call("reset_prefixes", [tenant], name=("reset_prefixes", tenant))

    def fail(self, reason: str) -> None:
        """Ends every generation, now and later."""
        self.failure = self.failure or reason
        for generation in {choice.generation for choice in self.running.values()}:
            self.abort(generation, ServerError(reason, 503))

    def _on_step(self, outputs: Outputs, stats: Stats | None) -> None:
        """Ids that are not running were aborted while this step was on its way."""
        running, metrics, now = self.running, self.metrics, time.monotonic()
        metrics.stats = stats or metrics.stats
        self.messages += 1
        for id, cached in outputs.started.items():
            if (choice := running.get(id)) and not choice.number:
                choice.prompt.cached_tokens = cached
                metrics.prompt_tokens += len(choice.job.ids)
                metrics.queue_time.observe(now - choice.generation.arrival)
        for id, logprobs in outputs.prompt_logprobs.items():
            if choice := running.get(id):
                choice.prompt.logprobs.append(logprobs)
                choice.prompt.unscored -= len(logprobs.chosen)
        for id, logprobs in outputs.logprobs.items():
            if choice := running.get(id):
                choice.logprobs.append(logprobs)
        for id, tokens in outputs.tokens.items():
            if tokens and (choice := running.get(id)):
                self._advance(choice, tokens, outputs.finished.get(id), now)
        for id, finish in outputs.finished.items():
            if choice := running.get(id):
                self._advance(choice, [], finish, now)

    def _advance(self, choice: Choice, tokens: list[int], finish: Finish | None, now: float) -> None:
        metrics, generation = self.metrics, choice.generation
        if finish and finish.reason == "error":
            del self.running[choice.id]
            metrics.finished["error"] += 1
            message = finish.error or "The engine failed this request."
            self.abort(generation, RequestError(message) if finish.bad_request else ServerError(message))
            return
        if tokens:
            if choice.count:
                metrics.inter_token.observe((now - choice.last_token_at) / len(tokens))
            else:
                metrics.first_token.observe(now - generation.arrival)
            choice.last_token_at = now
            metrics.generated_tokens += len(tokens)
        if choice.add(tokens, finish is not None and finish.reason == "stop"):
            self._process.call("abort", [choice.id])
        elif finish:
            choice.finish(finish.reason)
        if choice.finish_reason:
            del self.running[choice.id]
            metrics.finished[choice.finish_reason] += 1
            metrics.end_to_end.observe(now - generation.arrival)
        generation.changed(choice, len(tokens))
        if generation.error:  # it holds too much that is unread
            self.abort(generation)
