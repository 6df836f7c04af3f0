"""Octavo in bf16, end to end, against transformers on a random checkpoint with a published model's attention.

The truth is transformers in fp32 on the same bf16 weights. A token's error is the root mean square, over the
vocabulary, of the difference from the true logprobs. The yardstick is the error of transformers' own bf16.
"""

import contextlib
import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from octavo.configs.budget import SHORT_ROW
from octavo.configs.sampling import WHOLE_VOCABULARY, Sampling
from octavo.engine.messages import Request
from support.running import Answer, answer, gather, random_tokens, start
from support.tiny import tiny_checkpoint

CONFIGS = Path(__file__).parents[1] / "gpu" / "configs"
# Times the yardstick. Rounding sends a few tokens to other experts, which gives them many times the usual error.
# So a kind of token is judged by its median, and a single token by the worst of all of transformers' thousands.
MEDIAN_FACTOR, WORST_FACTOR = 2, 3


class Sizes(NamedTuple):
    config: dict  # heads, their sizes and the routing stay as published
    prompts: tuple  # lengths of the prompts that are scored
    prefix: int
    arrivals: tuple  # the tokens that each request has beside the prefix
    output: int


FULL = Sizes(
    {"num_hidden_layers": 3, "hidden_size": 1024, "intermediate_size": 2048, "moe_intermediate_size": 256},
    prompts=(2500, 700, 129, 33),  # MLA expands the first
    prefix=2048,  # long enough that the rows which share it form a group
    arrivals=(40, 9, 100, 17, 1, 230, 33, 64, 470, 12) * 4,
    output=48,
)
TOY = Sizes(
    {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 32},
    prompts=(200, 33),
    prefix=64,
    arrivals=(20, 9, 12, 17, 1),
    output=6,
)
VOCABULARY = 1024


def check(name, folder, device, sizes):
    """The figures, with what is wrong under "problems"."""
    model = random_checkpoint(name, folder, sizes)
    requests, answers, steps = run_octavo(model, device, sizes)
    figures, problems = compare(model, device.torch_device, requests, answers)
    hits = sum(bool(each.cached) for each in answers)
    if not hits:
        problems.append("no request hit the cache")
    for kind in ("mixed", "decode"):
        if device.has_graphs and not steps[f"{kind}, replayed"]:
            problems.append(f"no {kind} step was replayed from a graph")
    return figures | {"cache_hits": hits, "steps": dict(steps), "problems": problems}


