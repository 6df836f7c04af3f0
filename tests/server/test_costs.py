"""The largest value of each field, times the largest `n`: answered or refused, in little memory, harming nobody."""

import json
import sys

import pytest
from octavo.configs.checkpoint import Checkpoint
from octavo.configs.errors import RequestError
from octavo.server.markers import Markers, MarkerScanner
from octavo.server.reply import ReplyParser, ReplyShape
from octavo.server.template import ChatTemplate
from octavo.server.tokenizer import Tokenizer
from support.bystander import KEYS, OTHER_KEY, harmless
from support.serving import SCRIPTED, Server, bare_checkpoint, script, until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
VOCABULARY, CONTEXT = 49152, 131072
HELLO = [{"role": "user", "content": "hello"}]
QUEUED = script("x", pause=1000)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = bare_checkpoint(tmp_path_factory.mktemp("large"), vocab_size=VOCABULARY)
    flags = "--load-format", "dummy", "--max-model-len", CONTEXT, *KEYS
    with Server(folder, *flags, command=SCRIPTED, key="key-one") as server:
        yield server


def nested(depth, width):
    return json.loads("[" * depth + ",".join("1" * width) + "]" * depth)


def tool(parameters):
    return {"function": {"name": "f", "parameters": parameters}}


def calls(arguments, count=1, content=""):
    made = [{"function": {"name": "f", "arguments": arguments}}] * count
    return {"role": "assistant", "content": content, "tool_calls": made}


def copied_bytes(work):
    """The sizes of the strings that each line of `work` binds anew, added up: its copying, with no clock."""
    total, seen = 0, {}

    def trace(frame, *_):
        nonlocal total
        for name, value in frame.f_locals.items():
            if isinstance(value, str) and seen.get(key := (frame.f_code, name)) is not value:
                total, seen[key] = total + len(value), value
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return total


SHARED = {
    "logit_bias": lambda: {"prompt": ["a"] * 1024, "logit_bias": dict.fromkeys(range(VOCABULARY), 1)},
    "long prompts": lambda: {"prompt": [[300 + index] * 131_000 for index in range(8)], "n": 128},
    "stops": lambda: {
        "prompt": ["a"] * 1024,
        "stop": [f"{index:0>1024}" for index in range(256)],
        "stop_token_ids": list(range(1000, 2024)),
    },
    "grammar": lambda: {"prompt": ["a"] * 1024, "guided_choice": [f"{index:0>100}" for index in range(2000)]},
}


@pytest.mark.parametrize("case", SHARED)
def test_a_thousand_choices_share_what_they_have_in_common(large, case):
    with harmless(large, 96 if case == "long prompts" else 24):
        reply = large.fetch(COMPLETIONS, SHARED[case]() | {"max_tokens": 1} | script("x"))
    assert [choice["text"] for choice in reply.json["choices"]] == ["x"] * 1024


