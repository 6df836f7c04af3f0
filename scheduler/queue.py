"""One tenant's waiting sequences, in order: by priority, then by age, with a head start for a cached prompt."""

from bisect import insort
from collections.abc import Callable

from .sequence import Sequence

HEAD_START = 64  # places that a wholly cached prompt gains, and so the length of the front that may be reordered
RANKING_INTERVAL = 16  # steps; matching every waiting prompt at every step would cost more than it saves
RANKED_TOKENS = 1 << 16  # matched in one step


def order(sequence: Sequence) -> tuple[int, int, int]:
    return sequence.priority, sequence.place, sequence.arrival


class WaitingQueue:
    def __init__(self, cached_tokens: Callable[[Sequence], int]) -> None:
        self.sequences: list[Sequence] = []
        self._cached_tokens = cached_tokens
        self._ranked_at = -RANKING_INTERVAL

    def add(self, sequence: Sequence) -> None:
        # A preempted sequence has a reader waiting in mid-answer, so it goes before any newer one.
        sequence.place = sequence.arrival - (0 if sequence.cached is None else HEAD_START)
        sequence.expected_hit = None
        insort(self.sequences, sequence, key=order)

    def put_first(self, sequence: Sequence) -> None:
        """Within its priority."""
        sequence.place = min(other.place for other in self.sequences) - 1
        self.sequences.sort(key=order)

    def ranked_front(self, step: int) -> list[Sequence]:
        """The first sequences, once newcomers and, now and then, the others have been matched against the cache."""
        if is_stale := step >= self._ranked_at + RANKING_INTERVAL:
            self._ranked_at = step
        front, matched = self.sequences[:HEAD_START], 0
        newcomers = [sequence for sequence in front if sequence.expected_hit is None]
        for sequence in dict.fromkeys(newcomers + front) if is_stale else newcomers:
            if matched < RANKED_TOKENS and sequence.arrival - sequence.place < HEAD_START // 2:
                sequence.expected_hit = self._cached_tokens(sequence)
                head_start = HEAD_START * sequence.expected_hit // sequence.known
                sequence.place = min(sequence.place, sequence.arrival - head_start)
                matched += sequence.expected_hit
        if matched or is_stale:
            self.sequences.sort(key=order)
        return self.sequences[:HEAD_START]
