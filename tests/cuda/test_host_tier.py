"""Pinning, and the queue of copies. `test_serving.py` saves and restores in every cache format."""

import random

import pytest
from cuda import traffic
from cuda.harness import DEEPSEEK, LLAMA, MIB, SMALL_POOL_TOKENS, SMALL_TIERS
from octavo.configs.retention import PAGE_TOKENS
from support.serving import until

STREAM_ENTRIES = 1000  # about what a CUDA stream holds before the call that adds to it blocks


def test_by_default_nothing_is_pinned_until_the_pool_is_half_full(stand_in, two_layers):
    gpu = stand_in()
    with gpu.guarded_server(two_layers(LLAMA), "--kv-cache-tokens", SMALL_POOL_TOKENS) as server:
        traffic.complete(server, traffic.fresh_tokens(SMALL_POOL_TOKENS * 45 // 100), 200)
        assert gpu.counters["registered_host_bytes"] == 0
        traffic.complete(server, traffic.fresh_tokens(SMALL_POOL_TOKENS * 15 // 100), 200)
        until(lambda: gpu.counters["registered_host_bytes"])
        traffic.evict_everything(server)
        assert traffic.idle_stats(server)["pages_offloaded"] > 0


def test_a_restore_of_scattered_pages_never_fills_a_stream(stand_in, two_layers):
    gpu, pages = stand_in(), 8192
    tiers = "--kv-cache-tokens", pages * PAGE_TOKENS, "--host-cache-gb", 1.5
    with gpu.guarded_server(two_layers(DEEPSEEK), *tiers) as server:  # its pages are small
        gpu.wait_for_the_host_tier(server)
        traffic.complete(server, prompt := traffic.fresh_tokens(2000 * PAGE_TOKENS))
        # One-page prompts evict it, and their reuse in another order leaves few neighbours among the oldest pages.
        short = [traffic.fresh_tokens(PAGE_TOKENS) for _ in range(pages)]
        for prompts in (short, random.Random(0).sample(short, len(short))):
            for first in range(0, len(prompts), 128):
                traffic.complete(server, prompts[first : first + 128])
        before = gpu.counters.read()
        assert traffic.restore_from_the_host(server, prompt) > STREAM_ENTRIES
        assert gpu.counters.since(before)["pinned_copies"] > STREAM_ENTRIES
    assert gpu.counters["most_queued_copies"] < STREAM_ENTRIES


@pytest.mark.parametrize("pinnable_mib", [0, 300])
def test_when_pinning_fails_the_server_goes_on_with_what_it_has(pinnable_mib, stand_in, two_layers):
    gpu = stand_in(pinnable_mib=pinnable_mib)
    with gpu.guarded_server(two_layers(LLAMA), *SMALL_TIERS) as server:
        until(lambda: "The host tier stops at" in server.log)
        for _ in range(2):
            traffic.evict_everything(server)
        stats = traffic.idle_stats(server)
        assert bool(stats["pages_offloaded"]) == bool(pinnable_mib)
        assert stats["pages_offloaded"] * stats["page_bytes"] <= pinnable_mib * MIB
