"""Finds fixed strings in text that arrives in pieces."""

import bisect
from collections.abc import Iterable


class MarkerScanner:
    """Passes text through, but holds back an ending that may yet become a marker."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = sorted(markers)
        self._initials = {marker[0] for marker in self._markers}
        self.held = ""

    def feed(self, text: str, armed: bool = True) -> tuple[str, str, str]:
        """Like `str.partition`: the text that is now safe, the marker that followed it if any, and the rest.
        Unless `armed`, a whole marker counts as text."""
        text, self.held = self.held + text, ""
        if self._initials.isdisjoint(text):
            return text, "", ""
        if armed and (found := [marker for marker in self._markers if marker in text]):
            return text.partition(min(found, key=text.index))
        for start, character in enumerate(text):
            if character in self._initials:
                ending = text[start:]
                after = bisect.bisect_right(self._markers, ending)
                if after < len(self._markers) and self._markers[after].startswith(ending):
                    self.held = ending
                    return text[:start], "", ""
        return text, "", ""
