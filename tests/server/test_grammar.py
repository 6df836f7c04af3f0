"""Masks against Python's own regular expressions."""

import re
import threading

import numpy as np
import pytest
from octavo.configs.checkpoint import Checkpoint
from octavo.configs.errors import RequestError
from octavo.engine.grammar import Grammars
from octavo.server.constraints import constraint_rule
from octavo.server.params import StructuredOutputs


@pytest.fixture
def grammars(bare):
    return Grammars(Checkpoint.find(bare), 320)


def matcher(grammars, stop_ids=(300, 301), **constraint):
    return grammars.compile(f"start: {constraint_rule(StructuredOutputs(**constraint))}", stop_ids).result()


def allowed(masks):
    return [np.flatnonzero(row).tolist() for row in np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")]


def test_drafts_leave_the_state_as_it_was(grammars):
    first = matcher(grammars, regex="[ab]c?d")
    a, b, c, d = b"abcd"
    for _ in range(2):
        assert allowed(first.allowed([a, c, d, 300]))[:4] == [[a, b], [c, d], [d], [300, 301]]
        assert first.allowed([d, a]).shape == (3, 10)
    first.advance(b)
    assert allowed(first.allowed([d])) == [[c, d], [300, 301]]
    assert allowed(matcher(grammars, [310], regex="[ab]c?d").allowed([a, d])) == [[a, b], [c, d], [310]]


@pytest.mark.parametrize("pattern", [r"\d{2}/\d{2}", r"(é|\"|\\|/|\n)+x", r"^[a-c]{0,3}$", "a\nb: /c/"])
def test_random_walks_match(grammars, pattern):
    random = np.random.default_rng(0)
    for _ in range(20):
        walk, text = matcher(grammars, regex=pattern), b""
        while (token := int(random.choice(allowed(walk.allowed())[0]))) < 256:
            walk.advance(token)
            text += bytes([token])
        assert re.fullmatch(pattern, text.decode())


@pytest.mark.parametrize("choice", ['a"b\\', "\n\t\x00\x7f\u2028", "😀", "<|x|>", ""])
def test_a_choice_is_literal(grammars, choice):
    ids = list(choice.encode())
    masks = allowed(matcher(grammars, choice=[choice]).allowed(ids))
    assert masks == [*([id] for id in ids), [300, 301]]


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"regex": "("}, "invalid regex"),
        ({"json": {"type": "colour"}}, "colour"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
    ],
)
def test_a_bad_grammar_names_the_cause(grammars, constraint, cause):
    with pytest.raises(RequestError, match=cause):
        matcher(grammars, **constraint)


def test_a_slow_grammar_holds_up_no_other(bare):
    release = threading.Event()

    class Slow(Grammars):
        def _compile(self, grammar):
            if "slow" in grammar:
                release.wait()
            return super()._compile(grammar)

    grammars = Slow(Checkpoint.find(bare), 320)
    slow = [grammars.compile('start: "slow"', [300]) for _ in range(128)]
    try:
        assert allowed(grammars.compile('start: "q"', [300]).result(60).allowed()) == [[ord("q")]]
        assert not any(future.done() for future in slow)
    finally:
        release.set()
    assert allowed(slow[-1].result(60).allowed()) == [[ord("s")]]
