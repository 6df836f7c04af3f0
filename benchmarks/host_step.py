"""The host's work in one decode step of 256 rows, at Llama-3.1-8B's attention shapes. Needs no GPU.

Everything that the engine process does is timed: scheduling, the Triton backend's plan, staging, sampling
parameters, digesting and pickling the result. The device is a stand-in whose graphs return at once, so the
cost of CUDA's own calls (two uploads, two graph launches, a download and two events) is not in the figure.
"""

import json
import os
import pickle
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from octavo.configs.sampling import Sampling
from octavo.configs.settings import EngineSettings
from octavo.engine import runner
from octavo.engine.device import Device
from octavo.engine.engine import Engine
from octavo.engine.messages import Request
from octavo.models.decoder import Decoder

ROWS, STEPS, VOCABULARY = 256, 600, 1200  # a prompt then has about 550 distinct tokens
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
}


class InstantDevice(Device):
    has_graphs = True
    depth = 2

    def capture(self, work: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        result = work()
        return lambda: result


def milliseconds(folder: str, shared: int, penalty: float) -> list[float]:
    settings = EngineSettings(
        model=folder,
        load_format="dummy",
        backend="triton",
        dtype="bfloat16",
        max_num_seqs=ROWS,
        max_num_batched_tokens=8192,
        kv_cache_tokens=500_000,
    )
    engine, dice = Engine(settings, InstantDevice()), random.Random(0)
    prefix = dice.choices(range(VOCABULARY), k=shared)
    for request in range(ROWS):
        prompt = prefix + dice.choices(range(VOCABULARY), k=dice.randrange(50, 1500))
        sampling = Sampling(2 * STEPS, temperature=0.7, top_p=0.9, repetition_penalty=penalty, stop_ids=[63])
        engine.submit(Request(request, prompt, sampling))
    while len(engine.step().tokens) < ROWS:
        pass
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        pickle.dumps(engine.step())
        times.append(1000 * (time.perf_counter() - start))
    return times


def main() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    from octavo.kernels.gpu.backend import TritonBackend

    Decoder.__call__ = lambda self, tokens, batch, caches, expanded, keep: torch.zeros(len(keep), 1)
    Decoder.logits = lambda self, hidden: hidden
    runner.constrain = lambda logits, extras: None
    TritonBackend.sample = lambda self, logits, draws: torch.ones(len(logits), dtype=torch.int32)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        for label, *case in (("separate prompts", 0, 1), ("one shared 8K prefix", 8192, 1), ("penalized", 0, 1.1)):
            times = milliseconds(folder, *case)
            print(f"{label}: mean {statistics.mean(times):.2f} ms, p99 {statistics.quantiles(times, n=100)[98]:.2f} ms")


if __name__ == "__main__":
    main()
