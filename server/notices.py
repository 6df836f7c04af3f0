"""Log lines about what clients cause, at a rate that clients cannot raise."""

import asyncio

from ..configs.log import log

QUIET_SECONDS = 60


class Notices:
    """A text is logged at once, and its repeats as one line a minute."""

    def __init__(self) -> None:
        self._repeats: dict[str, int] = {}

    def note(self, text: str) -> None:
        """`text` is one of a fixed few, with nothing of the client's in it."""
        if text in self._repeats:
            self._repeats[text] += 1
        else:
            self._log(text, "")

    def _log(self, text: str, count: str) -> None:
        log.warning("%s%s", text, count)
        self._repeats[text] = 0
        asyncio.get_running_loop().call_later(QUIET_SECONDS, self._log_repeats, text)

    def _log_repeats(self, text: str) -> None:
        if repeats := self._repeats.pop(text):
            self._log(text, f" ({repeats:,} more in {QUIET_SECONDS} s)")
