"""Fair scheduling over real sockets, beside another key's stream. Order is asserted, and never time."""

import contextlib
import json
import select
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.bystander import memory_cap
from support.running import random_tokens
from support.serving import Server, bearer, until

SLOTS, CONTEXT = 8, 65_536
STREAM = {"prompt": "abc", "max_tokens": 40, "temperature": 0, "ignore_eos": True, "stream": True}
SHORT = {"prompt": random_tokens(8), "max_tokens": 2}
ENDLESS = {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    config = json.loads(Path(tiny("llama"), "config.json").read_text())
    model = tmp_path_factory.mktemp("model")
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT, "vocab_size": 256}))
    flags = "--load-format", "dummy", "--dtype", "float32", "--device", "cpu", "--max-num-seqs", SLOTS
    with Server(model, *flags, "--no-speculation", "--api-key", "heavy,light,bystander", key="light") as server:
        yield server


@pytest.fixture(autouse=True)
def bystander(server):
    """A third key streams throughout, and gets what it gets alone."""

    def text():
        events = server.fetch("/v1/completions", STREAM, bearer("bystander")).events
        return "".join(event["choices"][0]["text"] for event in events)

    def stream():
        while (got := text()) == alone and running:
            pass
        return got

    alone, running = text(), True
    with memory_cap(server.engine.pid, 400), ThreadPoolExecutor(1) as thread:
        last = thread.submit(stream)
        yield
        running = False
        assert last.result() == alone
    until(lambda: not any(map(server.stats().get, ("running", "waiting"))))


def opened(server, body):
    return contextlib.closing(server.send("/v1/completions", body, bearer("heavy")))


def is_unanswered(connection):
    return not select.select([connection.sock], [], [], 0)[0]


@pytest.mark.parametrize(("key", "priority"), [("heavy", -1000), ("heavy", 1000), ("light", 1000)])
def test_a_short_request_ends_while_a_long_prompt_is_computed(server, key, priority):
    body = {"prompt": random_tokens(60_000, seed=f"{key}{priority}"), "max_tokens": 1, "priority": 1000}
    with opened(server, body) as long:
        until(lambda: server.stats()["pages_used"] > 50)
        assert server.fetch("/v1/completions", SHORT | {"priority": priority}, bearer(key)).status == 200
        assert is_unanswered(long)


@pytest.mark.parametrize(("key", "priority"), [("light", 1000), ("heavy", -2)])
def test_many_urgent_choices_keep_out_neither_another_key_nor_a_more_urgent_request(server, key, priority):
    with opened(server, ENDLESS | {"n": 64, "priority": -1}) as flood:
        until(lambda: server.stats()["waiting"] >= 64 - SLOTS)
        assert server.fetch("/v1/completions", SHORT | {"priority": priority}, bearer(key)).status == 200
        assert is_unanswered(flood)


def test_an_urgent_constraint_gets_a_process_when_its_key_has_taken_them_all(server):
    with contextlib.ExitStack() as stack:
        for number in range(SLOTS):
            body = {"prompt": "a", "max_tokens": 60_000, "guided_regex": f"{number}[a-z]+", "logit_bias": {2: -100}}
            last = stack.enter_context(opened(server, body))
        until(lambda: (stats := server.stats())["running"] >= SLOTS - 1 and not stats["compiling"])
        urgent = SHORT | {"priority": -1, "guided_choice": ["y", "n"]}
        assert server.fetch("/v1/completions", urgent, bearer("heavy")).status == 200
        assert is_unanswered(last)
