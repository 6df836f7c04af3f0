"""Turns what a caller asks into checked jobs for the engine. It keeps no state, so threads may call it."""

import secrets
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..configs.checkpoint import Checkpoint
from ..configs.errors import RequestError
from ..configs.sampling import Sampling
from ..configs.settings import EngineSettings
from .constraints import constraint_rule, grammar
from .markers import Markers
from .params import SamplingParams, check_ids, model_defaults
from .protocol import Conversation
from .reply import END_THINK, THINK, ReplyShape
from .template import ChatTemplate
from .tokenizer import Tokenizer
from .tool_calls import spell

MAX_PROMPT_TOKENS = 1 << 22  # of all of a request's prompts


@dataclass(frozen=True, slots=True)
class Job:
    """One prompt, and how its choices are made and read."""

    ids: Sequence[int]  # an array, at 4 bytes a token here and in the engine
    text: str | None
    params: SamplingParams
    sampling: Sampling
    stops: Markers | None
    hidden: frozenset[int]  # tokens that add no text
    shape: ReplyShape | None  # None if a reply is all content


def held_bytes(jobs: Sequence[Job]) -> int:
    """About what one request's jobs keep in this process. They share all but their prompts."""
    params, sampling = jobs[0].params, jobs[0].sampling
    texts = [sampling.grammar, *params.stop, *params.stop, *(job.text for job in jobs)]  # `Markers` has a copy
    numbers = len(sampling.logit_bias) + len(sampling.stop_ids)
    return sum(map(sys.getsizeof, texts)) + 100 * numbers + 4 * sum(len(job.ids) for job in jobs)


