"""SmolLM2's real weights against transformers, in fp32, on every path that a prompt can take."""

import pytest
import transformers
from support.running import answer, assert_matches_transformers, first_distributions, mean_kl, requests_for, start

STORY = (
    "A lighthouse keeper kept a ledger of every ship that passed the point. On calm nights she copied the names "
    "twice, once for the harbour office and once for herself, and on rough nights she wrote only the hour. After "
    "thirty years the second ledger filled nine shelves, and a historian came from the city to read it. He found"
)
PROMPTS = [STORY, "The capital of France is", "def fibonacci(n):\n    if n < 2:", STORY[:200] + " and then"]


@pytest.fixture(scope="module")
def prompts(smol):
    return transformers.AutoTokenizer.from_pretrained(smol)(PROMPTS).input_ids


def test_alone_together_and_cached(smol, prompts, device):
    engine, requests = start(smol, device), requests_for(prompts, 6)
    together = answer(engine, requests)
    assert together[3].cached == 32  # from the row beside it
    engine.reset_prefixes("")
    alone = [answer(engine, [request])[0] for request in requests]
    again = answer(engine, requests)
    assert [got.cached for got in again] == [len(prompt) - 1 for prompt in prompts]
    for answers in (together, alone, again):
        assert_matches_transformers(smol, requests, answers)


@pytest.mark.parametrize("host_cache_gb", [0, 0.1])
def test_chunked_and_preempted_in_a_tiny_pool(smol, prompts, device, host_cache_gb):
    engine = start(smol, device, kv_cache_tokens=128, max_num_batched_tokens=13, host_cache_gb=host_cache_gb)
    requests = requests_for([prompts[0][:60], prompts[2]], 40, prompt_logprobs=1)
    assert_matches_transformers(smol, requests, answer(engine, requests))
    assert engine.stats().preemptions


def test_int8_meets_its_bar_on_every_path(smol, prompts, device):
    """Cold, cached, partly cached, restored from the host, and shared in a batch."""
    story = prompts[0]
    rounds = [[story[:40]], [story[:40]], [story], [story[::-1] * 2], [story], [story[3:], story[3:50]]]
    distributions = []
    for cache_format in ("auto", "int8"):
        engine = start(smol, device, kv_cache_dtype=cache_format, kv_cache_tokens=160, host_cache_gb=0.1)
        answers = [got for batch in rounds for got in answer(engine, requests_for(batch, 1, logprobs=1 << 20))]
        distributions.append(first_distributions(answers))
    assert [got.cached for got in answers] == [0, 39, 40, 0, len(story) - 1, 0, 32]
    assert engine.stats().host_hit_tokens
    assert 0 < mean_kl(*distributions) <= 0.0005
