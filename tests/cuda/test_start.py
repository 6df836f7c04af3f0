"""A GPU that cannot be trusted, or cannot be used, stops the start."""

import pytest
import torch
import triton
from cuda import traffic
from cuda.harness import CONFIGS, DEEPSEEK, DUMMY, LLAMA

OLD_DRIVER = 12080


@pytest.mark.parametrize(("model", "cache_format"), [(LLAMA, "int4"), (DEEPSEEK, "auto")])
def test_the_self_check_refuses_a_gpu_that_computes_nothing(model, cache_format, stand_in, two_layers):
    log = stand_in().refusal(two_layers(model), *DUMMY, "--kv-cache-dtype", cache_format)
    assert "self-check" in log.replace("--no-self-check", "") and "--no-self-check" in log
    assert torch.__version__ in log and triton.__version__ in log


def test_an_old_driver_stops_the_start_and_is_named(stand_in):
    log = stand_in(driver=OLD_DRIVER).refusal(CONFIGS / LLAMA, *DUMMY, "--device", "auto")
    assert "580" in log and "--device cpu" in log


def test_with_the_gpu_hidden_the_cpu_serves(stand_in, tiny):
    with stand_in(driver=OLD_DRIVER).server(tiny("llama"), *DUMMY, CUDA_VISIBLE_DEVICES="") as server:
        assert server.stats()["device"] == "cpu"
        traffic.complete(server, [5, 6, 7], 4, ignore_eos=True)


def test_more_ranks_than_gpus_are_refused(stand_in):
    log = stand_in(gpus=2).refusal(CONFIGS / LLAMA, *DUMMY, "--tensor-parallel-size", 4)
    assert "needs 4 GPUs" in log
