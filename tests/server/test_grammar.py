"""Masks against Python's own regular expressions and a JSON Schema validator, and the grammars' processes."""

import json
import re

import jsonschema_rs
import numpy as np
import psutil
import pytest
from octavo.configs.errors import OctavoError, RequestError
from octavo.engine.grammar import pool
from octavo.engine.grammar.limits import MIB, Budget
from octavo.server.constraints import constraint_rule, json_rule
from octavo.server.params import StructuredOutputs
from support import hostile_grammars as hostile
from support.matching import accepts, allowed, begin, open_grammars, settle
from support.serving import ended, until


@pytest.fixture(scope="module")
def grammars():
    with open_grammars(slots=1000) as grammars:
        yield grammars


@pytest.fixture
def fresh():
    """Grammars, and a function that lists their processes, the forker first."""
    others = set(psutil.Process().children())
    with open_grammars() as grammars:
        yield grammars, lambda: [p for c in set(psutil.Process().children()) - others for p in (c, *c.children())]


def text(constraint):
    return f"start: {constraint_rule(StructuredOutputs(**constraint))}"


def test_drafts_leave_the_state_as_it_was(grammars):
    grammar, (a, b, c, d) = text({"regex": "[ab]c?d"}), b"abcd"
    first = begin(grammars, grammar)
    for _ in range(2):
        assert allowed(grammars, first, [a, c, d, 300])[:4] == [[a, b], [c, d], [d], [300, 301]]
        assert allowed(grammars, first, [d, a]) == [[a, b], [], []]
    first.advance([b])
    assert allowed(grammars, first, [d]) == [[c, d], [300, 301]]
    assert allowed(grammars, begin(grammars, grammar, [310]), [a, d]) == [[a, b], [c, d], [310]]


def test_llguidance_giving_up_on_a_draft_harms_no_sequence(grammars):
    grammar = text({"regex": "b+|c((.{0,300}a){0,300}.{0,300}){300}x|d(" + "[ab]?" * 600 + ")e"})
    drafting, other = begin(grammars, grammar), begin(grammars, grammar)
    assert allowed(grammars, drafting, list(b"dab"))[-1] == []
    assert "too many" in str(drafting.dead_end)
    for matcher in (other, drafting):
        matcher.advance(list(b"b"))
        assert allowed(grammars, matcher) == [[ord("b"), 300, 301]]


@pytest.mark.parametrize("pattern", [r"\d{2}/\d{2}", r"(é|\"|\\|/|\n)+x", r"^[a-c]{0,3}$", "a\nb: /c/"])
def test_random_walks_match(grammars, pattern):
    random = np.random.default_rng(0)
    for _ in range(20):
        walk, written = begin(grammars, text({"regex": pattern})), b""
        while (token := int(random.choice(allowed(grammars, walk)[0]))) < 256:
            walk.advance([token])
            written += bytes([token])
        assert re.fullmatch(pattern, written.decode())


@pytest.mark.parametrize("choice", ['a"b\\', "\n\t\x00\x7f\u2028", "😀", "<|x|>", ""])
def test_a_choice_is_literal(grammars, choice):
    ids = list(choice.encode())
    assert allowed(grammars, begin(grammars, text({"choice": [choice]})), ids) == [*([id] for id in ids), [300, 301]]


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"regex": "("}, "invalid regex"),
        ({"json": {"type": "colour"}}, "colour"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"anyOf": [{"not": {"const": 1}}, {"type": "null"}]}}, "not"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
    ],
)
def test_a_bad_grammar_names_the_cause(grammars, constraint, cause):
    with pytest.raises(RequestError, match=cause):
        allowed(grammars, begin(grammars, text(constraint)))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"properties": {"city": {"type": "string", "maxLength": 7}}},
        {"properties": {"other": {}}, "x-guidance": {"lenient": True}},
    ],
)
def test_unicode_escapes_are_allowed(grammars, schema):
    assert accepts(grammars, text({"json": schema}), json.dumps({"city": "Zürich😀", "ü": 1}).encode())
    assert not accepts(grammars, text({"json": schema}), rb'{"city": "\ud83d"}')


VALUES = [None, True, 1, 2.5, "Oslo", "Rome", [1, 2], {}, {"title": 1}, {"title": "Oslo"}]
OSLO, NOT_ROME = {"enum": ["Oslo"]}, {"not": {"const": "Rome"}}
ONLY_TEXT = {"if": {"type": "string"}, "else": False}


def fitting(grammars, schema, strict):
    grammar = f"start: {json_rule(schema, strict)}"
    return [value for value in VALUES if accepts(grammars, grammar, json.dumps(value).encode())]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [{"not": {}}, OSLO]},
        {"oneOf": [{"not": True, "description": "Never."}, OSLO]},
        {"anyOf": [{"anyOf": [{"not": {"title": "Anything"}}, OSLO]}, {"type": "null"}]},
        {"anyOf": [{"$ref": "#/$defs/never"}, OSLO], "$defs": {"never": {"not": {}}}},
        {"properties": {"title": {"not": {}}}},
        {"properties": {"title": {"not": {"type": ["number", "null"]}, "title": "Title"}}},
        {"not": False, "allOf": [OSLO]},
        {"enum": [{"title": 1}, {"not": {}}]},
    ],
)
def test_not_is_enforced_where_it_has_other_words(grammars, schema, strict):
    assert fitting(grammars, schema, strict) == [value for value in VALUES if jsonschema_rs.is_valid(schema, value)]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"anyOf": [NOT_ROME, OSLO]}, ["Oslo"]),
        ({"oneOf": [ONLY_TEXT, {"type": "null"}]}, [None]),
        ({"type": "string", "anyOf": [NOT_ROME, OSLO]}, ["Oslo"]),
        ({"anyOf": [{"allOf": [NOT_ROME, {}]}, {"anyOf": [NOT_ROME, ONLY_TEXT]}, OSLO]}, ["Oslo"]),
        ({"anyOf": [{"$ref": "#/$defs/a~1b"}, OSLO], "$defs": {"a/b": NOT_ROME}}, ["Oslo"]),
        ({"anyOf": [{"type": "array", "uniqueItems": True}, {"type": "null"}]}, [None, [1, 2]]),
    ],
)
def test_a_keyword_that_is_passed_over_opens_no_branch(grammars, schema, expected):
    assert fitting(grammars, schema, strict=False) == expected
    assert all(jsonschema_rs.is_valid(schema, value) for value in expected)


