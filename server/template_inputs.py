"""Bounds what a chat template is given. A template may indent or repeat it, and cannot be stopped part-way."""

import contextlib
from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json, to_json

from ..configs.errors import RequestError

MAX_LEVELS = 1 << 21  # the depths of all values, added up
MAX_ARGUMENT_VALUES = 1 << 20
MAX_REPEATED_BYTES = 16 << 20


def check_levels(values: Iterable[Any], param: str) -> None:
    """Indented JSON takes time and space for each level of each value."""
    level, depth, total = list(values), 0, 0
    while level := [each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)]:
        depth += 1
        total += depth * sum(map(len, level))
        if total > MAX_LEVELS:
            raise RequestError(f"The depths of the JSON values in {param} add up to more than {MAX_LEVELS}.", param)
        level = [value for members in level for value in members]


def check_repeats(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
    """For a template that writes the tools before each message that equals the user's last, as Mistral's do."""
    asked = [message for message in messages if message["role"] == "user"]
    if asked and (asked.count(asked[-1]) - 1) * len(to_json(tools)) > MAX_REPEATED_BYTES:
        reason = "This model's template repeats the tools for each copy of the user's last message"
        raise RequestError(f"{reason}, which would take more than {MAX_REPEATED_BYTES >> 20} MiB.", "messages")


def parse_arguments(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Replaces the text of each call's arguments with its value."""
    functions = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    if sum(function["arguments"].count(mark) for function in functions for mark in ",[{") > MAX_ARGUMENT_VALUES:
        raise RequestError(f"Calls' arguments have more than {MAX_ARGUMENT_VALUES} commas and brackets.", "messages")
    for function in functions:
        with contextlib.suppress(ValueError):  # arguments that were cut off, even inside a character, stay text
            function["arguments"] = from_json(function["arguments"] or "{}")
    check_levels((function["arguments"] for function in functions), "messages")
    return messages
