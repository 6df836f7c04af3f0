"""A prompt gives the same logprobs whether it is cold, cached, shared, restored, drafted or overlapped."""

import random
from collections import defaultdict
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from octavo.configs.errors import OctavoError
from octavo.configs.sampling import WHOLE_VOCABULARY
from octavo.engine.device import Device, PassedMark
from octavo.engine.engine import READY_BYTES
from support.running import (
    Answer,
    answer,
    assert_matches_transformers,
    first_distributions,
    gather,
    mean_kl,
    random_tokens,
    reference,
    requests_for,
    start,
)

MODELS = ["llama", "mixed-windows", "mistral", "deepseek-v3"]
DOCUMENT = random_tokens(200)


class LateMark(PassedMark):
    def __init__(self, copies, polls):
        super().__init__()
        self.copies, self.polls = copies, polls

    def query(self):
        self.polls -= 1
        if self.polls < 0:
            self.synchronize()
        return self.polls < 0

    def synchronize(self):
        self.polls = -1
        while self.copies:
            target, source = self.copies.pop()
            target.copy_(source)


class LateDevice(Device):
    """Copies run some steps after they were issued, or fail and leave rubbish. Fresh memory is NaN."""

    depth = 2

    def __init__(self, failure_rate=0.0):
        super().__init__()
        self.dice, self.failure_rate = random.Random(0), failure_rate

    def allocate(self, nbytes):
        return super().allocate(nbytes).fill_(255)

    def transfer(self, copies, to_host, after):
        for target, _ in copies:
            target.fill_(255)
        if self.dice.random() < self.failure_rate:
            raise RuntimeError("the copy failed")
        return PassedMark(), LateMark(list(copies), self.dice.randrange(5))


def every_path(engine, **sampling):
    """The requests and their answers: cold, cached, partly cached, restored, and shared in a batch."""
    partly = DOCUMENT[:141] + random_tokens(20, seed=1)
    others = [[random_tokens(300, seed)] for seed in (2, 3, 4, 5)]
    batch = [random_tokens(160, seed=6) + random_tokens(3, seed) for seed in range(3)]
    requests, answers = [], []
    for prompts in [[DOCUMENT], [DOCUMENT], [partly], *others, [DOCUMENT], batch]:
        requests += (new := requests_for(prompts, 4, **sampling))
        answers += answer(engine, new)
    return requests, answers


@pytest.mark.parametrize("variant", MODELS)
def test_every_path_matches_transformers(variant, tiny, device):
    engine = start(tiny(variant), device, kv_cache_tokens=512, host_cache_gb=0.01)
    engine.scheduler.limits = replace(engine.scheduler.limits, min_shared_reads=0 if variant != "mistral" else None)
    requests, answers = every_path(engine)
    assert_matches_transformers(tiny(variant), requests, answers)
    assert [got.cached for got in answers[:3] + answers[7:8] + answers[9:]] == [0, 199, 141, 199, 160, 160]
    assert engine.stats().host_hit_tokens > 0


@pytest.mark.parametrize(
    ("variant", "cache_format", "bound"),
    [(variant, "int8", 0.005) for variant in MODELS]
    + [("llama", "fp8", 0.03), ("llama", "int4", 0.15), ("mixed-windows", "int4", 0.3)],
)
def test_quantized_formats_on_every_path(variant, cache_format, bound, tiny, device):
    """The KL of the first sampled token's distribution from that of the exact cache.

    Random weights are far touchier than trained ones; a wrong page would cost a KL of about 2.
    """
    if cache_format == "fp8" and device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    distributions = []
    for setting in ("auto", cache_format):
        engine = start(tiny(variant), device, kv_cache_dtype=setting, kv_cache_tokens=512, host_cache_gb=0.01)
        _, answers = every_path(engine, logprobs=250)
        distributions.append(first_distributions(answers))
    assert 0 < mean_kl(*distributions) < bound
    assert answers[7].cached >= 192
    assert engine.stats().host_hit_tokens > 0


@pytest.mark.parametrize("cache_format", ["auto", "int8", "int4"])
def test_restored_pages_are_the_same_bytes(cache_format, tiny, device):
    engine = start(tiny("llama"), device, kv_cache_dtype=cache_format, kv_cache_tokens=320, host_cache_gb=0.01)

    def document_pages():
        hit = engine.scheduler.cache.index.match(("", ""), np.array(DOCUMENT, np.int32), 192, True, use_host=False)
        return engine.worker.runner.arena[[page for node in hit.nodes for page in node.pages[0] if page >= 0]].clone()

    answer(engine, requests_for([DOCUMENT]))
    before = document_pages()
    answer(engine, requests_for([random_tokens(300, seed=1)]))
    assert len(document_pages()) == 0
    answer(engine, requests_for([DOCUMENT]))
    assert len(before) >= 6
    assert torch.equal(document_pages(), before)


def test_int4_does_not_depend_on_chunks_drafts_or_preemption(tiny, device):
    requests = requests_for([DOCUMENT[:n] + DOCUMENT[:9] * 3 for n in (1, 70, 101)], 70, logit_bias={5: 9, 6: 9})
    plain = answer(start(tiny("llama"), device, kv_cache_dtype="int4", speculation=False), requests)
    engine = start(tiny("llama"), device, kv_cache_dtype="int4", max_num_batched_tokens=21, kv_cache_tokens=256)
    engine.scheduler.drafter.time_step = lambda *timing: None
    for got, expected in zip(answer(engine, requests), plain, strict=True):
        assert got.tokens == expected.tokens
        np.testing.assert_allclose(got.logprobs, expected.logprobs, atol=0.02)
    assert engine.stats().preemptions
    assert 0 < engine.stats().accepted_tokens < engine.stats().drafted_tokens


