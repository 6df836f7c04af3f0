"""The unchanged server over real sockets, from start to shutdown, under every guard of `StandIn.guarded_server`."""

import pytest
from cuda import traffic
from cuda.harness import CONFIGS, DEEPSEEK, H100, LLAMA, MIB, RTX_4090, SMALL_TIERS
from octavo.configs.settings import EngineSettings

FOUR_GPUS = H100 | {"gpus": 4}
UTILIZATION = EngineSettings.model_fields["gpu_memory_utilization"].default

# The model, the machine and the flags. A new GPU feature adds a row.
TWO_LAYER_CASES = {
    "llama": (LLAMA, H100, []),
    "llama-int8": (LLAMA, H100, ["--kv-cache-dtype", "int8"]),
    "llama-fp8": (LLAMA, H100, ["--kv-cache-dtype", "fp8"]),
    "llama-int4": (LLAMA, H100, ["--kv-cache-dtype", "int4"]),
    "llama-24gb": (LLAMA, RTX_4090, []),
    "llama-four-ranks": (LLAMA, FOUR_GPUS, ["--tensor-parallel-size", 4]),
    "deepseek": (DEEPSEEK, H100, []),
}

WHOLE_CASES = {
    "llama": (LLAMA, H100, []),
    "llama-int4": (LLAMA, H100, ["--kv-cache-dtype", "int4"]),
    "llama-24gb": (LLAMA, RTX_4090, []),
    "deepseek": (DEEPSEEK, H100, []),
}


@pytest.mark.parametrize(("model", "card", "flags"), TWO_LAYER_CASES.values(), ids=TWO_LAYER_CASES)
def test_mixed_traffic_and_the_host_tier(model, card, flags, stand_in, two_layers):
    gpu = stand_in(**card)
    with gpu.guarded_server(two_layers(model), *SMALL_TIERS, *flags) as server:
        gpu.wait_for_the_host_tier(server)
        traffic.complete(server, prompt := traffic.fresh_tokens(36_000))
        traffic.evict_everything(server)
        assert traffic.restore_from_the_host(server, prompt) > 1000

        before = gpu.counters.read()
        traffic.mixed(server)
        assert gpu.counters.since(before)["replays"] > 0
    assert bool(gpu.counters["collectives"]) == ("gpus" in card)


@pytest.mark.parametrize(("model", "card", "flags"), WHOLE_CASES.values(), ids=WHOLE_CASES)
def test_a_whole_model_fills_its_share_of_the_memory_and_no_more(model, card, flags, stand_in):
    gpu = stand_in(**card)
    with gpu.guarded_server(CONFIGS / model, "--host-cache-gb", 0, *flags) as server:
        traffic.growing_batch(server)  # first, before other traffic has left large blocks in torch's cache
        traffic.mixed(server)
    assert UTILIZATION - 0.1 < gpu.counters["peak_device_bytes"] / (card["memory_mib"] * MIB) <= UTILIZATION
