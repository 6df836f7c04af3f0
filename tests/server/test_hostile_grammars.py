"""Hostile and random grammars against a real engine whose memory is capped, beside another key's stream."""

import contextlib
import json
import os
import random
import re
import resource
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support import hostile_grammars as hostile
from support.random_grammars import random_regex, random_schema
from support.serving import Server, bearer, ended, sentencepiece_checkpoint, until

GRAMMARS, SEED = int(os.environ.get("FUZZ_GRAMMARS", "30")), int(os.environ.get("FUZZ_SEED", "0"))
VOCABULARY, CONTEXT, MIB = 49_152, 131_072, 1 << 20
QUOTE_AND_CLOSERS = dict.fromkeys(b'"]}', 9)  # so that random answers end
BYTES_FIRST = dict.fromkeys(range(256), 8)
# It leaves out the tools' parameters, which would make prompts of 100,000 tokens.
TEMPLATE = "{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}{{ messages[-1].content }}"
STREAM = {"prompt": "abc", "max_tokens": 100, "temperature": 1, "seed": 1, "guided_regex": "([a-f][0-9]){50}"}


def checkpoint(tiny, folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads(Path(tiny("llama"), "config.json").read_text()) | changes)
    )
    return folder


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    model = checkpoint(
        tiny, tmp_path_factory.mktemp("model"), vocab_size=VOCABULARY, max_position_embeddings=CONTEXT, eos_token_id=300
    )
    (model / "template.jinja").write_text(TEMPLATE)
    flags = "--load-format", "dummy", "--dtype", "float32", "--device", "cpu", "--api-key", "hostile,other"
    flags += "--max-num-seqs", 16, "--max-queued-seqs", 4096, "--chat-template", model / "template.jinja"
    with Server(model, *flags, key="hostile") as server:
        assert complete(server, **STREAM).status == 200  # threads and kernels reserve their memory
        server.engine.rlimit(resource.RLIMIT_DATA, (server.engine.memory_info().data + 300 * MIB,) * 2)
        [forker] = server.engine.children()
        for process in (forker, *forker.children()):  # above their own limits, which these tests are about
            process.rlimit(resource.RLIMIT_DATA, (900 * MIB,) * 2)
        yield server


def complete(server, key="hostile", **fields):
    return server.fetch("/v1/completions", {"prompt": "Q"} | fields, bearer(key))


def streamed(server):
    events = complete(server, "other", **STREAM, stream=True).events
    assert events[-1]["choices"][0]["finish_reason"] in ("stop", "length")
    return "".join(event["choices"][0]["text"] for event in events)


@pytest.fixture
def bystander(server):
    """Another key streams throughout the test, and gets what it gets alone."""
    alone, running = streamed(server), True

    def stream():
        while (text := streamed(server)) == alone and running:
            pass
        return text

    with ThreadPoolExecutor(1) as thread:
        last = thread.submit(stream)
        yield
        running = False
        assert last.result() == alone
    assert re.fullmatch(STREAM["guided_regex"], alone)
    until(lambda: (stats := server.stats())["waiting"] + stats["running"] == 0)


def grammar_seconds(server):
    """The processor time of each living grammar's process."""
    seconds = {}
    for process in server.engine.children()[0].children():
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds[process] = sum(process.cpu_times()[:2])
    return seconds


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (hostile.chained_definitions, "chain of references"),
        (hostile.optional_letters, "needs over 256 MiB"),
        (hostile.multiplied_unions, "too large"),
        (hostile.endless_nesting, "Too many items"),
    ],
)
def test_a_hostile_grammar_gets_a_400_that_says_why(server, bystander, build, cause):
    reply = complete(server, structured_outputs=build())
    assert reply.status == 400 and cause in reply.json["error"]["message"]


def test_abandoned_compilations_end_and_hold_up_nobody(server, bystander):
    before = grammar_seconds(server)
    bodies = [{"prompt": "Q", "structured_outputs": hostile.optional_properties(tag=n)} for n in range(8)]
    connections = [server.send("/v1/completions", body) for body in bodies]
    busy = until(lambda: [p for p, seconds in grammar_seconds(server).items() if seconds > before.get(p, 0) + 0.3])
    for key in ("hostile", "other"):
        assert complete(server, key, guided_choice=["yes", "no"]).json["choices"][0]["text"] in ("yes", "no")
    assert server.stats()["waiting"] >= 8
    for connection in connections:
        connection.close()
    until(lambda: sum(map(ended, busy)) and server.stats()["waiting"] == 0)
    assert max(grammar_seconds(server).values()) < max(before.values()) + 3


