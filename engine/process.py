"""The front's handle on the engine, which runs in a process of its own (`child.py`).

The front sends the settings, then calls: (method of `Engine`, argument). The engine answers with
`EngineInfo`, then with (`Outputs`, `Stats` or None) at most once a step. A string is its last word.
"""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from ..configs.errors import OctavoError
from ..configs.log import log
from .pipes import frame, unframe

if TYPE_CHECKING:  # NumPy is imported only after the child has started
    from ..configs.settings import EngineSettings
    from .messages import EngineInfo, Outputs, Stats

# -P: a file in the user's folder must not shadow a library.
COMMAND = [sys.executable, "-P", "-m", "octavo.engine.child"]


class EngineProcess(asyncio.Protocol):
    """The child starts at once, so that it loads while the front does."""

    def __init__(self, settings: "EngineSettings") -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                [*COMMAND, str(theirs.fileno()), str(log.getEffectiveLevel())],
                stdin=subprocess.PIPE,  # never written: it closes when the front dies
                # Idle CPU threads sleep after some 30 us, not 5 ms: spinning stalls a busy machine.
                env={"GOMP_SPINCOUNT": "2000", **os.environ},
                stdout=2,  # standard output is the front's alone
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to the front, which decides when the engine ends
            )
        self._socket.sendall(frame(settings))
        self._buffer = bytearray()
        self.unanswered = False  # a call was made since the engine's last message
        self._full = False
        self._unsent: OrderedDict[Hashable, tuple[str, Sequence[object]]] = OrderedDict()

    async def connect(
        self, on_step: Callable[["Outputs", "Stats | None"], None], on_death: Callable[[str], None]
    ) -> "EngineInfo":
        """Waits until the model is loaded."""
        loop = asyncio.get_running_loop()
        self._on_step, self._on_death = on_step, on_death
        self._ready: asyncio.Future[EngineInfo] = loop.create_future()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=self._socket)
        return await self._ready

    def call(self, method: str, arguments: Sequence[object], name: Hashable = None) -> None:
        """Calls the engine's method with each argument, all before its next step. They travel in one pickle, so what
        they share here they share there. While the pipe is full calls wait, in order, and only the last of a `name`."""
        self.unanswered = True
        self.withdraw(name)
        self._unsent[object() if name is None else name] = method, arguments
        self._send()

    def withdraw(self, name: Hashable) -> bool:
        """True if that call was still waiting. So clients that give up on a slow engine leave nothing behind."""
        return self._unsent.pop(name, None) is not None

    def pause_writing(self) -> None:
        self._full = True

    def resume_writing(self) -> None:
        self._full = False
        self._send()

    def _send(self) -> None:
        while self._unsent and not (self._full or self._transport.is_closing()):
            _, (method, arguments) = self._unsent.popitem(last=False)
            self._transport.write(frame([(method, argument) for argument in arguments]))

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        self.unanswered = False
        for message in unframe(self._buffer):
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
