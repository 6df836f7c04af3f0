"""What the rewriter must leave alone, and what it may cost."""

import pytest
from octavo.server import schemas
from octavo.server.schemas import Rewriter

NOT_EMPTY = {"not": {"enum": [""]}}
CONDITIONAL = {"properties": {"a": {"type": "integer"}}, "required": ["a"], "if": {"required": ["b"]}, "then": {}}


@pytest.mark.parametrize(
    ("branches", "kept"),
    [
        ([{"not": {}}, NOT_EMPTY], [True, True]),  # zod's optional: the first allows nothing, so the second is needed
        ([CONDITIONAL, {"type": "null"}], [True, True]),
        ([NOT_EMPTY, {"type": "null"}], [False, True]),
    ],
)
def test_a_union_keeps_its_only_real_branch_and_those_that_describe_a_value(branches, kept):
    schema = {"anyOf": branches}
    assert [branch is not False for branch in Rewriter(schema, strict=False).rewrite(schema)["anyOf"]] == kept


def test_a_long_pointer_is_read_once_however_many_references_lead_through_it(monkeypatch):
    read = []
    monkeypatch.setattr(schemas, "unquote", lambda text, unquote=schemas.unquote: read.append(text) or unquote(text))
    loop = {"$ref": "#/" + "%41" * 2000}
    schema = {"A" * 2000: loop, "a": loop, "anyOf": [{"$ref": "#/a"}] * 1000}
    Rewriter(schema, strict=False).rewrite(schema)
    assert len(read) == 2
