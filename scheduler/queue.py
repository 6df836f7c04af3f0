"""The order in which waiting sequences are admitted."""

from bisect import insort
from collections.abc import Callable

from .sequence import Sequence

HEAD_START = 64  # places that a wholly cached prompt gains, and so the most that can overtake any other
RANKING_INTERVAL = 16  # steps; matching every waiting prompt at every step would cost more than it saves
RANKED_TOKENS = 1 << 16  # matched in one ranking


def _order(sequence: Sequence) -> tuple[int, int, int]:
    return sequence.priority, sequence.place, sequence.arrival


class WaitingQueue:
    def __init__(self, cached_tokens: Callable[[Sequence], int]) -> None:
        self.sequences: list[Sequence] = []
        self._cached_tokens = cached_tokens
        self._ranked_at = -RANKING_INTERVAL

    def add(self, sequence: Sequence) -> None:
        # A preempted sequence has a reader waiting in mid-answer, so it goes before any newer one.
        sequence.place = sequence.arrival - (0 if sequence.cached is None else HEAD_START)
        insort(self.sequences, sequence, key=_order)

    def first(self, step: int) -> Sequence:
        if len(self.sequences) > 1 and step >= self._ranked_at + RANKING_INTERVAL:
            self._ranked_at = step
            matched = 0
            for sequence in self.sequences[:HEAD_START]:
                if matched < RANKED_TOKENS and sequence.arrival - sequence.place < HEAD_START // 2:
                    matched += (cached := self._cached_tokens(sequence))
                    sequence.place = sequence.arrival - HEAD_START * cached // len(sequence.tokens)
            self.sequences.sort(key=_order)
        return self.sequences[0]