REFUSED = {
    "1048576 tokens": lambda: ("/tokenize", {"prompt": "a1" * (1 << 21)}),
    "prompt is longer": lambda: (COMPLETIONS, {"prompt": "😀1" * 700_000}),
    "4194304 values": lambda: (COMPLETIONS, b'{"prompt": [' + b"999," * 4_000_000 + b"1," * 200_000 + b"1]}"),
    "524288 strings": lambda: (COMPLETIONS, {"prompt": "a"} | dict.fromkeys(range(600_000), 1)),
    "tokens in all": lambda: (COMPLETIONS, {"prompt": ["[300]" + "a" * 131_000] * 40}),
    "1048576 characters": lambda: (COMPLETIONS, {"prompt": "a", "guided_json": "[" + "[]," * 5_000_000 + "1]"}),
    "Extra inputs": lambda: (COMPLETIONS, {"prompt": "a", "structured_outputs": dict.fromkeys(range(300_000), 1)}),
    "values in tools": lambda: (CHAT, {"messages": HELLO, "tools": [tool({"enum": nested(180, 100_000)})]}),
    "values in chat_template": lambda: (CHAT, {"messages": HELLO, "chat_template_kwargs": {"x": nested(180, 100_000)}}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_too_much_is_refused_before_it_is_paid_for(large, cause):
    with harmless(large, 160):
        reply = large.fetch(*REFUSED[cause]())
    assert reply.status == 400
    assert cause in reply.json["error"]["message"]


def test_marks_inside_strings_are_not_counted(large):
    assert large.fetch(COMPLETIONS, {"prompt": "a", "x": '\\",,,,' * 1_100_000}).status == 200


def test_long_tokens_cannot_multiply_a_small_request(tmp_path):
    from octavo.configs.vocabulary import synthetic_tokenizer

    tokenizer = synthetic_tokenizer(301)
    tokenizer.add_tokens(["=" * 200])
    folder = bare_checkpoint(tmp_path)
    tokenizer.save(f"{folder}/tokenizer.json")
    with Server(folder, *KEYS, command=SCRIPTED, key="key-one") as server, harmless(server):
        assert server.fetch("/detokenize", {"tokens": [301]}).json["prompt"] == "=" * 200
        assert "16 MiB" in server.fetch("/detokenize", {"tokens": [301] * 500_000}).json["error"]["message"]
        echo = {"prompt": [301] * 4000, "n": 128, "echo": True}
        assert "32 MiB" in server.fetch(COMPLETIONS, echo).json["error"]["message"]


def test_logprobs_take_little_more_memory_than_their_json(large):
    body = {"messages": HELLO, "max_tokens": 15_000, "logprobs": True, "top_logprobs": 20}
    with harmless(large, 80):
        reply = large.fetch(CHAT, body | script("x", then="repeat", per_step=100))
    assert reply.body.count(b'"logprob":') == 15_000 * 21


def test_a_response_that_is_not_streamed_has_a_bound(large):
    body = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20}
    with harmless(large, 256):
        reply = large.fetch(CHAT, body | script("x", then="repeat", per_step=100))
    assert (reply.status, reply.json["error"]["param"]) == (400, "stream")


def test_an_open_request_keeps_only_what_it_needs(large):
    body = json.dumps({"messages": HELLO, "chat_template_kwargs": {"unused": "x" * (8 << 20)}} | QUEUED).encode()
    held = []
    with harmless(large, 96):
        for count in range(1, 21):
            held.append(large.send(CHAT, body))
            until(lambda count=count: large.stats()["running"] > count)  # and the other key's
    for connection in held:
        connection.close()


def test_open_requests_share_a_bounded_memory(large):
    until(lambda: large.stats()["running"] == 0)
    echo = {"prompt": "a" * 1500, "n": 128, "echo": True, "logprobs": 20} | QUEUED  # an answer of some 120 MiB
    held = [large.send(COMPLETIONS, echo) for _ in range(8)]
    until(lambda: large.stats()["running"] == 8 * 128)
    refused = large.fetch(COMPLETIONS, echo)
    assert (refused.status, "memory" in refused.json["error"]["message"]) == (429, True)
    held.append(large.send(COMPLETIONS, echo, OTHER_KEY))
    until(lambda: large.stats()["running"] == 9 * 128)
    for connection in held:
        connection.close()
    until(lambda: large.stats()["running"] == 0)


# The first keeps 1,023 characters held back, and the others match half-way at each of hundreds of places in them.
NEAR_MISSES = ["a" * 1023 + "b", *(f"{index:03}".center(503, "a") for index in range(255))]


def test_long_stop_strings_that_nearly_match(large):
    body = {"prompt": "p", "n": 32, "max_tokens": 3000, "stop": NEAR_MISSES}
    with harmless(large):
        missed = large.fetch(COMPLETIONS, body | script("a", then="repeat", per_step=50)).json
        hit = large.fetch(COMPLETIONS, body | {"stop": [*NEAR_MISSES[1:], "a" * 1024]} | script("a", then="repeat"))
    assert [choice["text"] for choice in missed["choices"]] == ["a" * 3000] * 32
    assert (hit.json["choices"][0]["text"], hit.json["usage"]["completion_tokens"]) == ("", 32 * 1024)


def test_the_work_for_a_character_does_not_grow_with_the_stop_strings():
    def work(stops):
        scanner = MarkerScanner(Markers(stops))
        scanner.feed("a" * 2000)
        return copied_bytes(lambda: [scanner.feed("a") for _ in range(100)])

    assert work(NEAR_MISSES) < 2 * work(NEAR_MISSES[:2])


def test_eight_thousand_tool_results_in_a_row(large):
    messages = [*HELLO, calls("{}"), *[{"role": "tool", "content": "r"}] * 8000]
    with harmless(large, 160):
        tokens = large.fetch("/tokenize", {"messages": messages}).json["tokens"]
    results = "\n".join(["<tool_response>\nr\n</tool_response>"] * 8000)
    assert bytes(tokens).decode().endswith(f"\nuser:{results}\nassistant:")


@pytest.fixture
def template(bare, tmp_path):
    def load(source, tool_format=None):
        (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}" + source + "{% endfor %}")
        return ChatTemplate(Tokenizer(Checkpoint.find(bare), synthetic=True), str(tmp_path / "t.jinja"), tool_format)

    return load


def test_tool_results_and_leading_space_are_copied_a_few_times_each(template):
    plain = template("")

    def results(count):
        return copied_bytes(lambda: plain.render([{"role": "tool", "content": "r" * 100} for _ in range(count)]))

    def spaces(count):
        parser = ReplyParser(ReplyShape(None))
        return copied_bytes(lambda: [parser.feed(" " * 100, False) for _ in range(count)])

    plain.render(HELLO)
    assert results(400) < 2.5 * results(200)
    assert spaces(400) < 2.5 * spaces(200)


def test_a_template_cannot_be_made_to_multiply_its_input(template):
    shows_calls = template("{% for c in m.tool_calls %}{{ c.function.arguments | tojson(indent=4) }}{% endfor %}")
    with pytest.raises(RequestError, match="depths"):
        shows_calls.render([calls(json.dumps(nested(180, 100_000)))])
    with pytest.raises(RequestError, match="commas and brackets"):
        shows_calls.render([calls("[" + "[]," * 600_000 + "1]")])

    one_call_each = template("{% for c in m.tool_calls %}{{ c.function.arguments }}{% endfor %}", "llama3_json")
    assert one_call_each.render([calls("{}", 3, "Looking.")]) == "Looking.{}{}{}"

    tools, asked = [tool({"description": "d" * 100_000})], HELLO * 200
    with pytest.raises(RequestError, match="repeats the tools"):
        template("{% if tools and m == messages[-1] %}{{ tools }}{% endif %}").render(asked, tools)
    assert template("{% if tools and loop.last %}{{ tools }}{% endif %}").render(asked, tools).count("hello") == 200


@pytest.mark.parametrize("word", ["one ", "😀", "[300]", " "])
def test_counting_in_slices_never_refuses_a_text_that_fits(bare, word):
    tokenizer, text = Tokenizer(Checkpoint.find(bare), synthetic=True), word * 30_000
    count = len(tokenizer.encode(text))
    assert not tokenizer.exceeds(text, count)
    assert tokenizer.exceeds(text, count // 8)
