"""Two CPU ranks against transformers, through preemption and offload."""

import subprocess
import sys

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


# Rank 0's place is taken by a sender of pickles, framed as the front frames them. It exits when rank 1 does.
IMPOSTOR = """
import os, sys, time
import torch, torch.distributed as dist
from octavo.configs.blueprint import Blueprint
from octavo.configs.settings import EngineSettings
from octavo.engine import parallel, pipes, ranks
model, mark = sys.argv[1:]

class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, (mark,)

settings = EngineSettings(model=model, device="cpu", tensor_parallel_size=2, kv_cache_tokens=64, host_cache_gb=0)
with torch.inference_mode():
    leader = parallel.Leader(Blueprint.find(settings))
data = bytearray(pipes.frame(("forward", (MakesAFolder(),)))).ljust(ranks.FRAME_BYTES)
dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, leader.ranks._control)
time.sleep(300)
"""


def test_a_pickle_in_a_steps_place_runs_nothing(tiny, tmp_path):
    command = [sys.executable, "-P", "-c", IMPOSTOR, tiny("llama"), tmp_path / "mark"]
    sent = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert not (tmp_path / "mark").exists()
    assert sent.returncode == 1
    assert "Rank 1: A message is not one of rank 0's calls" in sent.stderr