class Prompter:
    """It loads while the engine does; `Dispatcher` then gives it the engine's limits."""

    max_model_len: int
    vocab_size: int

    def __init__(
        self, settings: EngineSettings, chat_template: str | None = None, tool_format: str | None = None
    ) -> None:
        checkpoint = Checkpoint.find(settings.model, settings.revision)
        self.tokenizer = Tokenizer(checkpoint, synthetic=settings.load_format == "dummy")
        self.template = ChatTemplate(self.tokenizer, chat_template, tool_format)
        self.defaults = model_defaults(checkpoint)

    def completion(self, prompt: str | Sequence[int], params: SamplingParams) -> Job:
        return self.completions([prompt], params)[0]

    def completions(
        self, prompts: Iterable[str | Sequence[int]], params: SamplingParams, add_special_tokens: bool = True
    ) -> list[Job]:
        """The jobs share one grammar, `logit_bias` and set of stops, which are checked once."""
        encoded = (
            (self._encode(prompt, add_special_tokens, "prompt"), prompt) if isinstance(prompt, str) else (prompt, None)
            for prompt in prompts
        )
        rule = constraint_rule(params.structured_outputs)
        return list(self._jobs(encoded, params, {"start": rule} if rule else {}, None, "prompt"))

    def chat(self, conversation: Conversation, params: SamplingParams) -> Job:
        functions, forced, parallel = _callable_functions(conversation)
        text = self.render(conversation)
        ids = self._encode(text, False, "messages")
        opened = self.template.may_think and text.rstrip().endswith(THINK)
        added = self.tokenizer.added

        rules: dict[str, str] = {}
        rule = constraint_rule(params.structured_outputs)
        if forced or rule:
            answers = ["calls"] * bool(functions) + [f"({rule})"] * (not forced)
            rules = {"start": "thought answer" if opened else "answer", "answer": " | ".join(answers)}
            if functions:
                rules |= self.template.tool_format.rules(functions, parallel, added)
            if opened and END_THINK in added:
                rules["thought"] = rf"/(.|\n)*/ {spell(END_THINK, added)} /\n{{0,2}}/"
            elif opened:
                rules |= {"thought": r"words /\n{0,2}/", "words[lazy]": r"/(.|\n)*<\/think>/"}

        thinking = opened or (None if self.template.may_think and not rules else False)
        tools = self.template.tool_format if functions else None
        shape = ReplyShape(thinking, tools, [function["name"] for function in functions], parallel)
        shape = shape if tools or thinking is not False else None
        return next(self._jobs([(ids, text)], params, rules, shape, "messages"))

    def render(self, conversation: Conversation) -> str:
        shown = [] if conversation.tool_choice == "none" else conversation.tools
        return self.template.render(
            [message.for_template() for message in conversation.messages],
            [tool.model_dump(exclude_none=True) for tool in shown],
            conversation.chat_template_kwargs,
            conversation.add_generation_prompt,
            conversation.continue_final_message,
        )

    def _encode(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        if len(text) > (most := max(1 << 20, 16 * self.max_model_len)):  # runs of spaces tokenize slowly
            raise self._too_long(f"the prompt has over {most} characters", param)
        if self.tokenizer.exceeds(text, self.max_model_len):
            raise self._too_long("the prompt is longer", param)
        return self.tokenizer.encode(text, add_special_tokens)

    def _jobs(
        self,
        prompts: Iterable[tuple[Sequence[int], str | None]],
        params: SamplingParams,
        rules: dict[str, str],
        shape: ReplyShape | None,
        param: str,
    ) -> Iterator[Job]:
        shared = params.resolve(self.defaults, self.tokenizer.eos_ids, self.vocab_size, grammar(rules) or None)
        stops = Markers(params.stop) if any(params.stop) else None
        hidden = self.tokenizer.special_ids if params.skip_special_tokens else frozenset()
        if shape:
            markers = [THINK, END_THINK, *(shape.tools.markers if shape.tools else ())]
            hidden -= {self.tokenizer.added.get(marker) for marker in markers}
        total = 0
        for ids, text in prompts:
            max_tokens = self._max_tokens(len(ids), params, param)
            if (total := total + len(ids)) > MAX_PROMPT_TOKENS:
                raise RequestError(f"The prompts have more than {MAX_PROMPT_TOKENS} tokens in all.", param)
            check_ids(ids, self.vocab_size, param)
            seed = secrets.randbits(63) if params.seed is None else params.seed
            sampling = replace(shared, max_tokens=max_tokens, seed=seed)
            yield Job(array("i", ids), text, params, sampling, stops, hidden, shape)

    def _max_tokens(self, prompt_tokens: int, params: SamplingParams, param: str) -> int:
        if not prompt_tokens:
            raise RequestError("The prompt has no tokens.", param)
        room = self.max_model_len - prompt_tokens
        if room < (wanted := 1 if params.max_tokens is None else params.max_tokens):
            raise self._too_long(f"the prompt has {prompt_tokens} and the output needs {wanted}", param)
        max_tokens = room if params.max_tokens is None else params.max_tokens
        if params.min_tokens > max_tokens:
            raise RequestError(f"min_tokens is more than the {max_tokens} tokens allowed.", "min_tokens")
        return max_tokens

    def _too_long(self, excess: str, param: str) -> RequestError:
        """LiteLLM and others know this error by its first words."""
        message = f"This model's maximum context length is {self.max_model_len} tokens, but {excess}."
        return RequestError(message, param, "context_length_exceeded")


def _callable_functions(conversation: Conversation) -> tuple[list[dict[str, Any]], bool, bool]:
    """The functions that the reply may call, whether it must call one, and whether it may call several."""
    functions = {tool.function.name: tool.function.model_dump() for tool in conversation.tools}
    choice, parallel = conversation.tool_choice, conversation.parallel_tool_calls
    if isinstance(choice, str):
        names, forced = [] if choice == "none" else list(functions), choice == "required"
    elif choice.allowed_tools:
        names = list({tool.function.name: None for tool in choice.allowed_tools.tools})
        forced = choice.allowed_tools.mode == "required"
    else:
        names, forced, parallel = [choice.function.name] if choice.function else [], True, False
    if unknown := [name for name in names if name not in functions]:
        raise RequestError(f"tool_choice names {unknown[0]}, which is not in tools.", "tool_choice")
    if forced and not names:
        raise RequestError("tool_choice demands a call, but no tool is given.", "tool_choice")
    return [functions[name] for name in names], forced, parallel
