"""What every test of a costly request checks: another key is served meanwhile, and memory stays under a cap."""

import contextlib
import re
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from .serving import script

KEYS = "--api-key", "key-one", "--api-key", "key-two"
OTHER_KEY = {"authorization": "Bearer key-two"}
TEXT = "Meanwhile, in another stream."


def status_mib(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


@contextlib.contextmanager
def memory_cap(pid, mib):
    """Fails if the process's resident memory grows by more. Well past that, its allocations fail."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    before, limits = status_mib(pid, "VmRSS"), resource.prlimit(pid, resource.RLIMIT_DATA)
    resource.prlimit(pid, resource.RLIMIT_DATA, ((status_mib(pid, "VmData") + mib + 1024) << 20, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_DATA, limits)
    assert status_mib(pid, "VmHWM") - before <= mib


@contextlib.contextmanager
def suspended(process):
    """Resumes it in any case, or it would outlive a failed test."""
    process.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


@contextlib.contextmanager
def harmless(server, mib=64):
    """From before the block until after it, key-two streams from a scripted engine, and each stream must be whole."""
    body = {"prompt": "a", "max_tokens": 100, "stream": True} | script(TEXT, pause=0.005)
    started, ended = threading.Event(), threading.Event()

    def stream():
        while not ended.is_set():
            with contextlib.closing(server.send("/v1/completions", body, OTHER_KEY)) as connection:
                response = connection.getresponse()
                started.set()
                events = response.read()
            assert b"".join(re.findall(rb'"text":"(.*?)"', events)) == TEXT.encode(), events
            assert b'"finish_reason":"stop"' in events

    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(stream)
        try:
            assert started.wait(60)
            with memory_cap(server.process.pid, mib), memory_cap(server.engine.pid, mib):
                yield
        finally:
            ended.set()
        streaming.result()
