"""How each model family writes tool calls: to read them, to force them, and to show them to a model."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .constraints import check_size, json_rule, literal


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are written `start`, then each `call` with `separator` between, then `end`."""

    start: str = ""
    call: str  # with NAME and ARGUMENTS in it
    separator: str = ""
    end: str = ""
    opener: str = ""  # the marker that ends a reply's plain text; empty if calls begin the reply unmarked
    head: str  # a regex for what comes before a call's JSON, which holds the name unless group 1 does
    tail: str = ""  # a regex for what may follow the last call's JSON

    @property
    def markers(self) -> list[str]:
        """Those that a tokenizer may have as tokens."""
        return re.findall(MARKER, self.start + self.call + self.end + self.head.replace("\\", ""))

    def write(self, calls: Sequence[ToolCall]) -> str:
        before, after = self.call.split("ARGUMENTS")
        written = (before.replace("NAME", name) + arguments + after for name, arguments in calls)
        return self.start + self.separator.join(written) + self.end

    def read(self, text: str) -> tuple[list[ToolCall], str]:
        """The whole calls that the text starts with, and the rest of it."""
        calls: list[ToolCall] = []
        head, position = re.compile(self.head + r"\s*(?=\{)"), 0
        while found := head.match(text, position):
            try:
                value, end = json.JSONDecoder(strict=False).raw_decode(text, found.end())
                name = found[1] if head.groups else value["name"]
                arguments = value if head.groups else value.get("arguments", value.get("parameters", {}))
                if not isinstance(arguments, str):
                    arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                (name + arguments).encode()  # refuses a name that is no string, and half a surrogate pair
            except (ValueError, KeyError, TypeError, RecursionError):
                break
            calls.append(ToolCall(name, arguments))
            position = end
        if calls and (tail := re.compile(self.tail + r"\s*").match(text, position)):
            position = tail.end()
        return calls, text[position:]

    def rules(self, functions: Sequence[Mapping[str, Any]], parallel: bool, added: Mapping[str, int]) -> dict:
        """Grammar rules under which `calls` is one call of these functions, or with `parallel` several."""
        before, after = self.call.split("ARGUMENTS")
        rules, options, size = {}, [], 0
        for index, function in enumerate(functions):
            schema = function.get("parameters") or {"properties": {}}
            if "properties" in schema and schema.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref")):
                schema = {"additionalProperties": False, **schema}  # a function takes only what it declares
            rules[f"arguments{index}"] = json_rule({"type": "object", **schema}, bool(function.get("strict")))
            check_size(size := size + len(rules[f"arguments{index}"]))
            opening = spell(before.replace("NAME", function["name"]), added)
            options.append(f"{opening} arguments{index} {spell(after, added)}")
        more = f"({spell(self.separator, added)} call)*" if parallel else ""
        calls = f"{spell(self.start, added)} call {more} {spell(self.end, added)}"
        return {"calls": calls, "call": " | ".join(options), **rules}


def spell(text: str, added: Mapping[str, int]) -> str:
    """Text in a grammar. A marker that the tokenizer has is that token, and any other is plain text."""
    parts = filter(None, re.split(f"({MARKER})", text))
    return " ".join(f"<[{added[part]}]>" if part in added else literal(part) for part in parts)


MARKER = r"<[^<>\s()]+>|\[[A-Z_]+\]"
CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEP = (
    "<\uff5ctool\u2581" + name.replace(" ", "\u2581") + "\uff5c>"
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_DEEPSEEK_HEAD = rf"(?:\s|`|{CALLS_BEGIN}|{CALL_END})*{CALL_BEGIN}\s*"
_DEEPSEEK_TAIL = rf"(?:\s|`|{CALL_END}|{CALLS_END})*"
_NAME = r"([\w.:/-]+)"

FORMATS = {
    "hermes": ToolFormat(
        call='<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>',
        separator="\n",
        opener="<tool_call>",
        head=r"\s*(?:</tool_call>\s*)?<tool_call>",
        tail=r"\s*(?:</tool_call>)?",
    ),
    "llama3_json": ToolFormat(
        call='{"name": "NAME", "parameters": ARGUMENTS}',
        separator="; ",
        head=r"[\s;]*+(?:<\|python_tag\|>)?",
        tail=r"[\s;]*",
    ),
    "mistral": ToolFormat(
        start="[TOOL_CALLS][",
        call='{"name": "NAME", "arguments": ARGUMENTS}',
        separator=", ",
        end="]",
        opener="[TOOL_CALLS]",
        head=r"\s*+(?:\]?\s*\[TOOL_CALLS\]\s*+\[?|,)",
        tail=r"\s*\]",
    ),
    "mistral_v11": ToolFormat(
        call="[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
        opener="[TOOL_CALLS]",
        head=rf"\s*\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?",
    ),
    "deepseek_v3": ToolFormat(
        start=CALLS_BEGIN,
        call=f"{CALL_BEGIN}function{SEP}NAME\n```json\nARGUMENTS\n```{CALL_END}",
        separator="\n",
        end=CALLS_END,
        opener=CALLS_BEGIN,
        head=rf"{_DEEPSEEK_HEAD}function{SEP}{_NAME}\s*```(?:json)?",
        tail=_DEEPSEEK_TAIL,
    ),
    "deepseek_v31": ToolFormat(
        start=CALLS_BEGIN,
        call=f"{CALL_BEGIN}NAME{SEP}ARGUMENTS{CALL_END}",
        end=CALLS_END,
        opener=CALLS_BEGIN,
        head=rf"{_DEEPSEEK_HEAD}{_NAME}{SEP}",
        tail=_DEEPSEEK_TAIL,
    ),
}


def format_of(template: str) -> str:
    """A template that shows no format gets Hermes's, which models follow most readily."""
    if CALLS_BEGIN in template:
        return "deepseek_v3" if "```json" in template else "deepseek_v31"
    if "[TOOL_CALLS]" in template:
        return "mistral_v11" if "[ARGS]" in template else "mistral"
    if "<|start_header_id|>" in template and '"parameters"' in template and "<tool_call>" not in template:
        return "llama3_json"
    return "hermes"