def test_a_grammar_with_slow_masks_is_still_followed(server, bystander):
    fields = {"max_tokens": 12, "n": 4, "logit_bias": {ord(","): 20}}
    for choice in complete(server, structured_outputs=hostile.slow_masks(), **fields).json["choices"]:
        assert re.fullmatch(r"\[(-?\d+, )+(-|-?\d+,?)?", choice["text"])


def test_choices_do_not_multiply_a_wide_bias(server, bystander):
    bias = dict.fromkeys(range(VOCABULARY), -100) | {ord("x"): 100}
    choices = complete(server, prompt=["Q", "R"], n=128, max_tokens=2, logit_bias=bias).json["choices"]
    assert [choice["text"] for choice in choices] == ["xx"] * 256


def test_waiting_choices_do_not_multiply_a_long_prompts_penalties(server, bystander):
    prompt = [n % VOCABULARY for n in range(131_000)]
    body = {"prompt": [prompt], "n": 128, "repetition_penalty": 1.2, "guided_regex": "a+", "max_tokens": 2}
    with contextlib.closing(server.send("/v1/completions", body)):
        until(lambda: 100 < server.stats()["waiting"] < 128)
        assert complete(server, "other", max_tokens=1).status == 200


def test_escapes_and_optionals_through_the_api(server):
    schema = {"type": "string", "minLength": 1, "maxLength": 1}
    bias = {ord("\\"): 52, ord("u"): 50, ord("e"): 30}  # the penalties then put the backslash second
    penalties = {"presence_penalty": 2, "frequency_penalty": 2}
    reply = complete(server, guided_json=schema, logit_bias=bias, temperature=0, **penalties)
    assert reply.json["choices"][0]["text"] == r'"\ueeee"'
    parameters = {"properties": {"city": {"anyOf": [{"not": {}}, {"enum": ["Oslo"]}]}}, "required": ["city"]}
    body = {"messages": [{"role": "user", "content": "Q"}], "logit_bias": {ord("["): 100}, "max_tokens": 100}
    body |= {"tools": [{"function": {"name": "f", "parameters": parameters}}], "parallel_tool_calls": False}
    message = server.fetch("/v1/chat/completions", body | {"tool_choice": "required"}).json["choices"][0]["message"]
    assert message["tool_calls"][0]["function"]["arguments"] == '{"city": "Oslo"}'


def test_random_grammars_get_an_answer_or_a_400(server):
    def ask(seed):
        dice = random.Random(seed)
        kind = dice.choice(["regex", "schema", "schema", "tool"])
        body = {"max_tokens": 48, "seed": seed, "n": dice.choice([1, 2]), "logit_bias": BYTES_FIRST | QUOTE_AND_CLOSERS}
        body["messages"] = [{"role": "user", "content": "Q"}]
        schema = random_schema(dice)
        if kind == "tool":
            parameters = {"properties": {"a": schema}, "$defs": schema.pop("$defs")}
            body |= {"tools": [{"function": {"name": "f", "parameters": parameters}}], "tool_choice": "required"}
            body["max_tokens"] += 40
        else:
            body["structured_outputs"] = {"regex": random_regex(dice)} if kind == "regex" else {"json": schema}
        reply = server.fetch("/v1/chat/completions", body)
        assert reply.status in (200, 400), (seed, reply.body)
        for choice in reply.json.get("choices", []) if kind == "schema" else []:
            if choice["finish_reason"] == "stop":
                json.loads(choice["message"]["content"])
        return kind, reply.status

    with ThreadPoolExecutor(3) as threads:
        outcomes = Counter(threads.map(ask, range(SEED, SEED + GRAMMARS)))
    print(sorted(outcomes.items()))
    assert len(outcomes) == 6
    assert server.fetch("/health").status == 200


def test_the_tokenizer_of_the_start_is_used_and_no_process_outlives_the_engine(tiny, tmp_path):
    sentencepiece_checkpoint(tmp_path, None)
    with Server(checkpoint(tiny, tmp_path, vocab_size=320), "--load-format", "dummy", "--device", "cpu") as server:
        assert not server.engine.children()
        shutil.rmtree(tmp_path)
        assert re.fullmatch("[0-9]{4}", complete(server, guided_regex="[0-9]{4}").json["choices"][0]["text"])
        body = {"prompt": "Q", "structured_outputs": hostile.optional_properties()}
        with contextlib.closing(server.send("/v1/completions", body)):
            until(lambda: max(grammar_seconds(server).values()) > 0.1)
            processes = server.engine.children(recursive=True)
            server.engine.kill()
            until(lambda: all(map(ended, processes)))
