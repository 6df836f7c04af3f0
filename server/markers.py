"""Finds fixed strings in text that arrives in pieces, at a cost for each character that does not grow with them."""

import bisect
from collections.abc import Iterable

# With so few markers and little held back, or so many new characters, searching for each marker is the quicker way.
FEW_MARKERS = 8
LONG_PIECE = 256


class Markers:
    """Sorted for searching. Any number of scanners may share one. Empty strings are left out."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._sorted = sorted(set(filter(None, markers)))
        self._longest = max(map(len, self._sorted), default=0)
        self.initials = {marker[0] for marker in self._sorted}
        self._finals = {marker[-1] for marker in self._sorted}
        # None of these starts with another, so only the one that sorts just before a text can start it.
        self._backwards: list[str] = []
        for backward in sorted(marker[::-1] for marker in self._sorted):
            if not (self._backwards and backward.startswith(self._backwards[-1])):
                self._backwards.append(backward)

    def first(self, text: str, new: int) -> tuple[int, str] | None:
        """Of the markers that end in `text[new:]`, the one that starts first, and where."""
        if (len(self._sorted) <= FEW_MARKERS and new < LONG_PIECE) or len(text) - new >= LONG_PIECE:
            for marker in self._sorted:
                if marker in text:
                    break
            else:
                return None
        elif not any(text[end] in self._finals and self._ends_at(text, end) for end in range(new, len(text))):
            return None
        found = ((text.find(marker, max(0, new - len(marker) + 1)), marker) for marker in self._sorted)
        return min((each for each in found if each[0] >= 0), default=None)

    def unfinished_from(self, text: str) -> int:
        """Where the longest ending starts that more text could make a marker."""
        length = len(text)
        for start in range(length - self._longest + 1 if length >= self._longest else 0, length):
            if text[start] in self.initials:
                after = bisect.bisect_right(self._sorted, ending := text[start:])
                if after < len(self._sorted) and self._sorted[after].startswith(ending):
                    return start
        return length

    def _ends_at(self, text: str, end: int) -> bool:
        backward = text[end::-1]
        after = bisect.bisect_right(self._backwards, backward)
        return after > 0 and backward.startswith(self._backwards[after - 1])


class MarkerScanner:
    """Passes text through, but holds back an ending that may yet become a marker."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self.held = ""

    def feed(self, text: str, armed: bool = True) -> tuple[str, str, str]:
        """Like `str.partition`: the text that is now safe, the marker that followed it if any, and the rest.
        Unless `armed`, a marker that ends in this piece counts as text."""
        if not self.held and self._markers.initials.isdisjoint(text):
            return text, "", ""
        new, text, self.held = len(self.held), self.held + text, ""
        if armed and (found := self._markers.first(text, new)):
            start, marker = found
            return text[:start], marker, text[start + len(marker) :]
        start = self._markers.unfinished_from(text)
        self.held = text[start:]
        return text[:start], "", ""
