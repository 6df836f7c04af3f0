"""Random changes to good inputs, for fuzzing. Each takes a seeded `random.Random`."""

import copy

SCALARS = [
    *(
        None,
        True,
        False,
        0,
        1,
        -1,
        2,
        20,
        319,
        320,
        1 << 31,
        1 << 63,
        -(1 << 63) - 1,
        10**400,
        0.5,
        -0.0,
        1e-320,
        1e308,
    ),
    *(float("nan"), float("inf"), "", " ", "a", "0", "1e999", "9" * 5000, "\x00", "\ud800", "😀", "\u2028", "%s{0}"),
    *("{{ 1 }}", "</think>", "[300]", "[", "{}", "[[]]", "null", "user", "tool", "assistant", "function", "required"),
    *("none", "json_object", "json_schema", "allowed_tools", "object", "#", "(a", "\\"),
]
FRAGMENTS = [
    *(b"\r\n", b"\n", b"\r", b"\x00", b"\xff", b"\xef\xbb\xbf", b"\xf0\x9f", b" ", b"\t", b": ", b"- ", b"? ", b"-1"),
    *(bytes([mark]) for mark in b"\"'\\{}[],:;%&*!#|>/0"),
    *(b"\\u", b"\\ud800", b"\\U99999999", b"%00", b"%ff", b"9" * 30, b"1e999", b"NaN", b"---\n", b"<<: "),
]


def members(value):
    """Each (container, key) at any depth."""
    found, values = [], [value]
    for each in values:  # it grows, since a mutant can be too deep for recursion
        keys = each if isinstance(each, dict) else range(len(each)) if isinstance(each, list) else ()
        found += [(each, key) for key in keys]
        values += [each[key] for key in keys]
    return found


def mutate_json(random, good, others=()):
    """Removes, nests, replaces or adds a few members. New ones are odd scalars, or members of `others`."""
    value, donors = copy.deepcopy(good), members([good, *others])
    for _ in range(random.randint(1, 3)):
        if not (places := members(value)):
            break
        (container, key), (donor, name) = random.choice(places), random.choice(donors)
        new = copy.deepcopy(random.choice([donor[name], random.choice(SCALARS), random.choice(SCALARS)]))
        action = random.randrange(8)
        if action == 0:
            del container[key]
        elif action == 1:
            for _ in range(random.choice([1, 1, 2, 60, 190])):
                container[key] = random.choice([[container[key]], {name: container[key]}])
        elif action < 4 and isinstance(container, dict):
            container[name] = new
        elif action < 4:
            container.insert(key, new)
        else:
            container[key] = new
    return value


def mutate_bytes(random, good, fragments=FRAGMENTS):
    """Replaces a few short spans: with nothing, noise, a fragment once or many times, or another span."""
    data = bytearray(good)
    for _ in range(random.randint(1, 3)):
        start, other = random.randint(0, len(data)), random.randint(0, len(good))
        fragment = random.choice(fragments)
        choices = b"", random.randbytes(1), fragment, fragment, fragment * 1100, good[other : other + 30]
        data[start : start + random.choice([0, 0, 1, 1, 5, 40])] = random.choice(choices)
    return bytes(data)


def cut(random, text):
    """Into pieces, of which some may be empty."""
    cuts = sorted(random.randint(0, len(text)) for _ in range(random.choice([0, 1, 3, 40])))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
