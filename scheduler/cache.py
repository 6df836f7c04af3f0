"""The pages that each sequence holds: found in the index, allocated, published and released."""

from collections.abc import Iterable
from collections.abc import Sequence as Many
from enum import Enum, auto
from itertools import takewhile

from ..configs.retention import PAGE_TOKENS, Retention, pages_for
from .offload import Offload
from .pool import Pool
from .prefix import ABSENT, DEVICE, Hit, Node, PrefixIndex, page_key
from .sequence import Sequence

STEP_COST = 1 / 8  # of the token budget: about what one more step costs, whatever is in it


class Room(Enum):
    NOW = auto()
    SOON = auto()  # once a transfer or a step ends
    NONE = auto()  # not before a sequence gives pages up


class PageCache:
    def __init__(self, lanes: Many[Retention], pages: int, chunk: int, caching: bool, whole_pages: bool) -> None:
        self.lanes, self.chunk, self.caching = lanes, chunk, caching
        self.whole_pages = whole_pages
        self.pool = Pool(DEVICE, pages)
        self.index = PrefixIndex(lanes)
        self.offload = Offload(self.pool, 2 * pages_for(chunk) * len(lanes))  # outruns the largest steps
        self.parked: dict[int, Sequence] = {}  # by the transfer that it waits for
        # For the step being built.
        self.edits: list[tuple[int, int, int, int]] = []
        self.copies: list[tuple[int, int]] = []

    @property
    def available(self) -> int:
        return self.pool.available + self.offload.saving

    def owed(self, sequence: Sequence) -> int:
        """Pages that a running sequence needs beyond those it holds, to compute the tokens it knows."""
        return sum(
            max(0, rule.peak_pages(sequence.known, self.chunk) - len(pages) + pages.count(ABSENT))
            for rule, pages in zip(self.lanes, sequence.pages, strict=True)
        )

    def peak_pages(self, sequence: Sequence) -> int:
        """The most that it holds, to compute the tokens it knows."""
        return sum(rule.peak_pages(sequence.known, self.chunk) for rule in self.lanes)

    def pages_to_admit(self, sequence: Sequence) -> int:
        """How many of the available pages a waiting sequence would take."""
        return self.peak_pages(sequence) - self._free_of_charge(self.lookup(sequence, whole_pages=True))

    def page_share(self, sequence: Sequence) -> float:
        """A running sequence's `peak_pages`, with a prefix that others hold too divided among them. An estimate."""
        last_inherited = sequence.pages[0][sequence.inherited - 1] if sequence.inherited else ABSENT
        holders = 1 if last_inherited == ABSENT else self.pool.holders[last_inherited]
        return self.peak_pages(sequence) * (1 - sequence.inherited / pages_for(sequence.known) * (1 - 1 / holders))

    def is_computed_next(self, sequence: Sequence, leader: Sequence) -> bool:
        """Whether the next page that the leader computes is one that the waiting sequence could then reuse."""
        end = (leader.computed // PAGE_TOKENS + 1) * PAGE_TOKENS
        if (
            not self.caching
            or leader.owner != sequence.owner
            or not (sequence.expected_hit or 0) < end <= sequence.reusable
        ):
            return False
        # The last page first: most pairs differ there, and the whole prefix may be long.
        return all(sequence.tokens[start:end] == leader.tokens[start:end] for start in (end - PAGE_TOKENS, 0))

    def lookup(self, sequence: Sequence, whole_pages: bool = False) -> Hit:
        query = sequence.owner, sequence.tokens, sequence.reusable, whole_pages or self.whole_pages
        hit = self.index.match(*query)
        if self.offload.host.size and (loads := len(self._split(hit)[1])):
            near = self.index.match(*query, use_host=False)
            return hit if self.offload.pays(loads, hit.tokens - near.tokens) else near
        return hit

    def admit(self, sequence: Sequence, slot: int, reserved: int, queue: Iterable[Sequence]) -> Room:
        """Gives a sequence its cached prefix, if all of its tokens fit beside `reserved` pages.

        `queue` is the sequence and those that would be admitted after it.
        """
        hit = self.lookup(sequence)
        if self._pays_to_wait(sequence, hit, queue):
            return Room.SOON
        need = reserved + self.peak_pages(sequence)
        if hit.tokens % PAGE_TOKENS and not self._fits(hit, need + len(self.lanes)):
            # A page that is copied in part is held beside its copy for a moment. Go without.
            hit = self.lookup(sequence, whole_pages=True)
        if not self._fits(hit, need):
            return Room.NONE
        resident, loads = self._split(hit)
        if not self.offload.loading.isdisjoint(resident):
            return Room.SOON
        for page in resident:
            self.pool.hold(page)
        if not self.offload.is_clear(len(loads)):
            for page in reversed(resident):
                self.pool.release(page)
            return Room.SOON
        if loads:
            self.parked[self.offload.load(loads)] = sequence
            sequence.loading = True
        if sequence.cached is None:
            sequence.cached = hit.tokens
            sequence.restored = min(hit.tokens, len({node for node, _ in loads}) * PAGE_TOKENS)
        self._attach(sequence, slot, hit)
        return Room.NOW

    def new_pages(self, sequence: Sequence, end: int) -> list[tuple[int, int]]:
        """The (lane, index) of each page that a row up to `end` has to take."""
        return [
            (lane, index)
            for index in range(sequence.capacity // PAGE_TOKENS, pages_for(end))
            for lane, kept in enumerate(sequence.kept_from)
            if index not in range(pages_for(self.lanes[lane].sink), kept)
        ]

    def extend(self, sequence: Sequence, end: int) -> Room:
        """Makes room for a row that computes up to `end`, and publishes the pages that it fills."""
        self._slide_windows(sequence)
        missing, wanted = range(sequence.capacity // PAGE_TOKENS, pages_for(end)), self.new_pages(sequence, end)
        if len(wanted) > self.available:
            return Room.NONE
        if not self.offload.is_clear(len(wanted)):
            return Room.SOON
        for pages in sequence.pages:
            pages += [ABSENT] * len(missing)
        for lane, index in wanted:
            sequence.pages[lane][index] = page = self.pool.take()
            self.edits.append((lane, sequence.slot, index, page))
        sequence.capacity += len(missing) * PAGE_TOKENS
        if sequence.borrowed:
            for source, pages in zip(sequence.borrowed, sequence.pages, strict=True):
                self.copies.append((source, pages[sequence.inherited]))
                self.pool.release(source)  # safe: copies run in order, before any other write
            sequence.borrowed = []
        self.index.unwritten.update(self._publish(sequence, min(end, len(sequence.tokens)), whole_only=True))
        return Room.NOW

    def release(self, sequence: Sequence, failed: bool = False) -> None:
        """What the sequence computed stays in the index, unless it failed."""
        if failed:
            for node in sequence.path[sequence.inherited + 1 :]:
                self.offload.forget(node)
            del sequence.path[:-1]
        elif not sequence.borrowed:
            self._publish(sequence, min(sequence.computed, len(sequence.tokens)), self.whole_pages)
        for page in sequence.borrowed:
            self.pool.release(page)
        # Last pages first, so that eviction takes a prefix from its end.
        for index in reversed(range(sequence.capacity // PAGE_TOKENS)):
            for lane in range(len(self.lanes)):
                self._let_go(sequence, lane, index)
        if sequence.path:
            sequence.path[-1].pins -= 1
            sequence.path[-1].prune()
        if sequence.loading:
            self.parked = {transfer: other for transfer, other in self.parked.items() if other is not sequence}

    def forget_tenant(self, tenant: str) -> None:
        for node in list(self.index.detach_tenant(tenant).subtree()):
            self.offload.forget(node)

    def _pays_to_wait(self, sequence: Sequence, hit: Hit, queue: Iterable[Sequence]) -> bool:
        """A burst's prefix may end inside a page that this step writes, which only the next step can copy."""
        if self.whole_pages or not (gain := self.index.gain_by_waiting(hit, sequence.tokens, sequence.reusable)):
            return False
        span = slice(max(0, hit.tokens - PAGE_TOKENS), hit.tokens + gain)
        burst = takewhile(lambda other: other.tokens[span] == sequence.tokens[span], queue)
        return gain * sum(1 for _ in burst) >= STEP_COST * self.chunk

    def _split(self, hit: Hit) -> tuple[list[int], list[tuple[Node, int]]]:
        """The pages that a hit needs: those on the device, and the (node, lane) of those to load."""
        resident, loads = [], []
        for lane, rule in enumerate(self.lanes):
            for index in rule.needed_pages(hit.tokens, hit.tokens):
                if (page := hit.nodes[index].pages[DEVICE][lane]) == ABSENT:
                    loads.append((hit.nodes[index], lane))
                else:
                    resident.append(page)
        return resident, loads

    def _fits(self, hit: Hit, need: int) -> bool:
        return need <= self.available or need - self._free_of_charge(hit) <= self.pool.available

    def _free_of_charge(self, hit: Hit) -> int:
        """Whole pages that others hold anyway cost nothing, unless a window will replace them with new ones."""
        return sum(
            (page := node.pages[DEVICE][lane]) != ABSENT and self.pool.holders[page] > 0
            for lane, rule in enumerate(self.lanes)
            if rule.is_full
            for node in hit.nodes[: hit.tokens // PAGE_TOKENS]
        )

    def _attach(self, sequence: Sequence, slot: int, hit: Hit) -> None:
        whole = hit.tokens // PAGE_TOKENS
        sequence.slot, sequence.inherited = slot, whole
        sequence.capacity, sequence.computed = whole * PAGE_TOKENS, hit.tokens
        for lane, rule in enumerate(self.lanes):
            pages = [ABSENT] * len(hit.nodes)
            for index in rule.needed_pages(hit.tokens, hit.tokens):
                pages[index] = hit.nodes[index].pages[DEVICE][lane]
            sequence.borrowed += pages[whole:]
            sequence.pages.append(pages[:whole])
            sequence.kept_from.append(rule.dropped_pages(hit.tokens).stop)
            self.edits += [(lane, slot, index, page) for index, page in enumerate(pages[:whole]) if page != ABSENT]
        if self.caching:
            sequence.path = [self.index.root(sequence.owner), *hit.nodes[:whole]]
            sequence.path[-1].pins += 1

    def _slide_windows(self, sequence: Sequence) -> None:
        for lane, rule in enumerate(self.lanes):
            if not rule.is_full:
                stop = rule.dropped_pages(sequence.computed).stop
                for index in range(sequence.kept_from[lane], stop):
                    self._let_go(sequence, lane, index)
                sequence.kept_from[lane] = stop

    def _publish(self, sequence: Sequence, end: int, whole_only: bool) -> list[Node]:
        """Indexes the pages of the first `end` tokens. Returns the nodes that gained a page."""
        path, gained = sequence.path, []
        for index in range(len(path) - 1, end // PAGE_TOKENS if whole_only else pages_for(end)) if path else ():
            path.append(node := path[-1].child(page_key(sequence.tokens, index, end)))
            path[-2].pins -= 1
            node.pins += 1
            for lane, pages in enumerate(sequence.pages):
                if node.pages[DEVICE][lane] == ABSENT and pages[index] != ABSENT:
                    self.pool.link(pages[index], node, lane)
                    gained.append(node)
        return gained

    def _let_go(self, sequence: Sequence, lane: int, index: int) -> None:
        if (page := sequence.pages[lane][index]) == ABSENT:
            return
        sequence.pages[lane][index] = ABSENT
        if sequence.inherited <= index < len(sequence.path) - 1:
            # Another sequence may have indexed these tokens first. Keep one page, as recent as its children.
            node = sequence.path[index + 1]
            if (indexed := node.pages[DEVICE][lane]) == ABSENT:
                self.pool.link(page, node, lane)
            elif indexed != page:
                self.pool.touch(indexed)
        self.pool.release(page)
