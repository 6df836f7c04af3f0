"""The host's share of a step, counted in launches. `make bench-host` times it."""

import json

import pytest
from cuda.harness import CONFIGS, DEEPSEEK, LLAMA
from cuda.steps import count_steps

MOST_LAUNCHES = 30


@pytest.mark.parametrize("model", [LLAMA, DEEPSEEK])
def test_short_prompts_replay_from_graphs_and_many_prompts_launch_together(model, stand_in):
    counts = stand_in().call(count_steps, str(CONFIGS / model))
    decoding, mixed, prompts = counts["decoding"], counts["mixed"], counts["prompts"]
    layers = json.loads((CONFIGS / model / "config.json").read_text())["num_hidden_layers"]

    assert (decoding["tokens"], mixed["tokens"], prompts["tokens"]) == (250, 250 + 40, 36 * 220)
    assert decoding["replays"] > 0 and decoding["launches"] <= MOST_LAUNCHES
    assert mixed["replays"] > 0 and mixed["launches"] <= MOST_LAUNCHES
    assert layers < prompts["launches"] <= MOST_LAUNCHES * layers
    assert counts["violations"] == 0
