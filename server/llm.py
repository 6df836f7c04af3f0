"""Batch jobs from Python, in the manner of vLLM's `LLM`."""

import asyncio
import contextlib
import operator
import sys
import threading
import weakref
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self, TypeVar

from pydantic import ValidationError
from rich.console import Console
from rich.progress import track

from ..configs.errors import OctavoError
from ..configs.loading import load_settings
from ..configs.settings import EngineSettings
from ..engine.process import EngineProcess
from .dispatcher import Dispatcher
from .generation import Delta, Generation, Scored, scored
from .params import SamplingParams, request_error
from .prompts import Job, Prompter
from .protocol import Conversation
from .tool_calls import ToolCall

Params = SamplingParams | Sequence[SamplingParams] | None
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1, among the likeliest that were asked for
    decoded_token: str


@dataclass(frozen=True, slots=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    stop_reason: str | int | None
    logprobs: list[dict[int, Logprob]] | None  # for each token, its own and the likeliest, by id
    reasoning_content: str
    tool_calls: list[ToolCall]

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(each[id].logprob for id, each in zip(self.token_ids, self.logprobs, strict=True))


@dataclass(frozen=True, slots=True)
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]  # empty if there is an error
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    num_cached_tokens: int = 0
    error: str | None = None  # why the engine failed this prompt alone


class LLM:
    """A model in a child process. `settings` are the engine's flags, with underscores."""

    def __init__(
        self, model: str | None = None, *, config: str | None = None, chat_template: str | None = None, **settings: Any
    ) -> None:
        if unknown := settings.keys() - EngineSettings.model_fields.keys():
            raise OctavoError(f"LLM has no setting {min(unknown)}. It has {', '.join(EngineSettings.model_fields)}.")
        engine = load_settings(EngineSettings, settings | {"model": model and str(model)}, config)
        process = EngineProcess(engine)
        # A loop in its own thread also serves callers that have a loop running, such as notebooks.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_run_loop, args=[self._loop], daemon=True).start()
        self._close = weakref.finalize(self, _shut_down, process, self._loop)
        try:
            self._prompter = Prompter(engine, chat_template)
            self._dispatcher = Dispatcher(process, self._prompter, engine.model)
            self._wait(self._dispatcher.start())
        except BaseException:
            self.close()
            raise

    def generate(self, prompts: Any, sampling_params: Params = None, use_tqdm: bool = True) -> list[RequestOutput]:
        """A prompt is text, token ids, or `{"prompt_token_ids": ids}`. Give one or a list; results keep its order."""
        if isinstance(prompts, str | Mapping) or (len(prompts) and isinstance(prompts[0], Integral)):
            prompts = [prompts]
        jobs = []
        for prompt, params in _pair(prompts, sampling_params):
            if isinstance(prompt, Mapping):
                prompt = prompt["prompt_token_ids"] if "prompt_token_ids" in prompt else prompt["prompt"]
            prompt = prompt if isinstance(prompt, str) else list(map(operator.index, prompt))
            jobs.append(self._prompter.completion(prompt, params))
        return self._wait(self._run(jobs, use_tqdm))

    def chat(
        self, messages: Sequence[Any], sampling_params: Params = None, use_tqdm: bool = True, **options: Any
    ) -> list[RequestOutput]:
        """One conversation or a list. `options` are a chat request's: `tools`, `chat_template_kwargs` and so on."""
        if unknown := options.keys() - Conversation.model_fields.keys():
            raise OctavoError(f"chat has no option {min(unknown)}.")
        conversations = messages if not messages or isinstance(messages[0], list | tuple) else [messages]
        try:
            jobs = [
                self._prompter.chat(Conversation(messages=conversation, **options), params)
                for conversation, params in _pair(conversations, sampling_params)
            ]
        except ValidationError as error:
            raise request_error(error) from None
        return self._wait(self._run(jobs, use_tqdm))

    def get_tokenizer(self) -> Any:
        return self._prompter.tokenizer.pretrained

    def reset_prefix_cache(self) -> None:
        self._loop.call_soon_threadsafe(self._dispatcher.reset_prefixes)

    def close(self) -> None:
        """Frees the device. It also happens when the object is dropped or Python exits."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait(self, work: Coroutine[Any, Any, Result]) -> Result:
        if not self._close.alive:
            work.close()
            raise OctavoError("This LLM is closed.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C aborts the batch

    async def _run(self, jobs: list[Job], progress: bool) -> list[RequestOutput]:
        with contextlib.ExitStack() as stack:
            generations = [stack.enter_context(self._dispatcher.generate([job], stream=False)) for job in jobs]
            hidden = not (progress and sys.stderr.isatty())
            shown = track(generations, "Generating", console=Console(stderr=True), disable=hidden)
            return [await self._result(generation) for generation in shown]

    async def _result(self, generation: Generation) -> RequestOutput:
        prompt = generation.prompts[0]
        job = prompt.job
        try:
            outputs = list(map(self._output, await generation.read()))
        except OctavoError as error:
            if self._dispatcher.failure:
                raise
            return RequestOutput(job.text, list(job.ids), [], error=str(error))
        logprobs = [None, *map(self._by_id, scored(job.ids[1:], prompt.logprobs))]
        asked = job.sampling.prompt_logprobs is not None
        return RequestOutput(job.text, list(job.ids), outputs, logprobs if asked else None, prompt.cached_tokens)

    def _output(self, delta: Delta) -> CompletionOutput:
        choice, (reasoning, text, calls) = delta.choice, delta.parts
        asked = choice.job.sampling.logprobs is not None
        logprobs = list(map(self._by_id, scored(delta.ids, delta.logprobs))) if asked else None
        reasons = delta.finish_reason, choice.stop_reason
        return CompletionOutput(choice.index, text, delta.ids, *reasons, logprobs, reasoning, calls)

    def _by_id(self, token: Scored) -> dict[int, Logprob]:
        label = self._prompter.tokenizer.label
        top = {id: Logprob(logprob, rank, label(id)) for rank, (id, logprob) in enumerate(token.top, 1)}
        return {token.id: Logprob(token.logprob, None, label(token.id))} | top


def _pair(prompts: Sequence[Any], params: Params) -> list[tuple[Any, SamplingParams]]:
    if params is None or isinstance(params, SamplingParams):
        params = [params or SamplingParams()] * len(prompts)
    if not all(isinstance(each, SamplingParams) for each in params):
        raise OctavoError("sampling_params must be a SamplingParams, or a list with one for each prompt.")
    if len(params) != len(prompts):
        raise OctavoError(f"There are {len(prompts)} prompts but {len(params)} sampling parameters.")
    return list(zip(prompts, params, strict=True))


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(loop):
        loop.run_forever()
        loop.run_until_complete(asyncio.sleep(0.01))  # the pipe closes, and other threads' batches fail


def _shut_down(process: EngineProcess, loop: asyncio.AbstractEventLoop) -> None:
    process.close()
    loop.call_soon_threadsafe(loop.stop)
