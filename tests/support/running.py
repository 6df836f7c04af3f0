"""Runs requests through an engine, and holds them against transformers."""

import functools
import random
from dataclasses import dataclass, field

import numpy as np
import torch
import transformers
from octavo.configs.sampling import Sampling
from octavo.configs.settings import EngineSettings
from octavo.engine.engine import Engine
from octavo.engine.messages import Request

TOLERANCE = 0.002


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    top: list = field(default_factory=list)
    top_ids: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    prompt_top: list = field(default_factory=list)
    cached: int | None = None
    finish: tuple | None = None


def start(model, device="cpu", twin=None, **settings):
    """`twin` stands in for the engine's Device."""
    defaults = {"dtype": "float32", "kv_cache_tokens": 4096, "max_num_seqs": 8, "host_cache_gb": 0}
    defaults["max_num_batched_tokens"] = 256
    engine = Engine(EngineSettings(model=str(model), device=device, **defaults | settings), twin)
    engine.worker.host.memory.wait()
    engine.scheduler.cache.offload.pays = lambda pages, tokens: True  # tests do not depend on timings
    engine.scheduler.pacer.token_seconds, engine.scheduler.pacer.time_step = 1e-9, lambda *timing: None
    return engine


def random_tokens(count, seed=0, vocabulary=250):
    return random.Random(seed).choices(range(3, vocabulary), k=count)


def requests_for(prompts, max_tokens=8, **sampling):
    return [
        Request(index, prompt, Sampling(max_tokens, **{"logprobs": 2} | sampling))
        for index, prompt in enumerate(prompts)
    ]


def gather(outputs, answers):
    for request, cached in outputs.started.items():
        assert answers[request].cached is None
        answers[request].cached = cached
    for request, scores in outputs.prompt_logprobs.items():
        answers[request].prompt_logprobs += scores.chosen.tolist()
        answers[request].prompt_top += list(scores.top)
    for request, tokens in outputs.tokens.items():
        assert answers[request].finish is None
        answers[request].tokens += tokens
    for request, scores in outputs.logprobs.items():
        answers[request].logprobs += scores.chosen.tolist()
        answers[request].top += scores.top.tolist()
        answers[request].top_ids += scores.top_ids.tolist()
    for request, finish in outputs.finished.items():
        assert answers[request].finish is None
        answers[request].finish = finish


def answer(engine, requests):
    answers = {request.id: Answer() for request in requests}
    for steps, outputs in enumerate(engine.run(requests)):
        assert steps < 20_000, "the engine makes no progress"
        gather(outputs, answers)
    assert engine.stats().pages_used == 0
    return list(answers.values())


def first_distributions(answers):
    """[answers, vocabulary], of requests that asked for the logprobs of every token."""
    return np.array([np.array(got.top[0])[np.argsort(got.top_ids[0])] for got in answers])


def mean_kl(exact, lossy):
    return (np.exp(exact) * (exact - lossy)).sum(1).mean()


@functools.lru_cache(2)
def reference(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def reference_logprobs(model, tokens):
    """[tokens, vocabulary]: row i predicts token i + 1."""
    return reference(str(model))(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(1).numpy()


def assert_matches_transformers(model, requests, answers):
    for request, got in zip(requests, answers, strict=True):
        tokens, first = [*request.prompt, *got.tokens], len(request.prompt) - 1
        expected = reference_logprobs(model, tokens)[:-1]
        chosen = expected[np.arange(len(expected)), tokens[1:]]
        assert got.finish.reason == "length"
        assert len(got.tokens) == request.sampling.max_tokens
        np.testing.assert_allclose(got.logprobs, chosen[first:], atol=TOLERANCE, rtol=0)
        if request.sampling.temperature == 0:
            np.testing.assert_allclose(chosen[first:], expected[first:].max(1), atol=TOLERANCE, rtol=0)
        if request.sampling.prompt_logprobs is not None:
            np.testing.assert_allclose(got.prompt_logprobs, chosen[:first], atol=TOLERANCE, rtol=0)
