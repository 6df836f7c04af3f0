"""Renders a conversation with the model's chat template, and makes up for what the template lacks."""

import contextlib
import copy
import hashlib
import inspect
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from ..configs.errors import OctavoError, RequestError
from .template_inputs import check_levels, check_repeats, parse_arguments
from .tokenizer import Tokenizer
from .tool_calls import FORMATS, ToolCall, format_of

Message = dict[str, Any]

PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": "PROBE_TOOL", "parameters": {"properties": {}}},
}
PROBE_CALL = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": '{"PROBE_CALL": 1}'}}
PROBE_QUESTION = {"role": "user", "content": "?"}
PROBE_EXCHANGE = [
    PROBE_QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]},
    {"role": "tool", "content": "!", "tool_call_id": PROBE_CALL["id"]},
]


class ChatTemplate:
    """Templates differ in what they can show, so each is tried once on a small conversation."""

    def __init__(self, tokenizer: Tokenizer, file: str | None = None, tool_format: str | None = None) -> None:
        self._pretrained = tokenizer.pretrained
        found: Any = _read(file) if file else self._pretrained.chat_template
        named = found if isinstance(found, dict) else {"default": found}
        self._plain: str | None = named.get("default")
        self._with_tools: str | None = named.get("tool_use", self._plain)
        self.format_name = tool_format or format_of(self._with_tools or "")
        self.tool_format = FORMATS[self.format_name]
        self.may_think = "think>" in (self._plain or "")
        self._reserved = {"messages", *inspect.signature(self._pretrained.apply_chat_template).parameters}
        try:
            renderings = {self._apply([{"role": "user", "content": text}], None) for text in "ab" if file}
        except Exception as error:
            raise OctavoError(f"The chat template {file} does not render: {error}") from None
        if len(renderings) == 1:
            raise OctavoError(f"The chat template {file} leaves out the user's message. Is it the right file?")
        self._shows_tools = self._shows("PROBE_TOOL", [PROBE_QUESTION])
        asked_twice = [PROBE_QUESTION, {"role": "assistant", "content": "!"}, PROBE_QUESTION]
        self._repeats_tools = self._shows("PROBE_TOOL", asked_twice) > self._shows_tools
        # Most templates take a call's arguments as an object, and DeepSeek's as a string.
        self._parses_arguments = self._shows('"PROBE_CALL": 1', parse_arguments(copy.deepcopy(PROBE_EXCHANGE)))
        self._shows_calls = self._parses_arguments or self._shows("PROBE_CALL", PROBE_EXCHANGE)

    def render(
        self,
        messages: Sequence[Message],
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        """`messages` have text as content and no null values. They may be changed."""
        if self._plain is None:
            raise RequestError("This model has no chat template. Give one with --chat-template.", "messages")
        if reserved := self._reserved & (variables or {}).keys():
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        check_levels(tools or (), "tools")
        check_levels((variables or {}).values(), "chat_template_kwargs")
        messages = self._adapt_calls(list(messages)) if self._shows_calls else self._spell_calls(messages)
        if tools and self._repeats_tools:
            check_repeats(messages, tools)
        if tools and not self._shows_tools:
            messages, tools = self._describe(tools, messages), None
        try:
            return self._apply(
                messages,
                tools or None,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                **variables or {},
            )
        except Exception as error:  # a template is a program, and may raise anything
            # transformers' own errors go on to quote the conversation.
            reason = str(error) if isinstance(error, jinja2.TemplateError) else re.split("[!\n]", str(error))[0]
            raise RequestError(f"The chat template refused these messages: {reason[:300]}", "messages") from None

    def _apply(self, messages: list[Message], tools: Any, **options: Any) -> str:
        template = self._with_tools if tools else self._plain
        return str(
            self._pretrained.apply_chat_template(messages, tools, chat_template=template, tokenize=False, **options)
        )

    def _shows(self, text: str, messages: list[Message]) -> int:
        """How many times."""
        with contextlib.suppress(Exception):
            return self._apply(messages, [PROBE_TOOL]).count(text)
        return 0

    def _adapt_calls(self, messages: list[Message]) -> list[Message]:
        if self.format_name.startswith("mistral"):
            for message in messages:
                for call in message.get("tool_calls", ()):
                    call["id"] = _nine_characters(call["id"])
                if "tool_call_id" in message:
                    message["tool_call_id"] = _nine_characters(message["tool_call_id"])
        if self.format_name == "llama3_json":  # its template takes one call a message
            messages = [
                ({"role": message["role"], "content": ""} if index else message) | {"tool_calls": [call]}
                if call
                else message
                for message in messages
                for index, call in enumerate(message.get("tool_calls", [None]))
            ]
        return parse_arguments(messages) if self._parses_arguments else messages

    def _spell_calls(self, messages: Sequence[Message]) -> list[Message]:
        """Writes calls and their results into the text of plain turns."""
        for message in messages:
            if calls := message.pop("tool_calls", None):
                message["content"] += self.tool_format.write([ToolCall(**call["function"]) for call in calls])
        spelled: list[Message] = []
        for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:
                results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
                spelled.append({"role": "user", "content": "\n".join(results)})
            else:
                spelled += run
        return spelled

    def _describe(self, tools: list[dict[str, Any]], messages: list[Message]) -> list[Message]:
        """Adds the tools to the first turn: not every template has a system turn."""
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.tool_format.write([ToolCall("function_name", '{"argument": "value"}')])
        text = f"You can call these functions:\n{listed}\n\nTo call one, reply in this form:\n{example}"
        return [messages[0] | {"content": f"{text}\n\n{messages[0]['content']}"}, *messages[1:]]


def _read(file: str) -> str:
    try:
        return Path(file).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise OctavoError(f"Cannot read the chat template: {error}") from None


def _nine_characters(call_id: str) -> str:
    """Mistral's templates refuse any other id."""
    if re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
