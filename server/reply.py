"""Splits a chat reply into reasoning, content and tool calls, as it arrives."""

import functools
from collections.abc import Collection
from typing import NamedTuple

from .markers import Markers, MarkerScanner
from .tool_calls import ToolCall, ToolFormat

THINK, END_THINK = "<think>", "</think>"
UNMARKED_STARTS = ("{", "<|python_tag|>")


class ReplyShape(NamedTuple):
    """What a reply may hold."""

    thinking: bool | None  # True: the prompt has opened a thought; None: the reply may open one
    tools: ToolFormat | None = None
    names: Collection[str] = ()
    parallel: bool = True


class ReplyParts(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]


@functools.cache
def _marker(text: str) -> Markers:
    return Markers([text])


class ReplyParser:
    """Gives the same parts however the text is cut. Calls come at the end, because only then is it
    known whether they are whole; text that turns out to be no call is content."""

    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._thinking = shape.thinking
        self._thought_end = MarkerScanner(_marker(END_THINK))
        self._opener = MarkerScanner(_marker(shape.tools.opener if shape.tools else ""))
        self._may_call_unmarked = bool(shape.tools and not shape.tools.opener)
        self._after_thought = False
        self._undecided: list[str] = []  # white space, then perhaps the start of a marker
        self._calls: list[str] | None = None  # the text from the first call on

    def feed(self, text: str, last: bool) -> ReplyParts:
        reasoning = ""
        if self._undecided:
            if not (last or text.strip()):  # it is not read again for each piece of white space
                self._undecided.append(text)
                return ReplyParts("", "", [])
            text, self._undecided = "".join(self._undecided) + text, []
        if self._thinking is None:
            if not last and THINK.startswith(text.lstrip()):
                return self._wait(text, reasoning)
            self._thinking = text.lstrip().startswith(THINK)
            text = text.lstrip().removeprefix(THINK) if self._thinking else text
        if self._thinking:
            reasoning, closed, text = self._thought_end.feed(text)
            reasoning += self._thought_end.held if last else ""
            self._thinking, self._after_thought = not closed, bool(closed)
        if self._after_thought:
            text = text.lstrip("\n")
            self._after_thought = not text
        if self._may_call_unmarked and not self._thinking:
            if text.lstrip().startswith(UNMARKED_STARTS):
                self._calls = []
            elif not last and UNMARKED_STARTS[1].startswith(text.lstrip()):
                return self._wait(text, reasoning)
            self._may_call_unmarked = False

        content = ""
        if self._calls is not None:
            self._calls.append(text)
        else:
            content, opener, rest = self._opener.feed(text)
            self._calls = [opener + rest] if opener else None
        if not last:
            return ReplyParts(reasoning, content, [])
        calls, rest = self._read_calls("".join(self._calls or ()))
        return ReplyParts(reasoning, content + self._opener.held + rest, calls)

    def _wait(self, text: str, reasoning: str) -> ReplyParts:
        self._undecided = [text]
        return ReplyParts(reasoning, "", [])

    def _read_calls(self, text: str) -> tuple[list[ToolCall], str]:
        tools = self._shape.tools
        calls, rest = tools.read(text) if tools else ([], text)
        # With no marker, only the name tells a call from an answer in JSON.
        if tools and not tools.opener and any(call.name not in self._shape.names for call in calls):
            return [], text
        return calls if self._shape.parallel else calls[:1], rest
