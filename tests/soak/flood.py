"""A key that asks for all that it can get, and a light key's first token beside it."""

import contextlib
import json
import random
import select
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from support.serving import Server, bearer, until

FLOOD_KEY = "flood"
LIGHT_PROMPT_TOKENS, LIGHT_REQUESTS = 256, 30


def fresh_prompt(rng, tokens):
    return rng.choices(range(3, 250), k=tokens)


@contextlib.contextmanager
def flooding(server, longest_prompt, connections=9):
    """Urgent requests in a loop: many choices, long prompts and short ones. Yields a count of their statuses.

    They overfill the queue. Each one that is accepted must come back whole, but those still open at the end hang up.
    """
    statuses, stopping = Counter(), threading.Event()

    def loop(number):
        rng = random.Random(number)
        choices, prompt_tokens, max_tokens = [(64, 40, 24), (1, longest_prompt, 24), (1, 20, 4)][number % 3]
        while not stopping.is_set():
            body = {"prompt": fresh_prompt(rng, prompt_tokens), "n": choices, "max_tokens": max_tokens}
            body |= {"priority": -1, "ignore_eos": True}
            with contextlib.closing(server.send("/v1/completions", body, bearer(FLOOD_KEY))) as connection:
                while not (stopping.is_set() or select.select([connection.sock], [], [], 0.2)[0]):
                    pass
                if stopping.is_set():
                    return
                response = connection.getresponse()
                reply = json.load(response)
            statuses[response.status] += 1
            if response.status == 429:
                time.sleep(0.1)
            else:
                assert reply["usage"]["completion_tokens"] == choices * max_tokens, reply

    with ThreadPoolExecutor(connections) as pool:
        loops = [pool.submit(loop, number) for number in range(connections)]
        try:
            yield statuses
        finally:
            stopping.set()
        for each in loops:
            each.result()


def first_token_seconds(server, rng):
    """Of requests for fresh prompts that come one at a time, at moments that the steps cannot know."""
    times = []
    for _ in range(LIGHT_REQUESTS):
        time.sleep(rng.uniform(0.05, 0.3))
        body = {"prompt": fresh_prompt(rng, LIGHT_PROMPT_TOKENS), "max_tokens": 1}
        began = time.perf_counter()
        reply = server.fetch("/v1/completions", body)
        times.append(time.perf_counter() - began)
        assert reply.status == 200, reply.body
    return times


def light_key_beside_the_flood(model):
    """With a real model, so that computing is what takes the time."""
    flags = "--api-key", f"light,{FLOOD_KEY}", "--max-queued-seqs", 96, "--kv-cache-tokens", 8192
    with Server(model, *flags, key="light") as server:
        rng = random.Random(0)
        alone = first_token_seconds(server, rng)
        with flooding(server, longest_prompt=3000) as statuses:
            until(lambda: statuses[429])
            beside = first_token_seconds(server, rng)
        preemptions = server.stats()["preemptions"]
    return {
        "alone_ms": round(1000 * statistics.median(alone)),
        "beside_the_flood_ms": round(1000 * statistics.median(beside)),
        "worst_beside_the_flood_ms": round(1000 * max(beside)),
        "flood_statuses": statuses,
        "preemptions": preemptions,
    }
