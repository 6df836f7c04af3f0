"""`octavo generate`: one completion, from an engine of its own."""

import asyncio
import contextlib
import sys
from dataclasses import replace
from typing import Annotated

from pydantic import ValidationError
from typer import Argument, Option

from ..configs.errors import OctavoError
from ..configs.settings import EngineSettings
from ..engine.process import EngineProcess
from .params import SamplingParams, request_error
from .serve import hide_torch
from .terminal import Temperature, read_input_as_text, show

MAX_TOKENS = 256


def generate(
    settings: EngineSettings,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue; - reads standard input.")],
    as_chat: Annotated[bool, Option("--chat", help="Send PROMPT as a user's message.")] = False,
    chat_template: Annotated[str | None, Option(help="A Jinja file to use with --chat.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help=f"The most to generate.  [default: {MAX_TOKENS}]")] = None,
    temperature: Temperature = None,
    top_p: Annotated[float | None, Option(min=0, max=1, help="By default, the model's.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. Repeatable.")] = None,
) -> None:
    try:
        params = SamplingParams(max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed, stop=stop or [])
        if prompt == "-":
            read_input_as_text()
            prompt = sys.stdin.read()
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
            prompter, asked = dispatcher.prompter, Conversation(messages=[Message(role="user", content=prompt)])
            job = prompter.chat(asked, params) if as_chat else prompter.completion(prompt, params)
            if max_tokens is None:  # the default gives way to a short context
                job = replace(job, sampling=replace(job.sampling, max_tokens=min(job.sampling.max_tokens, MAX_TOKENS)))
            with dispatcher.generate([job], stream=True) as generation:
                while not generation.done:
                    for delta in await generation.read():
                        show(delta.parts.reasoning, delta.parts.content)
            print()

        asyncio.run(stream(Dispatcher(engine, Prompter(settings, chat_template), settings.model)))
