"""The process that loads the tokenizer once, and forks a process for each socket that the engine sends it.

It runs no grammar itself. It kills a child whose socket the engine closes, and all of them when the engine ends.
When a child ends by itself, the last byte on its socket is the number of the signal that ended it.
"""

import contextlib
import gc
import os
import resource
import select
import signal
import socket
import sys

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from ...configs.vocabulary import synthetic_tokenizer
from .matching import Matching

END = "<|end of grammar|>"


def load_tokenizer(file: bytes, vocab_size: int) -> LLTokenizer:
    """`file` is tokenizer.json, or empty for the stand-in."""
    tokenizer = Tokenizer.from_buffer(file) if file else synthetic_tokenizer(vocab_size)
    # Stop ids differ by request, so llguidance gets an end token of its own, which is never allowed.
    tokenizer.add_special_tokens([END])
    end, text = tokenizer.token_to_id(END), tokenizer.to_str()
    assert end is not None
    del tokenizer  # llguidance's copy then takes the same memory
    return LLTokenizer(text, n_vocab=max(vocab_size, end + 1), eos_token=end)


def serve(engine: socket.socket, tokenizer: LLTokenizer) -> None:
    children: dict[int, socket.socket] = {}  # by pid, which stays theirs until they are waited for
    signals, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    events = select.poll()
    events.register(engine, select.POLLIN)
    events.register(signals, select.POLLIN)
    try:
        while True:
            ready = dict(events.poll())
            for pid, pipe in list(children.items()):
                if pipe.fileno() in ready:
                    os.kill(pid, signal.SIGKILL)
                    events.unregister(pipe)
                    children.pop(pid).close()
            if signals.fileno() in ready:
                signals.recv(1 << 12)
                for pid, status in _ended():
                    if pipe := children.pop(pid, None):
                        events.unregister(pipe)
                        with pipe, contextlib.suppress(OSError):
                            pipe.send(bytes([os.WTERMSIG(status)]), socket.MSG_DONTWAIT)
            if engine.fileno() in ready:
                message, descriptors, *_ = socket.recv_fds(engine, 1, 1)
                if not message:
                    return
                for pipe in (socket.socket(fileno=descriptor) for descriptor in descriptors):
                    try:
                        children[_fork(pipe, tokenizer)] = pipe
                        events.register(pipe, 0)  # only for a hang-up
                    except OSError:
                        pipe.close()
    finally:
        signal.set_wakeup_fd(-1)
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)


def _ended() -> list[tuple[int, int]]:
    ended = []
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append(child)
    return ended


def _fork(pipe: socket.socket, tokenizer: LLTokenizer) -> int:
    if pid := os.fork():
        return pid
    try:
        signal.set_wakeup_fd(-1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Rust's last words may quote the grammar
        os.closerange(3, pipe.fileno())
        os.closerange(pipe.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        Matching(pipe, tokenizer).serve()
    except MemoryError:
        os.abort()  # as Rust does
    finally:
        os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the engine decides when this ends
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    engine, vocab_size = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    try:
        tokenizer = load_tokenizer(sys.stdin.buffer.read(), vocab_size)
    except Exception as error:  # tokenizers raises plain Exceptions
        sys.exit(f"Constraints cannot use this tokenizer: {error}")
    gc.freeze()  # a child's collections would copy every page
    serve(engine, tokenizer)


if __name__ == "__main__":
    main()
