"""The host tier's memory, and the copies to and from it. A page has the same bytes in both tiers."""

import threading
from collections.abc import Callable, Sequence
from operator import getitem
from typing import NamedTuple

from torch import Tensor

from ..configs.log import log
from ..configs.machine import free_ram
from ..scheduler.step import Transfer
from .device import Device, Mark

SLAB_BYTES = 1 << 28
RUNNING, FAILED, DONE = range(3)  # in this order, the least over the ranks is the state of all

Least = Callable[[list[int]], list[int]]  # the smallest of each number over all ranks


class Polled(NamedTuple):
    """True of every rank."""

    ended: dict[int, float | None]  # the seconds that each transfer took, or None if it failed
    pages: int  # ready for use
    growing: bool


class HostTier:
    """Pinning is slow, so a thread does it slab by slab while requests are already being served."""

    def __init__(self, device: Device, arena: Tensor, nbytes: int, least: Least) -> None:
        self._device, self._arena, self._least = device, arena, least
        self.planned_pages = nbytes // arena.shape[1]
        self.pages: list[tuple[Tensor, int]] = []  # (slab, row)
        self._copying: dict[int, tuple[Mark, Mark] | None] = {}  # None if it failed
        self._closing = threading.Event()
        self.pinning = threading.Thread(target=self._pin, daemon=True)
        self.pinning.start()

    def start(self, transfers: Sequence[Transfer]) -> None:
        for transfer in transfers:
            pairs = [(self._arena[page], getitem(*self.pages[copy])) for page, copy in transfer.pages]
            copies = [(copy, page) for page, copy in pairs] if transfer.to_host else pairs
            try:
                self._copying[transfer.id] = self._device.transfer(copies, transfer.to_host)
            except RuntimeError as error:
                log.warning("A copy between the tiers failed, so its pages will be computed again: %s", error)
                self._copying[transfer.id] = None

    def poll(self, wait: bool) -> Polled:
        """`wait` waits for the oldest transfer."""
        if wait and (oldest := next(iter(self._copying.values()), None)):
            oldest[1].synchronize()
        states = [
            FAILED if marks is None else DONE if marks[1].query() else RUNNING for marks in self._copying.values()
        ]
        *states, pages, planned = self._least([*states, len(self.pages), self.planned_pages])
        ended = {}
        for transfer, state in zip(list(self._copying), states, strict=True):
            if state != RUNNING:
                marks = self._copying.pop(transfer)
                ended[transfer] = marks[0].elapsed_time(marks[1]) / 1000 if marks and state == DONE else None
        return Polled(ended, pages, pages < planned)

    def close(self) -> None:
        self._closing.set()
        self.pinning.join()
        for marks in filter(None, self._copying.values()):
            marks[1].synchronize()

    def _pin(self) -> None:
        page_bytes = self._arena.shape[1]
        # Pinned memory cannot be reclaimed, and servers that started together all counted on the same RAM.
        floor = (free_ram() - self.planned_pages * page_bytes) // 3
        while (left := self.planned_pages - len(self.pages)) and not self._closing.is_set():
            size = min(left, max(1, SLAB_BYTES // page_bytes)) * page_bytes
            try:
                if free_ram() - size < floor:
                    raise MemoryError("the RAM has run low")
                slab = self._device.allocate_host(size).view(-1, page_bytes)
            except (MemoryError, RuntimeError) as error:
                log.warning("The host tier stops at %d of %d pages: %s", len(self.pages), self.planned_pages, error)
                self.planned_pages = len(self.pages)
                return
            self.pages += [(slab, row) for row in range(len(slab))]
