"""Schemas and regexes that are built to crash, stall or bloat whatever runs them.

Each builder returns a value for `structured_outputs`. Another `tag` gives another grammar, which no cache has.
"""


def chained_definitions(count=1200, tag=""):
    """Compiling recurses once for each definition."""
    links = {f"d{n}": {"properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(count)}
    return {"json": {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"const": tag}}}}


def optional_letters(count=16_000, tag=""):
    """Memory grows with the square of `count`."""
    return {"regex": "a?" * count + str(tag)}


def optional_properties(count=17_000, tag=""):
    """Compiling takes many seconds."""
    return {"json": {"x-tag": str(tag), "type": "object", "properties": {f"{n:x}": {} for n in range(count)}}}


def multiplied_unions(depth=30, tag=""):
    """A small schema whose normal form has 2 ** depth branches."""
    unions = [{"anyOf": [{"required": [f"{side}{n}"]} for side in "ab"]} for n in range(depth)]
    return {"json": {"x-tag": str(tag), "type": "object", "allOf": unions}}


def doubled_references(depth=40, tag=""):
    """Each definition holds two copies of the next."""
    twice = lambda n: {side: {"$ref": f"#/$defs/d{n + 1}", "type": "object"} for side in "ab"}  # noqa: E731
    links = {f"d{n}": {"type": "object", "properties": twice(n)} for n in range(depth)}
    return {"json": {"x-tag": str(tag), "$ref": "#/$defs/d0", "$defs": links | {f"d{depth}": {}}}}


def growing_states(length=2000, tag=""):
    """Compiles at once, but must remember where each vowel was, so every mask makes new lexer states."""
    return {"regex": f"{tag}[a-z ]*[aeiou][a-z ]{{{length}}}"}


def endless_nesting(tag=""):
    """Its only text is an endless row of brackets, which llguidance tries to write out before each mask."""
    return {"json": {"x-tag": str(tag), "type": "array", "items": {"$ref": "#"}, "minItems": 1}}


def slow_masks(ways=2000, tag=""):
    """Compiles quickly and never ends, but the parser follows `ways` readings of every comma and digit."""
    arrays = [{"type": "array", "items": {"type": "integer"}, "minItems": 100_000 + n} for n in range(ways)]
    return {"json": {"x-tag": str(tag), "anyOf": arrays}}


AT_COMPILE = [chained_definitions, optional_letters, optional_properties, multiplied_unions, doubled_references]
WHILE_MASKING = [growing_states, endless_nesting, slow_masks]
