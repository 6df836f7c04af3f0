"""Requests that take a server down each of its paths, with a check that each path was taken.

Over the stand-in every sampled token is 0. So sequences repeat themselves, which makes the engine draft.
"""

import contextlib
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

from octavo.configs.retention import PAGE_TOKENS
from support.serving import until

# On both sides of a decode row, a page, a graph's bucket, an expanded MLA prompt and a whole step.
PROMPT_LENGTHS = (1, 2, 8, 9, 31, 33, 40, 100, 171, 220, 500, 513, 2500, 9000)
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
OPTIONS = (
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0.05, "seed": 1},
    {"n": 3},
    {"logprobs": 5},
    {"logprobs": 2, "echo": True},
    {"logit_bias": {"5": 2}, "min_tokens": 1},
    PENALTIES,
)

_seeds = itertools.count()


def fresh_tokens(count):
    """A prompt that no earlier one is likely to share a page with."""
    return random.Random(next(_seeds)).choices(range(1, 30000), k=count)


def complete(server, prompt, max_tokens=1, **fields):
    """The reply, in which every choice ran to its length. The prompts of a list enter the engine together."""
    reply = server.fetch("/v1/completions", {"prompt": prompt, "max_tokens": max_tokens} | fields)
    assert reply.status == 200, (reply.body, server.log)
    assert reply.json["usage"]["completion_tokens"] == max_tokens * len(reply.json["choices"])
    return reply.json


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def idle_stats(server):
    return until(lambda: not (stats := server.stats())["running"] and not stats["waiting"] and stats)


def streams(server):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20, "stream": True}
    with ThreadPoolExecutor(8) as clients:
        for reply in clients.map(lambda _: server.fetch("/v1/chat/completions", body), range(8)):
            assert reply.events[-1]["choices"][0]["finish_reason"] == "length"


def cache_hits(server):
    for length in PROMPT_LENGTHS:
        complete(server, prompt := fresh_tokens(length), 3)
        assert cached_tokens(complete(server, prompt + fresh_tokens(20), 3)) > length - PAGE_TOKENS


def shared_prefix(server):
    prefix = fresh_tokens(4000)
    assert cached_tokens(complete(server, [prefix + fresh_tokens(1 + row) for row in range(60)], 12)) > 3900


def drafts(server):
    before = idle_stats(server)["accepted_tokens"]
    for rows in (1, 3):
        complete(server, [fresh_tokens(30) for _ in range(rows)], 150)
    assert idle_stats(server)["accepted_tokens"] > before


def grammars(server):
    reply = complete(server, fresh_tokens(30), 10, structured_outputs={"regex": r"[\x00a]{50}"})
    assert reply["choices"][0]["text"] == "\0" * 10


def growing_batch(server):
    """Each step samples more rows than the last, so its logits fit in no block that an earlier one has left."""
    complete(server, [fresh_tokens(100) for _ in range(server.stats()["max_num_seqs"])], 30, logprobs=20)


def heaviest_steps(server):
    """Those that need the most memory: every row with every extra, and scored prompts that fill whole steps."""
    rows = server.stats()["max_num_seqs"]
    reply = complete(server, [fresh_tokens(40) for _ in range(rows)], 8, logprobs=20, **PENALTIES)
    assert len(reply["choices"][-1]["logprobs"]["token_logprobs"]) == 8
    reply = complete(server, fresh_tokens(9000), echo=True, logprobs=1)
    assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) == 9001
    complete(server, [fresh_tokens(220) for _ in range(36)])
    complete(server, fresh_tokens(min(100_000, server.stats()["max_model_len"] - 1)))


def arrivals_among_rows_that_abort(server):
    """Prompts of each length and kind join rows that decode, until the client of those rows goes away."""
    body = {"prompt": fresh_tokens(50), "n": 20, "max_tokens": 20_000, "stream": True}
    with contextlib.closing(server.send("/v1/completions", body)) as connection:
        assert connection.getresponse().readline().startswith(b"data: ")
        with ThreadPoolExecutor(6) as clients:
            cases = itertools.product(PROMPT_LENGTHS[:-1], OPTIONS)
            list(clients.map(lambda case: complete(server, fresh_tokens(case[0]), 4, **case[1]), cases))
    until(lambda: 'finished_reason="abort",model_name="m"} 20' in server.fetch("/metrics").body.decode())
    assert idle_stats(server)["pages_used"] == 0


def mixed(server):
    for kind in (streams, cache_hits, shared_prefix, drafts, grammars, heaviest_steps, arrivals_among_rows_that_abort):
        kind(server)


def evict_everything(server):
    """Fresh prompts, as many as the device tier holds."""
    for _ in range(8):
        complete(server, fresh_tokens(server.stats()["kv_cache_tokens"] // 8))


def restore_from_the_host(server, prompt):
    """Asks again for a prompt that has been evicted, and returns how many of its pages came from the host."""
    before = idle_stats(server)["host_hit_tokens"]
    complete(server, prompt)
    return (idle_stats(server)["host_hit_tokens"] - before) // PAGE_TOKENS
