"""Which rows of an MLA step are expanded, at DeepSeek-V2-Lite's shapes."""

from pathlib import Path

import numpy as np
import pytest
from octavo.configs.blueprint import Blueprint
from octavo.configs.settings import EngineSettings
from octavo.models.expansion import ExpansionRule

CONFIGS = Path(__file__).parents[1] / "gpu" / "configs"


def expanded(rows, min_triples=20_000_000, model="DeepSeek-V2-Lite"):
    """Of (count, length) pairs."""
    blueprint = Blueprint.find(EngineSettings(model=str(CONFIGS / model)))
    rule = ExpansionRule.find(blueprint.model, blueprint.layout(2), min_triples)
    return rows[rule.first_row(*np.array(rows, np.int32).T) :]


@pytest.mark.parametrize(
    ("rows", "last"),
    [
        ([(220, 220)] * 36, 0),
        ([(1, 100_000), (170, 100_000)], 0),
        ([(1, 50), (220, 220), (4000, 4000)], 1),
        ([(171, 100_000), (220, 220)], 2),  # the long context is worth its neighbour's launches
        ([(171, 8000)] + [(220, 220)] * 35, 0),  # and here it is not
        ([(16384, 160_000)], 1),
    ],
)
def test_a_gpu_expands_only_what_is_worth_its_launches(rows, last):
    assert expanded(rows) == rows[len(rows) - last :]


def test_free_launches_leave_only_the_count_of_multiplications():
    assert expanded([(170, 170), (171, 171)], min_triples=0) == [(171, 171)]


def test_other_attention_is_never_expanded():
    assert expanded([(8192, 100_000)], model="Llama-3.1-8B") == []
