"""The engine's process: takes the front's calls, steps, and sends back what the steps gave."""

import gc
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..configs.errors import OctavoError
from ..configs.log import log, show_log
from ..configs.settings import EngineSettings
from .messages import Outputs
from .pipes import frame, on_parent_death, unframe

if TYPE_CHECKING:
    from .engine import Engine

STATS_SECONDS = 0.1
RECEIVE_SECONDS = 0.05  # between two steps, so that a flood of calls cannot hold up the running sequences
# Waking the front takes a core from the kernels, so on a CPU the tokens of quick steps travel together.
# First tokens, last tokens and logprobs never wait.
CPU_GATHER_SECONDS = 0.02


def host(build: Callable[[EngineSettings], "Engine"]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # service managers signal every process; the front drains
    on_parent_death(lambda: os.killpg(0, signal.SIGKILL))
    show_log(int(sys.argv[2]))
    pipe = socket.socket(fileno=int(sys.argv[1]))
    pipe.set_inheritable(False)  # ranks that held it open would hide this process's death
    buffer = bytearray()
    readable = select.poll()
    readable.register(pipe, select.POLLIN)

    def receive(wait: bool) -> list[Any]:
        messages, until = [], time.monotonic() + RECEIVE_SECONDS
        while (wait and not messages) or (readable.poll(0) and time.monotonic() < until):
            if not (data := pipe.recv(1 << 18)):
                raise ConnectionResetError
            buffer.extend(data)
            messages += unframe(buffer)
        return messages

    try:
        engine = build(*receive(wait=True))
        gc.freeze()  # the libraries' objects would make every full collection a long pause
        pipe.sendall(frame(engine.info))
        _step_forever(engine, receive, pipe)
    except OctavoError as error:
        pipe.sendall(frame(str(error)))
    except Exception as error:
        if not (isinstance(error, ConnectionError) and readable.poll(0)):  # the front has gone
            log.exception("The engine failed.")
            pipe.sendall(frame(f"The engine failed with {type(error).__name__}; the log has the details."))
    os._exit(1)


def _step_forever(engine: "Engine", receive: Callable[[bool], list[Any]], pipe: socket.socket) -> None:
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
            pipe.sendall(frame((outputs, stats)))
            gathered, sent_at, stats_at = following, now, now if stats else stats_at
        while not (messages := receive(False)) and idle and engine.prepare():
            pass
        for calls in messages or (receive(True) if idle else ()):
            for method, argument in calls:
                getattr(engine, method)(argument)


def _build(settings: EngineSettings) -> "Engine":
    from .engine import Engine  # slow, so only once the front is being watched

    return Engine(settings)


if __name__ == "__main__":
    host(_build)
