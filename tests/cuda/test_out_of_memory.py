"""Each way to run out of device memory ends with a message that says what to do, no traceback and no hang."""

import pytest
from cuda import traffic
from cuda.harness import CONFIGS, DEEPSEEK, LLAMA, MIB, RTX_4090, UNCHECKED
from cuda.steps import error_of_a_step_with_no_memory

OUT_OF_MEMORY = "The GPU ran out of memory"


def test_weights_that_are_too_large_are_refused_before_they_load(stand_in):
    gpu = stand_in(**RTX_4090)
    log = gpu.refusal(CONFIGS / DEEPSEEK, *UNCHECKED)
    assert "weights need" in log and "--tensor-parallel-size" in log
    assert gpu.counters["peak_device_bytes"] < 100 * MIB


def test_a_pool_that_is_too_large_is_refused(stand_in, two_layers):
    log = stand_in().refusal(two_layers(LLAMA), *UNCHECKED, "--kv-cache-tokens", "20M")
    assert "--kv-cache-tokens" in log and "is left beside the model" in log


def test_the_pool_takes_only_what_another_program_has_left(stand_in):
    gpu = stand_in(taken_mib=50_000)
    with gpu.guarded_server(CONFIGS / LLAMA, "--host-cache-gb", 0) as server:
        traffic.heaviest_steps(server)
    assert gpu.counters["failed_allocations"] == 0


# Two layers and the embeddings take under 3 GiB, and the pool most of the rest.
@pytest.mark.parametrize("crowded_at_mib", [1500, 20_000], ids=["loading", "making-the-pool"])
def test_memory_that_is_taken_away_during_the_start(crowded_at_mib, stand_in, two_layers):
    assert OUT_OF_MEMORY in stand_in(crowded_at_mib=crowded_at_mib).refusal(two_layers(LLAMA), *UNCHECKED)


@pytest.mark.parametrize("ranks", [1, 4])
def test_memory_that_is_taken_away_while_serving(ranks, stand_in, two_layers):
    """The server goes on for as long as the blocks that torch has cached are enough."""
    gpu = stand_in(gpus=ranks)
    with gpu.server(two_layers(LLAMA), *UNCHECKED, "--tensor-parallel-size", ranks) as server:
        gpu.counters.take_device_memory(gpu.card["memory_mib"] * MIB)
        reply = server.fetch("/v1/completions", {"prompt": traffic.fresh_tokens(9000), "echo": True, "logprobs": 1})
        if reply.status != 200:
            assert (reply.status, server.process.wait(120)) == (503, 1)
            assert OUT_OF_MEMORY in server.log


def test_a_step_that_finds_no_memory_says_so(stand_in, two_layers):
    assert OUT_OF_MEMORY in stand_in().call(error_of_a_step_with_no_memory, str(two_layers(LLAMA)))