def random_checkpoint(name, folder, sizes):
    config = json.loads((CONFIGS / name / "config.json").read_text())
    if "kv_lora_rank" not in config:
        config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    config |= sizes.config | {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    del config["torch_dtype"]
    return tiny_checkpoint(folder, config.pop("model_type"), **config)


def run_octavo(model, device, sizes):
    """(requests, their answers, how many steps of each kind ran)"""
    scored = Sampling(sizes.output, logprobs=VOCABULARY, prompt_logprobs=WHOLE_VOCABULARY)
    requests = [Request(-size, random_tokens(size, size, VOCABULARY), scored) for size in sizes.prompts]
    replays = count_replays(device)
    settings = {
        "dtype": "bfloat16",
        "kv_cache_tokens": 32768,
        "max_num_seqs": 64,
        "max_num_batched_tokens": 2048,
        "self_check": False,  # this verdict must not depend on that one
        "speculation": False,  # drafts depend on timings, and so would the steps
    }
    with contextlib.closing(start(model, twin=device, **settings)) as engine:
        steps = count_steps(engine.worker, replays)
        answers = answer(engine, requests)
        # Prompt logprobs make a step eager, and any logprobs its sampling.
        for logprobs in (VOCABULARY, None):
            arriving = traffic(sizes, Sampling(sizes.output, logprobs=logprobs), first_id=len(requests))
            answers += answer_one_a_step(engine, arriving)
            requests += arriving
    return requests, answers, steps


def traffic(sizes, sampling, first_id):
    """Three requests in four start with the same prefix."""
    prefix, requests = random_tokens(sizes.prefix, f"prefix {first_id}", VOCABULARY), []
    for place, size in enumerate(sizes.arrivals):
        own = random_tokens(size, f"request {first_id + place}", VOCABULARY)
        requests.append(Request(first_id + place, own if place % 4 == 3 else prefix + own, sampling))
    return requests


def answer_one_a_step(engine, requests):
    """Each arrives while the earlier ones decode."""
    answers = {request.id: Answer() for request in requests}
    for request in requests:
        engine.submit(request)
        gather(engine.step(), answers)
    for outputs in engine.run([]):
        gather(outputs, answers)
    return list(answers.values())


def count_replays(device):
    """A list that gets an entry whenever a graph that the device captures from now on is replayed."""
    replays, capture = [], device.capture

    def counting(work):
        replay = capture(work)
        return lambda: replays.append(replay) or replay()

    device.capture = counting
    return replays


def count_steps(worker, replays):
    steps, forward = Counter(), worker.forward

    def counting(step):
        replays.clear()
        forward(step)
        if len(step.counts):
            kind = "decode" if step.counts.max() <= SHORT_ROW else "mixed" if step.counts.min() == 1 else "prefill"
            steps[f"{kind}, {'replayed' if replays else 'eager'}"] += 1
            steps["with a group"] += bool(step.groups)

    worker.forward = counting
    return steps


def compare(model, device, requests, answers):
    """(figures, problems). A NaN is a problem."""
    ours, theirs, shortfalls = defaultdict(list), defaultdict(list), []
    their_worst = their_shortfall = 0.0
    for request, got, (truth, rounded) in zip(
        requests, answers, references(model, device, requests, answers), strict=True
    ):
        assert got.finish.reason == "length", got.finish
        first, their_errors = len(request.prompt) - 1, errors(rounded, truth)
        their_worst = max(their_worst, float(their_errors.max()))
        their_shortfall = max(their_shortfall, float(shortfall(rounded.argmax(1), truth).max()))
        shortfalls += list(shortfall(got.tokens, truth[first:]))
        generated = [np.array(top)[np.argsort(ids)] for top, ids in zip(got.top, got.top_ids, strict=True)]
        for kind, logprobs, rows in (
            ("prompt tokens", got.prompt_top, slice(first)),
            ("first tokens", generated[:1], slice(first, first + 1)),
            ("later tokens", generated[1:], slice(first + 1, None)),
        ):
            if logprobs:
                ours[kind] += list(errors(np.array(logprobs), truth[rows]))
                theirs[kind] += list(their_errors[rows])

    measures = {f"median of {kind}": (np.median(ours[kind]), np.median(theirs[kind]), MEDIAN_FACTOR) for kind in ours}
    measures["worst token"] = np.concatenate(list(ours.values())).max(), their_worst, WORST_FACTOR
    measures["worst greedy choice"] = np.max(shortfalls), their_shortfall, WORST_FACTOR
    figures = {name: {"octavo": float(x), "transformers": float(y)} for name, (x, y, _) in measures.items()}
    problems = [
        f"{name}: {error:.3g} is over {factor} times transformers' {yardstick:.3g}"
        for name, (error, yardstick, factor) in measures.items()
        if not error <= factor * yardstick
    ]
    return {"tokens": {kind: len(each) for kind, each in ours.items()}, "errors": figures}, problems


def references(model, device, requests, answers):
    """For each request, transformers' logprobs in fp32 and in bf16. Row i predicts token i + 1."""
    plainly = {"dtype": torch.bfloat16, "attn_implementation": "eager", "experts_implementation": "eager"}
    exact, rounded = (transformers.AutoModelForCausalLM.from_pretrained(model, **plainly).to(device) for _ in range(2))
    exact.float()
    for request, got in zip(requests, answers, strict=True):
        tokens = torch.tensor([[*request.prompt, *got.tokens[:-1]]], device=device)
        with torch.no_grad():
            logits = [each(tokens, use_cache=False).logits[0] for each in (exact, rounded)]
        yield [each.float().log_softmax(1).cpu().numpy() for each in logits]


def errors(logprobs, truth):
    return np.sqrt(np.square(logprobs - truth).mean(1))


def shortfall(tokens, truth):
    """How far each token's true logprob is below the best."""
    return truth.max(1) - truth[np.arange(len(truth)), tokens]
