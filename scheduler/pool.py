"""One tier's pages. The pool knows lifetimes, not shapes."""

from collections import OrderedDict

from .prefix import ABSENT, Node


class Pool:
    """A page is free, held (by sequences or transfers), or kept only by the index: idle or spare."""

    def __init__(self, tier: int, size: int) -> None:
        self.tier = tier
        self.holders: list[int] = []
        self.free: list[int] = []
        self.entries: dict[int, tuple[Node, int]] = {}  # the node and lane of each indexed page
        self.idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.spare: OrderedDict[int, None] = OrderedDict()  # evicted before any idle page
        self.shared = 0
        self.grow(size)

    @property
    def size(self) -> int:
        return len(self.holders)

    @property
    def available(self) -> int:
        return len(self.free) + len(self.spare) + len(self.idle)

    def grow(self, size: int) -> None:
        # Low pages go first, so that memory which is never needed is never touched.
        self.free[:0] = reversed(range(self.size, size))
        self.holders += [0] * (size - self.size)

    def take(self) -> int:
        if not self.free:
            self.unlink(next(iter(self.spare or self.idle)))
        page = self.free.pop()
        self.holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        self.holders[page] += 1
        if self.holders[page] == 1:
            del (self.idle if page in self.idle else self.spare)[page]
        elif self.holders[page] == 2:
            self.shared += 1

    def release(self, page: int, spare: bool = False) -> None:
        self.holders[page] -= 1
        if self.holders[page] == 1:
            self.shared -= 1
        elif self.holders[page] == 0:
            if page in self.entries:
                (self.spare if spare else self.idle)[page] = None
            else:
                self.free.append(page)

    def touch(self, page: int) -> None:
        self.hold(page)
        self.release(page)

    def link(self, page: int, node: Node, lane: int) -> None:
        """Enters a held page in the index."""
        node.pages[self.tier][lane] = page
        self.entries[page] = node, lane

    def unlink(self, page: int) -> None:
        """Takes a page out of the index, if it is in."""
        if page in self.entries:
            self.hold(page)
            node, lane = self.entries.pop(page)
            node.pages[self.tier][lane] = ABSENT
            node.prune()
            self.release(page)
