"""What passes between a process and its child: pickles after their lengths, and the news of the parent's death.

Unpickling runs code, so these frames are for private pipes and socket pairs only. Ranks use `calls.py`.
"""

import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

HEADER = 8


def frame(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(payload).to_bytes(HEADER) + payload


def frame_bytes(buffer: bytearray) -> int:
    """Of the message that starts `buffer`."""
    return HEADER + int.from_bytes(buffer[:HEADER])


def unframe(buffer: bytearray) -> Iterator[Any]:
    """Takes the whole messages out of `buffer`."""
    while len(buffer) >= (end := frame_bytes(buffer)):
        message = pickle.loads(buffer[HEADER:end])
        del buffer[:end]
        yield message


def on_parent_death(end: Callable[[], object]) -> None:
    """In a thread, so that no long step or download outlives the parent, which holds standard input open."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        end()

    threading.Thread(target=watch, daemon=True).start()
