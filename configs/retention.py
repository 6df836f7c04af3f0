"""Which tokens a layer attends to, and so which pages a sequence must hold."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

PAGE_TOKENS = 32
UNBOUNDED = 1 << 30


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Retention(NamedTuple):
    """The query at position i sees key j <= i if j < sink or i - recent < j.

    With no recent tokens, only the sink's pages are ever allocated.
    """

    sink: int = 0
    recent: int = UNBOUNDED

    @property
    def is_full(self) -> bool:
        return self.recent == UNBOUNDED

    @property
    def kind(self) -> str:
        """Attention is planned apart for each kind, as only full attention shares prefixes."""
        return "full" if self.is_full else "windowed"

    def dropped_pages(self, position: int) -> range:
        """The pages that no query at or after `position` reads."""
        first = pages_for(self.sink)
        stop = (position - self.recent + 1) // PAGE_TOKENS if self.recent else UNBOUNDED
        return range(first, max(first, stop))

    def needed_pages(self, start: int, end: int) -> Iterable[int]:
        """The pages of the first `end` tokens that a query at or after `start` reads."""
        dropped, count = self.dropped_pages(start), pages_for(end)
        return chain(range(min(dropped.start, count)), range(dropped.stop, count))

    def peak_pages(self, length: int, chunk: int) -> int:
        """The most pages that a sequence holds on its way to `length`, in steps of at most `chunk` tokens."""
        window = pages_for(self.recent + chunk - 2) + 1 if self.recent else 0
        return min(pages_for(length), pages_for(self.sink) + window)
