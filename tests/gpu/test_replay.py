"""Steps replayed from graphs equal eager ones. Without a GPU, a recording stands in for each graph."""

import random

import numpy as np
import pytest
import torch
import transformers
from octavo.configs.budget import SHORT_ROW
from octavo.configs.sampling import Sampling
from octavo.engine import worker
from octavo.engine.messages import Request
from octavo.kernels.backend import Bucket
from octavo.kernels.gpu import backend
from support.replay import HostSync, Recording, ReplayingDevice
from support.running import Answer, answer, assert_matches_transformers, gather, requests_for, start
from support.tiny import VARIANTS, tiny_checkpoint

VOCABULARY = 4  # so small that every context repeats itself, and gets drafts
BUCKETS = [Bucket(4, 96), Bucket(2, SHORT_ROW), Bucket(4, 1), Bucket(1, 1)]


def requests():
    """Two share 128 tokens. They end at different steps, and all cross the end of a page."""
    prefix, first, second, lone = (random.Random(size).choices(range(VOCABULARY), k=size) for size in (128, 29, 30, 60))
    prompts = [prefix + first, prefix + second, lone]
    rules = [Sampling(4, logprobs=1), Sampling(5, temperature=1, top_p=0.9, seed=1), Sampling(14)]
    return [Request(index, *request) for index, request in enumerate(zip(prompts, rules, strict=True))]


@pytest.mark.parametrize(
    ("variant", "cache_format"),
    [("llama", "auto"), ("llama", "int8"), ("llama", "int4"), ("mixed-windows", "auto"), ("deepseek-v3", "auto")],
)
def test_replayed_steps_equal_eager_ones(variant, cache_format, device, tmp_path, monkeypatch):
    family, overrides = VARIANTS[variant]
    model = tiny_checkpoint(tmp_path, family, **overrides | {"vocab_size": VOCABULARY})
    monkeypatch.setattr(worker, "choose_buckets", lambda *limits: BUCKETS)
    monkeypatch.setattr(backend, "MIN_SHARED_READS", 32)
    settings = {"backend": "triton", "kv_cache_dtype": cache_format, "max_num_seqs": 4, "max_num_batched_tokens": 112}
    eager = answer(start(model, device, enforce_eager=True, speculation=False, **settings), requests())

    engine = start(model, device, ReplayingDevice() if device == "cpu" else None, **settings)
    engine.scheduler.drafter.time_step = lambda *timing: None
    engine.scheduler.drafter.max_rows = 2
    planned, plan = [], engine.worker.runner.backend.plan
    engine.worker.runner.backend.plan = lambda rows: planned.append(rows) or plan(rows)
    for expected, replayed in zip(eager, answer(engine, requests()), strict=True):
        assert replayed.tokens == expected.tokens
        np.testing.assert_allclose(replayed.logprobs, expected.logprobs, atol=2e-3 if cache_format == "auto" else 0.05)
    assert {rows.bucket.width for rows in planned if rows.bucket} == {1, SHORT_ROW, 96}
    assert any(rows.bucket and rows.groups for rows in planned)


def test_real_weights_give_the_tokens_of_transformers_through_mixed_graphs(smol, device):
    """A short prompt arrives while the first request decodes."""
    texts = ["The capital of France is", "Water is made of hydrogen and oxygen, and salt is made of sodium and"]
    first, second = requests_for(transformers.AutoTokenizer.from_pretrained(smol)(texts).input_ids, 3, logprobs=0)
    settings = {"backend": "triton", "max_num_seqs": 2, "max_num_batched_tokens": 16, "speculation": False}
    engine = start(smol, device, ReplayingDevice() if device == "cpu" else None, **settings)
    planned, plan = [], engine.worker.runner.backend.plan
    engine.worker.runner.backend.plan = lambda rows: planned.append(rows) or plan(rows)
    answers = [Answer(), Answer()]
    engine.submit(first)
    gather(engine.step(), answers)
    engine.submit(second)
    while engine.busy:
        gather(engine.step(), answers)
    assert_matches_transformers(smol, [first, second], answers)
    assert all(rows.bucket for rows in planned), "a step ran eagerly"
    assert any(rows.bucket.is_mixed and rows.counts[0] == 1 < SHORT_ROW < rows.counts[-1] for rows in planned)


@pytest.mark.parametrize(
    "read", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.nonzero, bool, lambda x: x[x > 0]]
)
def test_a_recording_refuses_to_wait_for_the_device(read):
    x = torch.ones(1)
    with torch.inference_mode(), pytest.raises(HostSync):
        Recording(lambda: read(x + 1))


def test_a_recording_follows_tensors_and_freezes_scalars():
    x, scalars = torch.ones(2, 2), [2]
    with torch.inference_mode():
        recording = Recording(lambda: x.T.reshape(4) * scalars[0])
        x[0], scalars[0] = 5, 3
        assert recording.replay().tolist() == [10, 2, 10, 2]
