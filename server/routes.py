"""The HTTP routes."""

import asyncio
import base64
import functools
import hashlib
import re
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from pydantic import TypeAdapter, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..configs.errors import OctavoError, RequestError, ServerError
from .delivery import Delivery, Whole
from .dispatcher import Dispatcher
from .failures import handle
from .intake import Intake
from .params import check_ids, request_error
from .prompts import Job, held_bytes
from .protocol import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    Named,
    TokenizeChat,
    TokenizeText,
)
from .responses import Writer, echoed_bytes, encode
from .threads import Result

INLINE_PROMPTS = 32
MAX_TOKENIZED = 1 << 20
MAX_DETOKENIZED_BYTES = 16 << 20
BODIES = {
    "/v1/completions": CompletionRequest,
    "/v1/chat/completions": ChatRequest,
    "/tokenize": TokenizeText | TokenizeChat,
    "/detokenize": DetokenizeRequest,
}

Body = TypeVar("Body", bound=Named)


class Api:
    """Routes read their own bodies, to bound them and to keep large ones off the event loop."""

    def __init__(self, intake: Intake, dispatcher: Dispatcher) -> None:
        self.loaded = asyncio.Event()
        self._name = dispatcher.name
        self._intake = intake
        self._dispatcher, self._prompter = dispatcher, dispatcher.prompter
        self._created = int(time.time())
        self.app = FastAPI(title="Octavo", docs_url=None, redoc_url=None, redirect_slashes=False)
        for method, path, route in (
            ("POST", "/v1/chat/completions", self.chat),
            ("POST", "/v1/completions", self.complete),
            ("GET", "/health", self.health),
            ("GET", "/v1/models", self.models),
            ("GET", "/v1/models/{name:path}", self.model),
            ("POST", "/tokenize", self.tokenize),
            ("POST", "/detokenize", self.detokenize),
            ("POST", "/reset_prefix_cache", self.reset_prefix_cache),
            ("GET", "/metrics", self.metrics),
            ("GET", "/stats", self.stats),
            ("GET", "/", self.page),
        ):
            self.app.add_api_route(path, route, methods=[method])
        for kind in (OctavoError, HTTPException, ClientDisconnect, Exception):
            self.app.add_exception_handler(kind, handle)
        self._bare_openapi, self.app.openapi = self.app.openapi, functools.cache(self._openapi)

    async def health(self) -> Response:
        if not self.loaded.is_set():
            raise ServerError("The model is loading.", 503)
        await self._serving()
        return Response()

    async def models(self) -> Response:
        await self._serving()
        return _json({"object": "list", "data": [self._card()]})

    async def model(self, name: str) -> Response:
        await self._serving()
        self._check_name(name)
        return _json(self._card())

    async def complete(self, request: Request) -> Response:
        def prepare(data: Any) -> tuple[GenerationRequest, list[Job]]:
            body = self._validate(CompletionRequest, data)
            return body, self._prompter.completions(body.prompts, body, body.add_special_tokens)

        return await self._generate(request, prepare)

    async def chat(self, request: Request) -> Response:
        def prepare(data: Any) -> tuple[GenerationRequest, list[Job]]:
            body = self._validate(ChatRequest, data)
            return body, [self._prompter.chat(body, body)]

        return await self._generate(request, prepare)

    async def tokenize(self, request: Request) -> Response:
        def answer(data: Any) -> bytes:
            if isinstance(data, dict) and data.get("messages") is not None:
                text, special = self._prompter.render(self._validate(TokenizeChat, data)), False
            else:
                body = self._validate(TokenizeText, data)
                text, special = body.prompt, body.add_special_tokens
            tokenizer = self._prompter.tokenizer
            too_long = len(text) > 4 * MAX_TOKENIZED or tokenizer.exceeds(text, MAX_TOKENIZED)
            if too_long or len(ids := tokenizer.encode(text, special)) > MAX_TOKENIZED:
                raise RequestError(f"The text is over {MAX_TOKENIZED} tokens or {4 * MAX_TOKENIZED} characters.")
            return encode({"count": len(ids), "max_model_len": self._prompter.max_model_len, "tokens": ids})

        return Whole(await self._read(request, answer), functools.partial(self._intake.count, request))

    async def detokenize(self, request: Request) -> Response:
        def answer(data: Any) -> bytes:
            if len(ids := self._validate(DetokenizeRequest, data).tokens) > MAX_TOKENIZED:
                raise RequestError(f"There are more than {MAX_TOKENIZED} tokens.", "tokens")
            check_ids(ids, self._prompter.vocab_size, "tokens")
            if self._prompter.tokenizer.text_bytes(ids) > MAX_DETOKENIZED_BYTES:
                raise RequestError(f"The text would be over {MAX_DETOKENIZED_BYTES >> 20} MiB.", "tokens")
            return encode({"prompt": self._prompter.tokenizer.decode(ids)})

        return Whole(await self._read(request, answer), functools.partial(self._intake.count, request))

    async def reset_prefix_cache(self, request: Request) -> Response:
        await self._serving()
        self._dispatcher.reset_prefixes(request.state.tenant)
        return Response()

    async def metrics(self) -> Response:
        await self._serving()
        return Response(self._dispatcher.metrics.exposition(), media_type="text/plain; version=0.0.4")

    async def stats(self) -> Response:
        await self._serving()
        return _json(self._dispatcher.metrics.snapshot())

    async def page(self) -> Response:
        page = (Path(__file__).parent / "page.html").read_text(encoding="utf-8")
        script = re.findall("<script>(.*)</script>", page, re.DOTALL)[0]
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy = (
            f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:; "
            "connect-src 'self'; form-action 'none'; frame-ancestors 'none'"
        )
        return Response(page, headers={"content-security-policy": policy}, media_type="text/html")

    async def _serving(self) -> None:
        await self.loaded.wait()
        self._dispatcher.check_alive()

    async def _read(self, request: Request, work: Callable[[Any], Result]) -> Result:
        await self._serving()
        return await self._intake.read(request, work, _has_many_prompts)

    def _validate(self, schema: type[Body], data: Any) -> Body:
        try:
            body = schema.model_validate(data)
        except ValidationError as error:
            raise request_error(error) from None
        self._check_name(body.model)
        return body

    def _check_name(self, name: str | None) -> None:
        if name and name != self._name:
            raise ServerError(f"That model does not exist here; the model is {self._name}.", 404, "model_not_found")

    def _card(self) -> dict[str, Any]:
        card = {"id": self._name, "object": "model", "created": self._created, "owned_by": "octavo"}
        return card | {"max_model_len": self._prompter.max_model_len}

    async def _generate(
        self, request: Request, prepare: Callable[[Any], tuple[GenerationRequest, list[Job]]]
    ) -> Response:
        arrival, tenant = time.monotonic(), request.state.tenant
        intake, tokenizer = self._intake, self._prompter.tokenizer

        def prepare_and_weigh(data: Any) -> tuple[GenerationRequest, list[Job], int]:
            body, jobs = prepare(data)
            body.drop_inputs()
            jobs = jobs if body.echo else [replace(job, text=None) for job in jobs]
            return body, jobs, held_bytes(jobs) + echoed_bytes(body, jobs, tokenizer)

        intake.sequences.check(tenant, 1)
        body, jobs, size = await self._read(request, prepare_and_weigh)
        intake.admit(request, len(jobs) * body.n, size)
        writer = Writer(body, tokenizer, self._name, request.state.id, functools.partial(intake.threads.run, tenant))
        return Delivery(self._dispatcher, jobs, body.stream, arrival, writer, functools.partial(intake.count, request))

    def _openapi(self) -> dict[str, Any]:
        document = self._bare_openapi()
        bodies, definitions = TypeAdapter.json_schemas(
            [(path, "validation", TypeAdapter(body)) for path, body in BODIES.items()],
            ref_template="#/components/schemas/{model}",
        )
        document["components"]["schemas"] |= definitions["$defs"]
        for (path, _), schema in bodies.items():
            content = {"application/json": {"schema": schema}}
            document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
        return document


def _has_many_prompts(data: Any) -> bool:
    """A small body has room for a thousand, and each is tokenized and checked on its own."""
    prompts = data.get("prompt") if isinstance(data, dict) else None
    return isinstance(prompts, list) and len(prompts) > INLINE_PROMPTS and not isinstance(prompts[0], int)


def _json(value: Any) -> Response:
    return Response(encode(value), media_type="application/json")
