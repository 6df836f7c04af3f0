"""The copies to and from the host tier. A page has the same bytes in both tiers."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ..configs.log import log
from ..scheduler.step import Transfer
from .device import Device, Mark
from .host_memory import HostMemory

# A CUDA stream holds about 1,000 entries. The call that adds one more blocks, and all decoding would wait with it.
COPIES_IN_A_BATCH = 128
ENOUGH_ENTRIES = 512  # in a direction's stream, from which further batches wait
ENTRIES_BESIDE_COPIES = 3  # a batch's wait and its two marks
RUNNING, FAILED, DONE = range(3)  # in this order, the least over the ranks is the state of all

Least = Callable[[list[int]], list[int]]  # the smallest of each number over all ranks


class Polled(NamedTuple):
    """What holds on every rank."""

    ended: dict[int, float | None]  # the seconds that each transfer took, or None if it failed
    pages: int  # ready for use
    most_pages: int


@dataclass(slots=True)
class Run:
    """Pages that are neighbours in both tiers, and so take one copy."""

    device_page: int
    host_page: int
    pages: int = 1


class QueuedBatch(NamedTuple):
    start: Mark
    end: Mark
    entries: int


@dataclass(slots=True)
class Copying:
    """A transfer that has begun."""

    to_host: bool
    after: Mark  # the last step that may touch its pages
    waiting: list[Run]
    queued: deque[QueuedBatch] = field(default_factory=deque)
    seconds: float = 0.0  # of the batches that have ended
    failed: bool = False

    @property
    def state(self) -> int:
        return RUNNING if self.waiting or self.queued else FAILED if self.failed else DONE


class HostTier:
    """Transfers in one direction run in order. A long one advances only as `poll` is called."""

    def __init__(self, device: Device, arena: Tensor, most_bytes: int, least: Least) -> None:
        self._device, self._arena, self._least = device, arena, least
        self.memory = HostMemory(device, arena.shape[1], most_bytes)
        self._copying: dict[int, Copying] = {}

    def start(self, transfers: Sequence[Transfer]) -> None:
        after = self._device.mark()
        for transfer in transfers:
            self._copying[transfer.id] = Copying(transfer.to_host, after, self._find_runs(transfer.pages))
        self._queue_batches()

    def poll(self, wait: bool, wanted_pages: int) -> Polled:
        """`wait` waits for the oldest batch of copies. The tier grows toward `wanted_pages` in the background."""
        self.memory.grow(wanted_pages)
        if wait and (oldest := next((each for each in self._copying.values() if each.queued), None)):
            oldest.queued[0].end.synchronize()
        for copying in self._copying.values():
            while copying.queued and copying.queued[0].end.query():
                start, end, _ = copying.queued.popleft()
                copying.seconds += start.elapsed_time(end) / 1000
        self._queue_batches()
        own_states = [copying.state for copying in self._copying.values()]
        *states, pages, most_pages = self._least([*own_states, len(self.memory.pages), self.memory.most_pages])
        ended = {}
        for transfer, state in zip(list(self._copying), states, strict=True):
            if state != RUNNING:
                copying = self._copying.pop(transfer)
                ended[transfer] = copying.seconds if state == DONE else None
        return Polled(ended, pages, most_pages)

    def close(self) -> None:
        self.memory.close()
        for copying in self._copying.values():
            for batch in copying.queued:
                batch.end.synchronize()

    def _find_runs(self, pages: list[tuple[int, int]]) -> list[Run]:
        runs: list[Run] = []
        for device_page, host_page in sorted(pages):
            last, (_, row) = runs[-1] if runs else None, self.memory.pages[host_page]
            starts_a_slab = row == 0
            if (
                last
                and not starts_a_slab
                and device_page - last.device_page == host_page - last.host_page == last.pages
            ):
                last.pages += 1
            else:
                runs.append(Run(device_page, host_page))
        return runs

    def _queue_batches(self) -> None:
        for to_host in (False, True):
            transfers = [copying for copying in self._copying.values() if copying.to_host == to_host]
            entries = sum(batch.entries for copying in transfers for batch in copying.queued)
            for copying in transfers:
                while copying.waiting and entries < ENOUGH_ENTRIES:
                    entries += self._queue_batch(copying)

    def _queue_batch(self, copying: Copying) -> int:
        """Returns the entries that it added to the stream."""
        runs, copying.waiting = copying.waiting[:COPIES_IN_A_BATCH], copying.waiting[COPIES_IN_A_BATCH:]
        copies = []
        for run in runs:
            slab, row = self.memory.pages[run.host_page]
            on_host, on_device = slab[row : row + run.pages], self._arena[run.device_page : run.device_page + run.pages]
            copies.append((on_host, on_device) if copying.to_host else (on_device, on_host))
        try:
            marks = self._device.transfer(copies, copying.to_host, copying.after)
        except RuntimeError as error:
            log.warning("A copy between the tiers failed, so its pages will be computed again: %s", error)
            copying.waiting, copying.failed = [], True
            return 0
        copying.queued.append(batch := QueuedBatch(*marks, len(copies) + ENTRIES_BESIDE_COPIES))
        return batch.entries
