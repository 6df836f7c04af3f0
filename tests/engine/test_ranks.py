"""Two CPU ranks against transformers, through preemption and offload."""

import psutil
import pytest
from octavo.configs.errors import OctavoError
from support.running import answer, assert_matches_transformers, random_tokens, requests_for, start


@pytest.mark.parametrize("variant", ["mha-biased", "mqa-tied", "mixed-windows", "deepseek-v3"])
def test_two_ranks_match_one(variant, tiny):
    before = set(psutil.Process().children())
    engine = start(tiny(variant), tensor_parallel_size=2, kv_cache_tokens=192, host_cache_gb=0.01)
    try:
        [rank] = set(psutil.Process().children()) - before
        assert {socket.laddr.ip for socket in rank.net_connections("tcp")} <= {"127.0.0.1", "::1"}
        prompts = [random_tokens(length, seed=length) for length in (60, 61, 150)]
        for sampling in ({"prompt_logprobs": 1}, {"temperature": 1, "frequency_penalty": 0.5}):
            requests = requests_for(prompts, 42, **sampling)
            assert_matches_transformers(tiny(variant), requests, answer(engine, requests))
        assert engine.stats().host_hit_tokens
        assert engine.stats().preemptions or variant == "mixed-windows"
    finally:
        engine.close()
    assert not rank.is_running()


def test_a_size_that_does_not_divide_the_heads_is_refused(tiny):
    with pytest.raises(OctavoError, match=r"size 3 does not divide .* 4 heads .* These sizes do: 1, 2, 4\."):
        start(tiny("llama"), tensor_parallel_size=3)
