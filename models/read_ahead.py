"""Brings the tensors that come next into the system's page cache, while the present one is copied."""

import contextlib
import os
import weakref
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate

from .files import Extent

WINDOW_BYTES = 1 << 29
PIECE_BYTES = 1 << 24
THREADS = 8


class ReadAhead:
    """`extents` has the bytes that each name needs, in about the order in which they will be wanted.

    No thread starts before the first `wait_for`, and they end when this object is dropped.
    """

    def __init__(self, extents: Mapping[str, Sequence[Extent]]) -> None:
        self._names, self._extents = list(extents), extents
        self._places = {name: place for place, name in enumerate(extents)}
        self._ends = list(accumulate(sum(extent.size for extent in each) for each in extents.values()))
        self._next = 0
        self._reads: dict[str, list[Future[None]]] = {}
        self._pool = ThreadPoolExecutor(THREADS, "read-ahead")
        weakref.finalize(self, self._pool.shutdown, wait=False, cancel_futures=True)

    def wait_for(self, name: str) -> None:
        """Also starts on the names that end within WINDOW_BYTES of this one. No name is read twice."""
        place = self._places[name]
        stop = bisect_right(self._ends, self._ends[place] + WINDOW_BYTES)
        for later in self._names[max(place, self._next) : stop]:
            self._reads[later] = [
                self._pool.submit(cache, Extent(file, start + done, min(PIECE_BYTES, size - done)))
                for file, start, size in self._extents[later]
                for done in range(0, size, PIECE_BYTES)
            ]
        self._next = max(self._next, stop)
        for read in self._reads.pop(name, ()):
            read.result()


def cache(extent: Extent) -> None:
    """Really reads the bytes, since `posix_fadvise` is a hint that the system cuts short, but copies none.

    An error is left for the read that needs the bytes to report.
    """
    with contextlib.suppress(OSError), open(os.devnull, "wb", buffering=0) as nowhere:
        os.sendfile(nowhere.fileno(), extent.file.descriptor, extent.start, extent.size)
