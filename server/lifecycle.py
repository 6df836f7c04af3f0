"""Runs the HTTP server from loading to exit, through stalls and draining."""

import asyncio
import contextlib
import functools
import gc
import logging
import secrets
import signal
import socket
import time
from collections.abc import Iterator
from typing import Any, cast

import uvicorn
import uvloop
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ..configs.errors import OctavoError
from ..configs.log import log
from ..configs.machine import raise_open_file_limit
from ..configs.server import ServerSettings
from ..engine.process import EngineProcess
from .connection import Connection
from .dispatcher import Dispatcher
from .guard import Guard, is_loopback
from .intake import Intake
from .prompts import Prompter
from .routes import Api
from .status import status, summary
from .watchdog import Watchdog

TICK_SECONDS = 0.25
STATUS_SECONDS = 10
LAST_WORDS_SECONDS = 2  # for errors to reach clients before their connections close


def run(settings: ServerSettings, listener: socket.socket, engine: EngineProcess) -> None:
    prompter = Prompter(settings, settings.chat_template, settings.tool_call_parser)
    dispatcher = Dispatcher(engine, prompter, settings.served_model_name or settings.model)
    raise_open_file_limit()
    uvloop.run(Lifecycle(settings, listener, dispatcher).run())


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """`Lifecycle` takes them. uvicorn would raise them again, and so exit non-zero."""
        yield


class Lifecycle:
    def __init__(self, settings: ServerSettings, listener: socket.socket, dispatcher: Dispatcher) -> None:
        self._settings, self._listener, self._dispatcher = settings, listener, dispatcher
        self._intake = intake = Intake(settings)
        self._api = Api(intake, dispatcher)
        self._deadline: float | None = None  # of the drain
        loopback = is_loopback(listener.getsockname()[0])
        needs_key = settings.auth and not settings.api_key and not loopback
        self._generated_key = key = f"sk-{secrets.token_urlsafe(24)}" if needs_key else None
        app: ASGIApp = Guard(self._api.app, settings, [key] if key else settings.api_key, loopback)
        if settings.allowed_origins:
            app = CORSMiddleware(app, settings.allowed_origins, ["*"], ["*"], expose_headers=["x-request-id"])
        self._server = _Server(
            uvicorn.Config(
                app,
                http=cast(
                    Any, functools.partial(Connection, intake.connections, intake.notices, settings.read_timeout)
                ),
                ws="none",
                lifespan="off",
                log_level="error",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=4096,
                timeout_keep_alive=75,  # longer than clients and proxies keep theirs, so they close first
            )
        )

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._drain)
        serving = asyncio.create_task(self._server.serve([self._listener]))
        self._watching = asyncio.create_task(self._load_and_watch())
        await asyncio.wait([self._watching])
        error = None if self._watching.cancelled() else self._watching.exception()
        self._dispatcher.fail(str(error or "The server is shutting down."))
        self._api.loaded.set()
        self._server.should_exit = True
        await asyncio.wait([serving], timeout=LAST_WORDS_SECONDS)
        logging.getLogger("uvicorn.error").disabled = True  # it would log each stalled reader as a fault
        if error:
            raise error

    def _drain(self) -> None:
        """A second signal does not wait."""
        if self._deadline or not self._api.loaded.is_set():
            self._watching.cancel()
            return
        waiting = f" Open requests get {self._settings.drain_timeout:g} s; a second signal ends them now."
        log.info("Shutting down.%s", waiting if self._dispatcher.open_choices else "")
        self._deadline = time.monotonic() + self._settings.drain_timeout
        self._server.should_exit = True

    async def _load_and_watch(self) -> None:
        dispatcher, metrics = self._dispatcher, self._dispatcher.metrics
        gc.freeze()  # the libraries' objects would make every full collection slow
        await dispatcher.start()
        for line in summary(self._settings, dispatcher, self._generated_key, *self._listener.getsockname()[:2]):
            log.info(line)
        self._intake.sequences.capacity += dispatcher.info.max_num_seqs
        self._api.loaded.set()
        watchdog = Watchdog()
        before, reported_at = metrics.snapshot(), time.monotonic()
        while not self._deadline or (self._server.server_state.tasks and time.monotonic() < self._deadline):
            await asyncio.sleep(TICK_SECONDS)
            dispatcher.check_alive()
            stalled = watchdog.tick(TICK_SECONDS, dispatcher.messages, dispatcher.awaits_engine, metrics.stats)
            if stalled > self._settings.stall_timeout and not dispatcher.info.interpreted:
                raise OctavoError(f"The engine made no progress in {stalled:.0f} s (--stall-timeout).")
            if (seconds := time.monotonic() - reported_at) >= STATUS_SECONDS:
                now = metrics.snapshot()
                if now != before or dispatcher.running:
                    log.info(status(before, now, seconds))
                before, reported_at = now, reported_at + seconds
