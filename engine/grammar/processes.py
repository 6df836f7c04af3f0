"""The engine's handles on the grammars' processes. Nothing here blocks."""

import contextlib
import os
import selectors
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator

from ..pipes import frame, unframe
from .messages import Report

COMMAND = [sys.executable, "-P", "-m", "octavo.engine.grammar.forker"]
# A thread's own arena would reserve 64 MiB of a grammar's memory.
ENVIRONMENT = {"MALLOC_ARENA_MAX": "1", "TOKENIZERS_PARALLELISM": "false", "RUST_BACKTRACE": "0"}


class Forker:
    """Its process (`forker.py`) starts with the first grammar, and again if it has died."""

    def __init__(self, tokenizer_file: bytes, vocab_size: int) -> None:
        self._tokenizer_file, self._vocab_size = tokenizer_file, vocab_size
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def fork(self) -> socket.socket:
        """The socket of a new process, which ends when it is closed."""
        if self._running and self._running[0].poll() is not None:
            self.close()
        self._running = self._running or self._start()
        ours, theirs = socket.socketpair()
        with theirs:
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
            socket.send_fds(self._running[1], [b"."], [theirs.fileno()])
        ours.setblocking(False)
        return ours

    def close(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            pipe.close()
            process.wait()

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [*COMMAND, str(theirs.fileno()), str(self._vocab_size)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=os.environ | ENVIRONMENT,
                pass_fds=[theirs.fileno()],
            )

        def send_tokenizer(file: bytes) -> None:
            assert process.stdin
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(file)

        threading.Thread(target=send_tokenizer, args=[self._tokenizer_file], daemon=True).start()
        ours.setblocking(False)
        return process, ours


class Process:
    """One grammar's process (`matching.py`). `selector` gives it when there is something to exchange."""

    def __init__(self, pipe: socket.socket, selector: selectors.BaseSelector) -> None:
        self._pipe, self._selector = pipe, selector
        self._unsent, self._unread = bytearray(), bytearray()
        self.ended_by: int | None = None  # a signal's number, or 0 if none is known
        selector.register(pipe, selectors.EVENT_READ, self)

    def send(self, message: object) -> None:
        self._unsent += frame(message)
        self._write()

    def exchange(self) -> Iterator[Report]:
        if self._unsent:
            self._write()
        try:
            data = self._pipe.recv(1 << 18)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            self.ended_by = self._unread[-1] if self._unread else 0
        self._unread += data
        yield from unframe(self._unread)

    def close(self) -> None:
        self._selector.unregister(self._pipe)
        self._pipe.close()

    def _write(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):  # reading tells of the process's end
            del self._unsent[: self._pipe.send(self._unsent, socket.MSG_NOSIGNAL)]
        self._selector.modify(self._pipe, selectors.EVENT_READ | selectors.EVENT_WRITE * bool(self._unsent), self)