def test_int4_refuses_mla(tiny):
    with pytest.raises(OctavoError, match="int4 does not support MLA"):
        start(tiny("deepseek-v3"), kv_cache_dtype="int4")


@pytest.mark.parametrize("variant", ["llama", "deepseek-lite"])
def test_layer_budgets_equal_a_dense_model_with_the_same_masks(variant, tiny, device):
    engine = start(
        tiny(variant), device, layer_budgets=[0.2, 0.8], layer_budget_total=100, kv_cache_tokens=160,
        max_num_batched_tokens=40,
    )  # fmt: skip
    tokens = random_tokens(400)  # far more than the pool could hold whole
    [got] = answer(engine, requests_for([tokens], 0, prompt_logprobs=WHOLE_VOCABULARY))

    query, key = torch.arange(400)[:, None], torch.arange(400)
    model, hooks = reference(tiny(variant)), []
    for layer, budget in zip(model.model.layers, [20, 80], strict=True):
        visible = (key <= query) & ((key < 4) | (key > query - (budget - 4)))
        mask = {"attention_mask": torch.where(visible, 0.0, -torch.inf)[None, None]}
        hook = lambda _, args, kwargs, mask=mask: (args, kwargs | mask)  # noqa: E731
        hooks.append(layer.self_attn.register_forward_pre_hook(hook, with_kwargs=True))
    with torch.no_grad():
        expected = model(torch.tensor([tokens]), use_cache=False).logits[0, :-1].log_softmax(1)
    for hook in hooks:
        hook.remove()
    np.testing.assert_allclose(np.array(got.prompt_top), expected, atol=0.002)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer_budgets": [0.5, 0.5]}, "together with --layer-budget-total"),
        ({"layer_budgets": [0.5, 0.9], "layer_budget_total": 100}, "sum to 1"),
        ({"layer_budgets": [4]}, "a budget of 4"),
        ({"layer_budgets": [9, 9, 9]}, "3 bands, and the model 2 layers"),
    ],
)
def test_impossible_budgets(settings, message, tiny):
    with pytest.raises(OctavoError, match=message):
        start(tiny("llama"), **settings)


def run_storm(engine, seed):
    """Returns the answers that were not aborted, and the prefixes of those that were."""
    dice, answers = random.Random(seed), defaultdict(Answer)
    for request in requests_for([DOCUMENT[: dice.randrange(1, 200)] + random_tokens(40, n) for n in range(16)]):
        sampling = replace(
            request.sampling,
            max_tokens=dice.choice([1, 110, 110]),
            temperature=dice.choice([0, 1]),
            seed=request.id,
            logit_bias=dict.fromkeys(range(20, 23), dice.choice([0, 5])),
            stop_ids=range(dice.choice([0, 0, 8])),
            min_tokens=dice.choice([0, 0, 9]),
            frequency_penalty=dice.choice([0, 0, -0.5]),
        )
        engine.submit(replace(request, sampling=sampling, salt=dice.choice("ab")))
    for count in range(10_000):
        gather(engine.step(), answers)
        if count in (7, 30, 60):
            engine.abort(count % 13)
        if not engine.busy:
            assert engine.stats().pages_used == 0
            return [answers[request].tokens for request in range(16) if request not in (7, 4, 8)]
    raise AssertionError("the engine makes no progress")


@pytest.mark.parametrize("variant", ["mixed-windows", "deepseek-v3"])
@pytest.mark.parametrize("failure_rate", [0, 0.2])
def test_overlap_drafts_preemption_and_late_copies_change_no_token(variant, failure_rate, tiny, device):
    calm = start(tiny(variant), device, speculation=False, prefix_caching=False)
    calm.depth = 1
    pool = 224 if variant == "mixed-windows" else 352
    twin = LateDevice(failure_rate) if device == "cpu" else None
    engine = start(tiny(variant), device, twin, kv_cache_tokens=pool, host_cache_gb=0.001, max_num_batched_tokens=64)
    engine.scheduler.drafter.time_step = lambda *timing: None
    assert run_storm(engine, seed=1) == run_storm(calm, seed=1)
    stats = engine.stats()
    assert min(stats.preemptions, stats.pages_offloaded, stats.accepted_tokens) > 0


def test_prompt_logprobs_do_not_depend_on_the_cache(tiny, device):
    engine, requests = start(tiny("llama"), device), requests_for([DOCUMENT], 0, prompt_logprobs=1)
    [first], [second] = answer(engine, requests), answer(engine, requests)
    assert len(first.prompt_logprobs) == 199
    assert first.prompt_logprobs == second.prompt_logprobs
    assert (second.tokens, second.finish.reason) == ([], "length")


def test_a_host_tier_that_cannot_be_allocated_means_recompute(tiny):
    class Stingy(Device):
        def allocate_host(self, nbytes):
            raise RuntimeError("cannot pin")

    engine = start(tiny("llama"), twin=Stingy(), kv_cache_tokens=512, host_cache_gb=0.01)
    assert_matches_transformers(tiny("llama"), *every_path(engine))
    assert engine.stats().pages_offloaded == 0


def test_an_idle_engine_readies_a_bounded_part_of_the_pool_and_changes_no_page(tiny):
    engine = start(tiny("llama"), kv_cache_tokens=1 << 21)
    assert engine.worker.runner.arena.nbytes > 1.5 * READY_BYTES
    answer(engine, requests_for([random_tokens(100)]))
    used = engine.worker.runner.arena[:4]
    before, resident = used.clone(), psutil.Process().memory_info().rss
    while engine.prepare():
        pass
    assert psutil.Process().memory_info().rss - resident == pytest.approx(READY_BYTES, rel=0.25)
    assert torch.equal(used, before)
