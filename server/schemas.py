"""Rewrites a JSON schema into the one that llguidance is given."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

ANNOTATIONS = {"title", "description", "default", "examples", "$comment"}
UNIONS = "anyOf", "oneOf"
# Keywords whose value is a schema or a list of schemas, and those whose value maps names to schemas.
HOLD_SCHEMAS = {*UNIONS, "allOf", "not", "items", "prefixItems", "additionalItems", "additionalProperties"}
NAME_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
# Of the keywords that llguidance cannot enforce, those that say which kinds of value are allowed at all.
KIND_KEYWORDS = {"not", "if", "then", "else", "$dynamicRef", "$recursiveRef"}
SHAPING_KEYWORDS = {"type", "enum", "const", "properties", "required", "items"}  # a branch with one is meant for use
TYPES = "null", "boolean", "number", "string", "array", "object"


class Rewriter:
    """Leaves out annotations, and spells in other words the uses of `not` that have other words.

    Unless `strict`, llguidance passes over what it cannot enforce. A branch of a union that would then allow
    anything is closed, since it would undo the other branches.
    """

    def __init__(self, root: Mapping[str, Any], strict: bool) -> None:
        self._root, self._strict = root, strict
        self._opened: dict[tuple[int, bool], bool] = {}
        self._targets: dict[str, Any] = {}  # many references may lead through one long pointer

    def rewrite(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self.rewrite(each) for each in schema]
        if not isinstance(schema, Mapping):
            return schema
        result = {}
        for keyword, value in schema.items():
            if keyword in NAME_SCHEMAS and isinstance(value, dict):
                result[keyword] = {name: self.rewrite(each) for name, each in value.items()}
            elif keyword in UNIONS and isinstance(value, list) and not self._strict:
                result[keyword] = self._rewrite_union(value, typed="type" in schema)
            elif keyword in HOLD_SCHEMAS:
                result[keyword] = self.rewrite(value)
            elif keyword not in ANNOTATIONS:
                result[keyword] = value
        if self._allows_nothing(self._follow(schema.get("$ref"))):  # llguidance refuses such a definition
            return {key: value for key, value in result.items() if key != "$ref"} | {"allOf": [False]}
        others = result.get("allOf", [])
        if "not" in result and isinstance(others, list) and (opposite := _opposite(result["not"])) is not None:
            del result["not"]
            result["allOf"] = [*others, opposite]
        return result

    def _rewrite_union(self, branches: list[Any], typed: bool) -> list[Any]:
        """Branches that would open it are closed, as long as another allows something."""
        opening = [self._opens(branch, typed) for branch in branches]
        pairs = list(zip(branches, opening, strict=True))
        has_other = any(not (opens or self._allows_nothing(branch)) for branch, opens in pairs)
        return [False if opens and has_other else self.rewrite(branch) for branch, opens in pairs]

    def _allows_nothing(self, schema: Any) -> bool:
        """Whether it says so outright, or through a few references."""
        for _ in range(8):
            if not isinstance(schema, Mapping):
                return schema is False
            if _allows_anything(schema.get("not")):
                return True
            schema = self._follow(schema.get("$ref"))
        return False

    def _opens(self, schema: Any, typed: bool) -> bool:
        """Whether only keywords that are passed over keep `schema` from allowing anything of its union's `type`."""
        if not isinstance(schema, Mapping):
            return False
        if (key := (id(schema), typed)) not in self._opened:
            self._opened[key] = False  # for a schema that refers to itself
            self._opened[key] = self._loses_kind(schema, typed)
        return self._opened[key]

    def _loses_kind(self, schema: Mapping[str, Any], typed: bool) -> bool:
        lost = schema.keys() & KIND_KEYWORDS
        kept = schema.keys() - lost - ANNOTATIONS - {"allOf", "$ref", *UNIONS}
        if "not" in lost and (opposite := _opposite(schema["not"])) is not None:
            if opposite is not True:
                return False
            lost.remove("not")
        if kept & SHAPING_KEYWORDS or (typed and kept):
            return False
        verdicts = [True] * bool(lost)
        if isinstance(parts := schema.get("allOf"), list):
            verdicts += [self._opens(part, typed) for part in parts if not _allows_anything(part)]
        if "$ref" in schema:
            verdicts.append(self._opens(self._follow(schema["$ref"]), typed))
        for branches in map(schema.get, UNIONS):
            if isinstance(branches, list):
                verdicts.append(all(self._opens(branch, typed) for branch in branches))
        return bool(verdicts) and all(verdicts)

    def _follow(self, reference: Any) -> Any:
        """None unless it is a pointer into this schema."""
        if not isinstance(reference, str) or not reference.startswith("#/"):
            return None
        if reference not in self._targets:
            self._targets[reference] = self._find(reference)
        return self._targets[reference]

    def _find(self, reference: str) -> Any:
        target: Any = self._root
        try:
            for name in unquote(reference).split("/")[1:]:
                target = target[int(name) if isinstance(target, list) else name.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
        return target


def _allows_anything(schema: Any) -> bool:
    return schema is True or (isinstance(schema, Mapping) and schema.keys() <= ANNOTATIONS)


def _opposite(schema: Any) -> Any:
    """A schema for just the values that `schema` refuses, or None if llguidance has no words for it."""
    if _allows_anything(schema):
        return False
    if schema is False:
        return True
    if isinstance(schema, Mapping) and schema.keys() - ANNOTATIONS == {"type"}:
        types = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        if all(each in TYPES for each in types):
            return {"type": others} if (others := [each for each in TYPES if each not in types]) else False
    return None
