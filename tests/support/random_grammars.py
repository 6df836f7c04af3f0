"""Seeded schemas and regexes: deep, wide, recursive, and now and then malformed."""

import random

JUNK = [None, True, -1, 0, 1 << 32, 1 << 64, 1e308, 1e-320, "", "(", "#", "\x00", "\ud800", [], [[]], {}, {"": None}]
SIZES = [0, 1, 2, 3, 5, 40, 1000, 100_000, 1 << 31]
ATOMS = [*'ab0 é😀./"\n', r"\d", r"\w", r"\W", r"\pL", "[a-f]", "[^a]", r"\.", r"\\", ""]
ODD_ATOMS = [*"\\()[^$\x00\ud800", r"\b", "(?i)", "(?=a)", r"\1", "(?-u:\\xff)", "[a&&b]", "/\nstart: /"]
FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri", "path"]
UNENFORCED = ["not", "if", "then", "contains", "propertyNames", "unevaluatedProperties"]


def random_regex(dice: random.Random, depth=4):
    if depth <= 0 or dice.random() < 0.2:
        return dice.choice(ODD_ATOMS if dice.random() < 0.03 else ATOMS)
    inner = random_regex(dice, depth - 1)
    match dice.randrange(8):
        case 0 | 1:
            return inner + random_regex(dice, depth - 1)
        case 2 | 3:
            return f"({inner}|{random_regex(dice, depth - 1)})"
        case 4:
            return f"({inner}){dice.choice('*+?')}"
        case 5:
            return "({}){{{},{}}}".format(inner, *sorted(dice.choices(SIZES, k=2)))
        case 6:
            levels = dice.choice([2, 30, 120, 3000])
            return "(" * levels + inner + dice.choice([")", ")?", "|b)*"]) * levels
    return (inner * dice.choice([2, 10, 300]))[:20_000]


def random_schema(dice: random.Random):
    """Has definitions that refer to each other and to the root."""
    count = dice.choice([0, 1, 3, 3, 30, 2000])
    references = ["#", *(f"#/$defs/d{n}" for n in range(count))]
    if count > 30:  # a chain, whose last link may close a circle
        link = dice.choice([lambda to: to, lambda to: {"items": to}, lambda to: {"anyOf": [to, {"type": "null"}]}])
        definitions = [link({"$ref": target}) for target in [*references[2:], dice.choice(references)]]
    else:
        definitions = [_schema(dice, 2, references) for _ in range(count)]
    return _schema(dice, 4, references) | {"$defs": {f"d{n}": each for n, each in enumerate(definitions)}}


def _schema(dice, depth, references):
    def inner():
        return dice.random() < 0.5 if dice.random() < 0.04 else _schema(dice, depth - 1, references)

    def several():
        return [inner() for _ in range(dice.randrange(1, 4))]

    def bounds(*names):
        sizes = sorted(dice.choices(SIZES, k=2))
        return {name: size for name, size in zip(names, sizes, strict=True) if dice.random() < 0.3}

    match dice.randrange(12 if depth > 0 else 5):
        case 0:
            schema = {"type": "string", **bounds("minLength", "maxLength")}
            schema |= dice.choice([{}, {"pattern": random_regex(dice, 3)}, {"format": dice.choice(FORMATS)}])
        case 1:
            schema = {"type": dice.choice(["integer", "number"]), **bounds("minimum", "exclusiveMaximum")}
            schema |= dice.choice([{}, {}, {"multipleOf": dice.choice([3, 0.25, 999_983])}])
        case 2:
            schema = {"enum": dice.choices(["Oslo", "é\n", 1, 2.5, None, [1], {"a": {}}], k=3)}
        case 3:
            schema = {"type": dice.sample(["null", "boolean", "string", "array", "object"], 2)}
        case 4:
            schema = {"$ref": dice.choice(references)}
        case 5:
            schema = {"type": "array", "items": inner(), **bounds("minItems", "maxItems")}
            schema |= dice.choice([{}, {}, {"prefixItems": several()}])
        case 6 | 7:
            properties = {f"p{n}": each for n, each in enumerate(several())}
            schema = {"type": "object", "properties": properties, "additionalProperties": inner()}
            schema["required"] = [name for name in properties if dice.random() < 0.5]
            schema |= dice.choice([{}, {}, {}, {"patternProperties": {random_regex(dice, 2): inner()}}])
        case 8:
            schema = {dice.choice(["anyOf", "anyOf", "oneOf", "allOf"]): several()}
        case 9:
            schema = {"anyOf": [{dice.choice(UNENFORCED): dice.choice([{}, inner()])}, inner()]}
        case 10:  # wide
            leaves = [_schema(dice, 0, references) for _ in range(3)] * dice.choice([10, 100, 700])
            schema = dice.choice([{"anyOf": leaves}, {"properties": dict(enumerate(leaves))}, {"prefixItems": leaves}])
        case _:  # deep
            schema, keyword = _schema(dice, 0, references), dice.choice(["items", "additionalProperties", "allOf"])
            for _ in range(dice.choice([5, 20, 60, 150])):
                schema = {keyword: [schema] if keyword == "allOf" else schema}
    if dice.random() < 0.02:
        schema[dice.choice([*schema, "not", "allOf", "$ref", "$id", "$schema", "x-guidance"])] = dice.choice(JUNK)
    return schema
