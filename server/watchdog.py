"""Tells a stalled engine from an idle or a busy one."""

from ..engine.messages import Stats


class Watchdog:
    """Two clocks, and a client that gives up resets neither. They count ticks, so a suspended machine adds nothing."""

    def __init__(self) -> None:
        self._messages = self._computed = 0
        self._silent = 0.0  # the engine owes a message and sends none
        self._fruitless = 0.0  # it has sequences to compute, and has computed none

    def tick(self, seconds: float, messages: int, awaited: bool, stats: Stats) -> float:
        """How long the engine has stalled. It has sent `messages` so far, and `awaited` says that one is due."""
        sequences = stats.running + stats.waiting
        self._silent = self._silent + seconds if (awaited or sequences) and messages == self._messages else 0.0
        if stats.computed_tokens != self._computed:
            self._fruitless = 0.0
        elif sequences > stats.compiling:
            self._fruitless += seconds
        self._messages, self._computed = messages, stats.computed_tokens
        return max(self._silent, self._fruitless)
