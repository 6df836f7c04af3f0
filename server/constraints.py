"""Writes output constraints as llguidance's Lark grammars. The engine compiles them."""

import contextlib
import functools
import json
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

from ..configs.errors import RequestError
from .params import StructuredOutputs
from .schemas import Rewriter

MAX_GRAMMAR_CHARACTERS = 256 << 10  # without the schemas' annotations
MAX_SCHEMA_CHARACTERS = 1 << 20  # with them
OPTIONS = {
    "whitespace_flexible": False,  # free whitespace lets a model fill its whole budget with it
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,  # or else \u00 can go on only as a control character
}


def json_rule(schema: Mapping[str, Any], strict: bool = True) -> str:
    """Unless `strict`, keywords that llguidance cannot enforce are passed over."""
    try:
        if len(json.dumps(schema, allow_nan=False)) > MAX_SCHEMA_CHARACTERS:
            raise RequestError(f"A JSON schema exceeds {MAX_SCHEMA_CHARACTERS} characters.")
        rewritten = Rewriter(schema, strict).rewrite(schema)
        given = rewritten.get("x-guidance")
        rewritten["x-guidance"] = OPTIONS | {"lenient": not strict} | (given if isinstance(given, dict) else {})
        return "%json " + json.dumps(rewritten, separators=(",", ":"))
    except RequestError:
        raise
    except ValueError:
        raise RequestError("A JSON schema has a number that is not finite.") from None
    except RecursionError:
        raise RequestError("A JSON schema is nested too deeply, or has too long a chain of references.") from None


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def constraint_rule(constraint: StructuredOutputs | None) -> str | None:
    """The right-hand side of a rule for the constrained text."""
    if constraint is None:
        return None
    rules = []
    if (schema := constraint.json_schema) is not None:
        with contextlib.suppress(ValueError):
            schema = from_json(schema) if isinstance(schema, str) else schema
        if not isinstance(schema, dict):
            raise RequestError("The JSON schema is not a JSON object.", "structured_outputs")
        rules.append(json_rule(schema))
    if constraint.json_object:
        rules.append(json_rule({"type": "object"}))
    if constraint.regex is not None:
        from llguidance import regex_to_lark

        check_size(len(constraint.regex))
        rules.append(f"/{regex_to_lark(constraint.regex, 'd')}/")
    if constraint.choice is not None:
        check_size(len(constraint.choice) + sum(map(len, constraint.choice)))
        rules.append(" | ".join(map(literal, constraint.choice)))
    if len(rules) > 1:
        raise RequestError("Give only one of json, json_object, regex and choice.", "structured_outputs")
    return rules[0] if rules else None


def grammar(rules: Mapping[str, str]) -> str:
    text = "".join(f"{name}: {rule}\n" for name, rule in rules.items())
    check_size(len(text))
    return _one_copy(text)


def check_size(characters: int) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(f"The schemas and constraints exceed {MAX_GRAMMAR_CHARACTERS} characters.")


@functools.lru_cache(8)
def _one_copy(text: str) -> str:
    """A request's many prompts then share one string, in memory and on the pipe."""
    return text
