"""The host tier: which pages go there ahead of eviction, and whether bringing them back pays."""

import math
from itertools import count

from .pool import Pool
from .prefix import ABSENT, DEVICE, HOST, Node
from .step import Transfer

RESERVE_SHARE = 4  # a quarter of the device tier is kept ready for eviction


class Offload:
    """A transfer, not a sequence, holds the pages at both ends, so an abort needs no special case."""

    def __init__(self, device: Pool, saves_a_step: int) -> None:
        self._saves_a_step = saves_a_step
        self.device, self.host = device, Pool(HOST, 0)
        self.saving = 0
        self.loading: set[int] = set()  # device pages that are indexed but have not arrived
        self.in_flight: dict[int, Transfer] = {}
        self._unsent: list[Transfer] = []
        self._ids = count()
        self._demand = 0
        # The quickest seen, which is the cost without queueing.
        self.token_seconds = self.page_seconds = math.inf

    @property
    def wanted_host_pages(self) -> int:
        """Those in use, and room ahead of them from when the device tier is half full, or two steps from full."""
        room = max(self.device.size // 2, self._saves_a_step) - len(self.device.free)
        return self.host.size - len(self.host.free) + max(0, room)

    def pays(self, pages: int, tokens: int) -> bool:
        """Whether loading pages is quicker than computing the tokens that they save."""
        return self.page_seconds == math.inf or pages * self.page_seconds < tokens * self.token_seconds

    def is_clear(self, pages: int) -> bool:
        """Whether that many device pages can be taken with nothing lost. If not, they soon can."""
        if not self.host.size or pages <= len(self.device.free) + len(self.device.spare):
            return True
        self._demand = max(self._demand, pages)
        return False

    def load(self, entries: list[tuple[Node, int]]) -> int:
        """Gives each (node, lane) a device page, held for the caller too. Returns the transfer's id."""
        sources = [node.pages[HOST][lane] for node, lane in entries]
        pages = _paired_in_order(sources, [self.device.take() for _ in entries])
        for (node, lane), (source, page) in zip(entries, pages, strict=True):
            self.device.link(page, node, lane)
            self.device.hold(page)
            self.host.hold(source)
            self.loading.add(page)
        return self._begin(False, [(page, source) for source, page in pages])

    def plan(self, promised: int) -> list[Transfer]:
        """This step's transfers. `promised` pages will soon be taken by prompts that are under way."""
        device, host, saves, copies = self.device, self.host, [], []
        # The reserve is on top of what is asked for, as running rows take from it in the meantime.
        target = max(self._demand, promised) + min(device.size // RESERVE_SHARE, host.size) if host.size else 0
        while device.idle and len(device.free) + len(device.spare) + self.saving < target:
            page = next(iter(device.idle))
            node, lane = device.entries[page]
            if (copy := node.pages[HOST][lane]) != ABSENT:
                host.touch(copy)
                device.hold(page)
                device.release(page, spare=True)
            elif host.available and len(saves) < self._saves_a_step:
                device.hold(page)
                saves.append(page)
                copies.append(host.take())
                self.saving += 1
            else:
                break
        if saves:
            self._begin(True, _paired_in_order(saves, copies))
        transfers, self._unsent, self._demand = self._unsent, [], 0
        return transfers

    def finish(self, transfer_id: int, seconds: float | None) -> None:
        """`seconds` is None if the copy failed, and what it was to carry is then computed again."""
        transfer = self.in_flight.pop(transfer_id)
        if seconds is not None:
            self.page_seconds = min(self.page_seconds, seconds / len(transfer.pages))
        for page, copy in transfer.pages:
            if transfer.to_host:
                self.saving -= 1
                if seconds is not None and page in self.device.entries:
                    self.host.link(copy, *self.device.entries[page])
            else:
                self.loading.remove(page)
                if seconds is None:
                    self.device.unlink(page)
                    self.host.unlink(copy)
            # The side that was copied from is now the cheaper one to lose.
            self.device.release(page, spare=transfer.to_host)
            self.host.release(copy, spare=not transfer.to_host)

    def forget(self, node: Node) -> None:
        for pool, tier in ((self.device, DEVICE), (self.host, HOST)):
            for page in list(node.pages[tier]):
                pool.unlink(page)

    def _begin(self, to_host: bool, pages: list[tuple[int, int]]) -> int:
        transfer = Transfer(next(self._ids), to_host, pages)
        self.in_flight[transfer.id] = transfer
        self._unsent.append(transfer)
        return transfer.id


def _paired_in_order(sources: list[int], targets: list[int]) -> list[tuple[int, int]]:
    """(source, target) for each source. The lowest takes the lowest, so that neighbours can travel in one copy."""
    target_of = dict(zip(sorted(sources), sorted(targets), strict=True))
    return [(source, target_of[source]) for source in sources]
