"""Sampling through the engine, against logits from transformers."""

import tracemalloc
from array import array
from collections import Counter
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from octavo.configs.sampling import Sampling
from octavo.engine.logits import constrain
from octavo.engine.messages import Request
from octavo.engine.sampler import Sampler
from octavo.scheduler.step import Step
from support.running import Answer, answer, gather, random_tokens, reference, reference_logprobs, requests_for, start

PROMPT = random_tokens(20)
WIDE_BIAS = {token: token * 7 % 11 / 10 for token in range(250)}


@pytest.fixture(scope="module")
def engine(tiny, device):
    engine = start(tiny("llama"), device, max_num_seqs=64)
    engine.scheduler.drafter.time_step = lambda *timing: None  # so that drafts do not depend on timings
    return engine


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.4},
        {"presence_penalty": 2, "frequency_penalty": 0.3},
        {"frequency_penalty": 0.05, "logit_bias": {5: 7, 6: 7, 7: -100}},
        {"logit_bias": {9: 100, 5: 50}, "stop_ids": [9], "min_tokens": 17},
        {"repetition_penalty": 0.6, "frequency_penalty": 0.1, "logit_bias": WIDE_BIAS},
    ],
)
@pytest.mark.parametrize("prompt", [PROMPT, random_tokens(120)], ids=["few tokens", "many tokens"])
def test_penalties_bias_and_min_tokens_at_every_position(settings, prompt, engine, tiny):
    [request] = requests_for([prompt], 40, **settings)
    [got], sampling = answer(engine, [request]), request.sampling
    with torch.no_grad():
        every_logits = reference(tiny("llama"))(torch.tensor([prompt + got.tokens])).logits[0, len(prompt) - 1 :]
    for position, token in enumerate(got.tokens):
        logits, counts = every_logits[position].clone(), Counter(got.tokens[:position])
        assert got.logprobs[position] == pytest.approx(logits.log_softmax(0)[token].item(), abs=0.002)
        for seen in {*prompt, *counts}:
            logits[seen] *= sampling.repetition_penalty ** (-1 if logits[seen] > 0 else 1)
        for seen, count in counts.items():
            logits[seen] -= sampling.presence_penalty + count * sampling.frequency_penalty
        for biased, bias in sampling.logit_bias.items():
            logits[biased] += bias
        if position < sampling.min_tokens:
            logits[sampling.stop_ids] = -torch.inf
        assert logits[token] > logits.max() - 0.002
    assert (len(got.tokens), got.finish.reason) == ((18, "stop") if sampling.min_tokens else (40, "length"))


@pytest.mark.parametrize("settings", [{"temperature": 1e-40}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}])
def test_degenerate_settings_are_greedy_and_leave_logprobs_alone(settings, engine):
    [greedy] = answer(engine, requests_for([PROMPT]))
    [got] = answer(engine, requests_for([PROMPT], **{"temperature": 1} | settings))
    assert got.tokens == greedy.tokens == [top[0] for top in got.top_ids]
    np.testing.assert_allclose(got.logprobs, greedy.logprobs, atol=0.002)


def test_choices_follow_the_models_distribution(engine, tiny):
    sampling = Sampling(1, temperature=0.7, top_k=6, seed=-5)
    answers = answer(engine, [Request(n, PROMPT, replace(sampling, choice=n)) for n in range(1000)])
    counts = Counter(got.tokens[0] for got in answers)
    weights = np.exp(reference_logprobs(tiny("llama"), PROMPT)[-1] / 0.7)
    best = np.argsort(weights)[-6:]
    expected = 1000 * weights[best] / weights[best].sum()
    assert counts.keys() == set(best)
    assert (((np.array([counts[token] for token in best]) - expected) ** 2) / expected).sum() < 25  # chi-square, 5 df


def test_a_seed_gives_the_same_tokens_in_any_batch(engine):
    requests = [Request(n, PROMPT, Sampling(12, temperature=1, seed=3, choice=n)) for n in range(4)]
    together = [got.tokens for got in answer(engine, requests)]
    assert len(set(map(tuple, together))) == 4
    assert [answer(engine, [request])[0].tokens for request in reversed(requests)] == together[::-1]


def test_non_finite_logits_fail_only_their_own_request(tiny, device, monkeypatch):
    engine = start(tiny("llama"), device, enforce_eager=True)
    healthy = [random_tokens(70, seed, vocabulary=200) for seed in range(2)]
    expected = answer(engine, requests_for(healthy))
    engine.reset_prefixes("")
    backend = engine.worker.runner.backend
    embed = backend.embed
    monkeypatch.setattr(
        backend, "embed", lambda tokens, table: embed(tokens, table).masked_fill((tokens == 249)[:, None], torch.nan)
    )
    poisoned = [249, *healthy[0]]
    requests = requests_for([healthy[0], poisoned, healthy[1]])
    requests += [Request(3, poisoned, Sampling(0, prompt_logprobs=1))]
    first, failed, second, failed_scoring = answer(engine, requests)
    assert [first.tokens[0], second.tokens[0]] == [got.tokens[0] for got in expected]
    assert (failed.finish.reason, failed.tokens) == ("error", [])
    assert (failed_scoring.finish.reason, failed_scoring.prompt_logprobs) == ("error", [])
    monkeypatch.undo()
    [recovered] = answer(engine, requests_for([poisoned]))
    assert (recovered.cached, recovered.finish.reason) == (0, "length")