def test_an_object_may_have_a_thousand_optional_properties(grammars):
    assert accepts(grammars, text(hostile.optional_properties(1000)), b'{"2": 1, "3e7": 2}')


def test_long_compilations_hold_up_no_other_and_end_with_their_requests(fresh):
    grammars, processes = fresh
    long = [begin(grammars, text(hostile.optional_properties(tag=n)), tenant="a") for n in range(12)]
    grammars.poll()
    for tenant in "ab":
        assert allowed(grammars, begin(grammars, 'start: "q"', tenant=tenant)) == [[ord("q")]]
    assert not any(matcher.ready for matcher in long)
    assert not all(matcher.grammar.budget for matcher in long)  # some have not even been tried
    for matcher in long:
        grammars.release(matcher.request)
    until(lambda: len(processes()) <= 4)  # the forker, the two quick grammars, and one that is forked ahead


def test_a_grammar_that_outgrows_a_quick_compilation_gets_a_full_one(fresh, monkeypatch):
    grammars, quick = fresh[0], Budget(0.001, 64 * MIB)
    monkeypatch.setattr(pool, "QUICK_COMPILE", quick)
    monkeypatch.setattr(pool, "AT_ONCE", {pool.FULL_COMPILE: (1, 1), quick: (2, 2)})
    matchers = [begin(grammars, text(hostile.optional_properties(1000, tag=n))) for n in range(3)]
    grammars.poll()
    assert [matcher.grammar.budget for matcher in matchers].count(quick) == 2
    assert all(allowed(grammars, matcher) == [[ord("{")]] for matcher in matchers)


def test_compiling_has_a_time_limit(fresh, monkeypatch):
    monkeypatch.setattr(pool, "FULL_COMPILE", budget := Budget(0.05, 256 * MIB))
    monkeypatch.setattr(pool, "AT_ONCE", {budget: (1, 1)})
    with pytest.raises(RequestError, match=r"compiling it takes over 0\.05 s"):
        allowed(fresh[0], begin(fresh[0], text(hostile.optional_properties())))


def test_a_tenant_with_a_process_for_every_slot_leaves_room_for_another(fresh):
    grammars = fresh[0]
    many = [begin(grammars, f'start: "{n}"', tenant="a") for n in range(10, 20)]
    settle(grammars, lambda: sum(matcher.ready for matcher in many) == 8)
    assert allowed(grammars, begin(grammars, 'start: "q"', tenant="b")) == [[ord("q")]]
    oldest, _ = (matcher for matcher in many if not matcher.grammar.process)
    grammars.release(many[0].request)
    assert allowed(grammars, oldest) == [[ord("1")]]


def test_past_the_total_memory_the_greediest_tenants_largest_grammar_ends(fresh, monkeypatch):
    grammars = fresh[0]
    small, large, others = (
        begin(grammars, text(hostile.optional_letters(count)), tenant=tenant)
        for count, tenant in ((1000, "a"), (1500, "a"), (1501, "b"))
    )
    settle(grammars, lambda: small.ready and large.ready and others.ready)
    monkeypatch.setattr(pool, "TOTAL_BYTES", sum(each.grammar.memory for each in (small, large, others)) - 1)
    grammars.poll()
    assert "it is the largest" in str(large.grammar.error)
    assert allowed(grammars, small) == allowed(grammars, others)


def test_a_grammar_with_slow_masks_is_not_waited_for(grammars):
    matcher, written = begin(grammars, text(hostile.slow_masks())), iter(b"[" + b"1, " * 1000)
    while allowed(grammars, matcher) and not matcher.grammar.slow:
        matcher.advance([next(written)])
    for _ in range(100):
        matcher.advance([next(written)])
    assert grammars.wait([matcher], alone=False) == [matcher]
    grammars.release(matcher.request)
    assert not matcher.grammar.process


def test_an_unused_grammars_process_passes_only_to_its_own_tenant(fresh, monkeypatch):
    monkeypatch.setattr(pool, "UNUSED_KEPT", 2)
    grammars, used = fresh[0], []
    for letter, tenant in zip("pqrsp", "aaaba", strict=True):
        matcher = begin(grammars, f'start: "x{letter}"', tenant=tenant)
        assert allowed(grammars, matcher, [ord("x")]) == [[ord("x")], [ord(letter)]]
        used.append(matcher.grammar.process)
        grammars.release(matcher.request)
    assert [used.index(process) for process in used] == [0, 1, 0, 3, 0]


def test_killed_processes_fail_their_own_requests_and_are_replaced(fresh):
    grammars, processes = fresh
    matcher = begin(grammars, "start: /a+/")
    allowed(grammars, matcher)
    for process in (killed := processes()):
        process.kill()
    until(lambda: all(map(ended, killed)))
    matcher.advance([ord("a")])
    with pytest.raises(OctavoError, match="constraint's process") as error:
        allowed(grammars, matcher)
    assert not isinstance(error.value, RequestError)
    assert accepts(grammars, "start: /a+/", b"aa")
