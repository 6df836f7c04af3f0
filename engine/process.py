"""The engine in a process of its own. Both ends of the pipe are here.

The front sends the settings, then calls: (method of `Engine`, argument). The engine answers with
`EngineInfo`, then with (`Outputs`, `Stats` or None) at most once a step. A string is its last word.
"""

import asyncio
import contextlib
import gc
import logging
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ..configs.errors import OctavoError

if TYPE_CHECKING:  # NumPy is imported only after the child has started
    from ..configs.settings import EngineSettings
    from .engine import Engine
    from .messages import EngineInfo, Outputs, Stats

# -P: a file in the user's folder must not shadow a library.
COMMAND = [sys.executable, "-P", "-m", "octavo.engine.process"]
STATS_SECONDS = 0.1
# Waking the front takes a core from the kernels, so on a CPU the tokens of quick steps travel together.
# First tokens, last tokens and logprobs never wait.
CPU_GATHER_SECONDS = 0.02
HEADER = 8


def _frame(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(payload).to_bytes(HEADER) + payload


def _unframe(buffer: bytearray) -> Iterator[Any]:
    """Takes the whole messages out of `buffer`."""
    while len(buffer) >= HEADER and len(buffer) >= (end := HEADER + int.from_bytes(buffer[:HEADER])):
        message = pickle.loads(buffer[HEADER:end])
        del buffer[:end]
        yield message


class EngineProcess(asyncio.Protocol):
    """The front's end. The child starts at once, so that it loads while the front does."""

    def __init__(self, settings: "EngineSettings") -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                [*COMMAND, str(theirs.fileno()), str(logging.getLogger("octavo").getEffectiveLevel())],
                stdin=subprocess.PIPE,  # never written: it closes when the front dies
                # Idle CPU threads sleep after some 30 us, not 5 ms: spinning stalls a busy machine.
                env={"GOMP_SPINCOUNT": "2000", **os.environ},
                stdout=2,  # standard output is the front's alone
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to the front, which decides when the engine ends
            )
        self._socket.sendall(_frame(settings))
        self._buffer = bytearray()

    async def connect(
        self, on_step: Callable[["Outputs", "Stats | None"], None], on_death: Callable[[str], None]
    ) -> "EngineInfo":
        """Waits until the model is loaded."""
        loop = asyncio.get_running_loop()
        self._on_step, self._on_death = on_step, on_death
        self._ready: asyncio.Future[EngineInfo] = loop.create_future()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=self._socket)
        return await self._ready

    def call(self, method: str, arguments: Iterable[object]) -> None:
        """Calls the engine's method with each argument, all before its next step."""
        if not self._transport.is_closing():
            self._transport.write(_frame([(method, argument) for argument in arguments]))

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        for message in _unframe(self._buffer):
            if isinstance(message, tuple):
                self._on_step(*message)
            elif isinstance(message, str):
                self._died(message)
            elif not self._ready.done():
                self._ready.set_result(message)

    def connection_lost(self, exc: Exception | None) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(0.2)
        status = self._child.returncode
        cause = "was killed, perhaps for lack of memory" if status == -signal.SIGKILL else "ended"
        self._died(f"The engine {cause} (exit status {status}).")

    def _died(self, reason: str) -> None:
        if self._ready.done():
            self._on_death(reason)
        else:
            self._ready.set_exception(OctavoError(reason))

    def close(self) -> None:
        """The engine holds nothing that needs saving, so its whole process group is killed."""
        assert self._child.stdin
        if not self._child.stdin.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.stdin.close()
            self._child.wait()


def host(build: "Callable[[EngineSettings], Engine]") -> None:
    """The child's end."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # service managers signal every process; the front drains
    threading.Thread(target=_die_with_front, daemon=True).start()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("octavo").setLevel(int(sys.argv[2]))
    pipe = socket.socket(fileno=int(sys.argv[1]))
    pipe.set_inheritable(False)  # ranks that held it open would hide this process's death
    buffer = bytearray()
    readable = select.poll()
    readable.register(pipe, select.POLLIN)

    def receive(wait: bool) -> list[Any]:
        messages = []
        while (wait and not messages) or readable.poll(0):
            if not (data := pipe.recv(1 << 18)):
                raise ConnectionResetError
            buffer.extend(data)
            messages += _unframe(buffer)
        return messages

    try:
        engine = build(*receive(wait=True))
        gc.freeze()  # the libraries' objects would make every full collection a long pause
        pipe.sendall(_frame(engine.info))
        _step_forever(engine, receive, pipe)
    except OctavoError as error:
        pipe.sendall(_frame(str(error)))
    except Exception as error:
        if not (isinstance(error, ConnectionError) and readable.poll(0)):  # the front has gone
            logging.getLogger("octavo").exception("The engine failed.")
            pipe.sendall(_frame(f"The engine failed with {type(error).__name__}; the log has the details."))
    os._exit(1)


def _step_forever(engine: "Engine", receive: Callable[[bool], list[Any]], pipe: socket.socket) -> None:
    from .messages import Outputs

    gather_seconds = CPU_GATHER_SECONDS if engine.info.device == "cpu" else 0
    gathered: dict[int, list[int]] = {}  # unsent tokens of the sequences in the last message
    sent_at = stats_at = 0.0
    while True:
        outputs = engine.step() if engine.busy else Outputs()
        idle, now = not engine.busy, time.monotonic()
        routine = outputs == Outputs(tokens=outputs.tokens) and outputs.tokens.keys() <= gathered.keys()
        for id, tokens in outputs.tokens.items():
            gathered.setdefault(id, []).extend(tokens)
        stats = engine.stats() if idle or now >= stats_at + STATS_SECONDS else None
        if stats or not routine or (now >= sent_at + gather_seconds and any(gathered.values())):
            following = {id: [] for id in outputs.tokens}
            outputs.tokens = gathered
            pipe.sendall(_frame((outputs, stats)))
            gathered, sent_at, stats_at = following, now, now if stats else stats_at
        for calls in receive(idle):
            for method, argument in calls:
                getattr(engine, method)(argument)


def _die_with_front() -> None:
    """In a thread, so that a long step or download does not outlive the front."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def _build(settings: "EngineSettings") -> "Engine":
    from .engine import Engine

    return Engine(settings)


if __name__ == "__main__":
    host(_build)