@pytest.mark.parametrize("vocabulary", [1, 33, 259])
def test_masks_forbid_just_the_tokens_with_a_clear_bit(vocabulary, device):
    words = np.random.default_rng(0).integers(-(1 << 31), 1 << 31, (2, -(-vocabulary // 32)), np.int32)
    logits = torch.randn(3, vocabulary)
    expected = logits.clone()
    for row, mask in zip((2, 0), words.tolist(), strict=True):
        expected[row, [token for token in range(vocabulary) if not mask[token // 32] >> token % 32 & 1]] = -torch.inf
    extras = {"masks": torch.from_numpy(words), "masked_samples": torch.tensor([2, 0], dtype=torch.int32)}
    constrain(logits := logits.to(device), {name: tensor.to(device) for name, tensor in extras.items()})
    assert torch.equal(logits.cpu(), expected)


@pytest.mark.parametrize("max_tokens", [2, 8])
def test_a_grammar_that_runs_into_a_dead_end_fails_only_its_request(tiny, device, max_tokens):
    stuck = Sampling(max_tokens, grammar='start: "ab"\n', stop_ids=[ord("b")])
    failed, other = answer(start(tiny("llama"), device), [Request(0, [5], stuck), Request(1, [6], Sampling(8))])
    assert failed.finish.bad_request and "no token here but a stop token" in failed.finish.error
    assert failed.tokens == [ord("a")]
    assert (other.finish.reason, len(other.tokens)) == ("length", 8)


def test_rows_with_wide_and_narrow_edits_get_their_own_in_one_batch(engine):
    prompts, biases = [PROMPT, random_tokens(120, 1)], [{}, {7: 2}, WIDE_BIAS, dict.fromkeys(range(100), -3)]
    requests = [
        Request(n, prompts[n // 4 % 2], Sampling(4, repetition_penalty=1 + n % 3, logit_bias=biases[n % 4]))
        for n in range(48)
    ]
    together = [got.tokens for got in answer(engine, requests)]
    assert together[-24:] == [answer(engine, [request])[0].tokens for request in requests[-24:]]


def test_choices_share_their_bias_and_their_prompts_tokens():
    vocabulary, rows = 49_152, 256
    prompt = list(range(vocabulary))
    sampling = Sampling(1, repetition_penalty=2, logit_bias=dict.fromkeys(prompt, 1.0))
    sampler, ones = Sampler(rows, vocabulary), np.ones(rows, np.int32)
    tracemalloc.start()
    try:
        for n in range(4 * rows):
            sampler.add(Request(n, prompt, replace(sampling, choice=n)), None)
            assert tracemalloc.get_traced_memory()[1] < 1 << 20
        sampler.admit([(n, n) for n in range(rows)])
        extras = sampler.plan(Step(np.arange(rows, dtype=np.int32), ones, ones, ones, ones)).extras
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert sum(each.nbytes for each in extras.values()) < 2 << 20


@pytest.mark.parametrize(("likelier", "ending"), [("c", "length"), ("a", "error")])
def test_a_draft_that_the_grammar_cannot_continue_matters_only_if_it_is_sampled(engine, monkeypatch, likelier, ending):
    drafter = engine.scheduler.drafter
    monkeypatch.setattr(drafter, "counts", lambda running: [int(len(s.tokens) == len(PROMPT) + 2) for s in running])
    monkeypatch.setattr(drafter, "draft", lambda sequence, count: array("i", [ord("a")]))
    bias = {ord(likelier): 100, ord("b"): -100}
    sampling = Sampling(6, grammar='start: "cd" /(ab|cd)+/', stop_ids=[ord("b")], logit_bias=bias)
    drafted = drafter.drafted
    [got] = answer(engine, [Request(0, PROMPT, sampling)])
    assert got.finish.reason == ending
    if ending == "length":
        assert (bytes(got.tokens), drafter.drafted) == (b"cdcdcd", drafted + 1)
    else:
        assert got.finish.bad_request and "no token here but a stop token" in got.finish.error


@pytest.mark.parametrize("depth", [1, 2])
def test_a_sequence_sits_out_while_its_mask_is_late(engine, monkeypatch, depth):
    monkeypatch.setattr(engine, "depth", depth)
    late, other = Request(0, PROMPT, Sampling(40, grammar="start: /([a-f][0-9])+/")), Request(1, PROMPT, Sampling(30))
    expected, answers = answer(engine, [late, other]), {0: Answer(), 1: Answer()}
    engine.submit(late)
    while len(answers[0].tokens) < 3:
        gather(engine.step(), answers)
    forkers = [child for child in psutil.Process().children() if "octavo.engine.grammar.forker" in child.cmdline()]
    frozen = [process for forker in forkers for process in forker.children()]
    for process in frozen:
        process.suspend()
    try:
        engine.submit(other)
        while not answers[1].finish:
            gather(engine.step(), answers)
        assert (engine.stats().compiling, engine.stats().running) == (1, 0)
    finally:
        for process in frozen:
            process.resume()
    for outputs in engine.run([]):
        gather(outputs, answers)
    assert [got.tokens for got in answers.values()] == [got.tokens for got in expected]
