"""The host tier's pinned memory."""

import threading

from torch import Tensor

from ..configs.log import log
from ..configs.machine import free_ram
from .device import Device

SLAB_BYTES = 1 << 28


class HostMemory:
    """Pinning is slow and holds locks that launches need, so a thread does it slab by slab, as far as it is asked."""

    def __init__(self, device: Device, page_bytes: int, most_bytes: int) -> None:
        self._device, self._page_bytes = device, page_bytes
        self.most_pages = most_bytes // page_bytes  # lowered if pinning fails
        self.pages: list[tuple[Tensor, int]] = []  # (slab, row) of each page that is ready
        self._wanted_pages = 0
        # Pinned memory cannot be reclaimed, and servers that started together all counted on the same RAM.
        self._least_free_ram = (free_ram() - most_bytes) // 3
        self._pinning: threading.Thread | None = None

    def grow(self, pages: int) -> None:
        """Returns at once. A call may just miss the thread as it ends, so ask again until the pages are there."""
        self._wanted_pages = max(self._wanted_pages, pages)
        if self._is_short() and not (self._pinning and self._pinning.is_alive()):
            self._pinning = threading.Thread(target=self._pin, daemon=True)
            self._pinning.start()

    def wait(self) -> None:
        """Until the pinning that is under way has ended."""
        if self._pinning:
            self._pinning.join()

    def close(self) -> None:
        self._wanted_pages = 0
        self.wait()

    def _is_short(self) -> bool:
        return len(self.pages) < min(self._wanted_pages, self.most_pages)

    def _pin(self) -> None:
        while self._is_short():
            size = min(self.most_pages - len(self.pages), max(1, SLAB_BYTES // self._page_bytes)) * self._page_bytes
            try:
                if free_ram() - size < self._least_free_ram:
                    raise MemoryError("the RAM has run low")
                slab = self._device.allocate_host(size).view(-1, self._page_bytes)
            except (MemoryError, RuntimeError) as error:
                log.warning("The host tier stops at %d of %d pages: %s", len(self.pages), self.most_pages, error)
                self.most_pages = len(self.pages)
                return
            self.pages += [(slab, row) for row in range(len(slab))]
