"""A seeded fuzzer of Octavo's own parsers. FUZZ_ROUNDS makes it longer, and FUZZ_SEED makes it different."""

import contextlib
import json
import os
import re
import socket
from random import Random

import pytest
from octavo.configs.checkpoint import Checkpoint
from octavo.configs.errors import OctavoError, RequestError
from octavo.configs.loading import load_settings
from octavo.configs.server import ServerSettings
from octavo.server import json_text
from octavo.server.markers import Markers, MarkerScanner
from octavo.server.params import model_defaults
from octavo.server.reply import ReplyParser, ReplyShape
from octavo.server.tool_calls import FORMATS, ToolCall
from support.mutations import FRAGMENTS, cut, members, mutate_bytes, mutate_json

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", 'a "b", [c]\\']}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"city": "Oslo"}'}}
MESSAGES = [
    {"role": "system", "content": [{"type": "text", "text": "s"}]},
    {"role": "user", "content": "u", "name": "n"},
    {"role": "assistant", "content": None, "reasoning_content": "r", "tool_calls": [CALL]},
    {"role": "tool", "content": "t", "tool_call_id": "1"},
]
SAMPLING = {"n": 2, "max_tokens": 3, "temperature": 1, "top_p": 0.5, "top_k": 2, "seed": 1, "logit_bias": {"1": 1}}
STOPS = {"stop": ["ab"], "stop_token_ids": [1], "min_tokens": 1, "max_tokens": 3, "include_stop_str_in_output": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True, "priority": 1}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TOOL]}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "strict": True, "schema": SCHEMA}}
CHAT = {"messages": MESSAGES, "max_completion_tokens": 3}
BODIES = [
    ("/v1/completions", {"model": "m", "prompt": ["a", [1, 2]], "echo": True, "logprobs": 2} | SAMPLING),
    ("/v1/completions", {"prompt": [97, 98], "add_special_tokens": False} | STOPS | STREAM),
    ("/v1/completions", {"prompt": "a", "structured_outputs": {"regex": "a+"}, "guided_json": None}),
    ("/v1/completions", {"prompt": "a", "guided_choice": ["a", "b"], "cache_salt": "s"}),
    ("/v1/chat/completions", CHAT | {"tools": [TOOL], "tool_choice": ALLOWED, "parallel_tool_calls": False}),
    ("/v1/chat/completions", CHAT | {"response_format": FORMAT, "logprobs": True, "top_logprobs": 1} | STREAM),
    ("/tokenize", {"messages": MESSAGES, "continue_final_message": True, "chat_template_kwargs": {"a": 1}}),
    ("/tokenize", {"prompt": "a"}),
    ("/detokenize", {"tokens": [97, 300]}),
]
KEY = b"host: localhost\r\nauthorization: Bearer key-one\r\n"
REQUESTS = [
    b"GET /v1/models/m?a=b HTTP/1.1\r\n" + KEY + b"x-request-id: 1\r\norigin: null\r\n\r\n",
    b"POST /tokenize HTTP/1.1\r\n" + KEY + b'expect: 100-continue\r\ncontent-length: 14\r\n\r\n{"prompt":"a"}',
    b"POST /tokenize HTTP/1.1\r\n"
    + KEY
    + b'transfer-encoding: chunked\r\n\r\ne;x\r\n{"prompt":"a"}\r\n0\r\nt: 1\r\n\r\n',
    b"POST /v1/completions HTTP/1.0\r\n" + KEY + b'content-length: 28\r\n\r\n{"prompt":"a","stream":true}',
    b"GET /health HTTP/1.1\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n",
    b"GET http://localhost/ HTTP/1.1\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n",
    b"HEAD /stats HTTP/1.1\r\n" + KEY + b"connection: close\r\n\r\n",
    b"OPTIONS * HTTP/1.1\r\n" + KEY + b"\r\n",
    b"CONNECT localhost:1 HTTP/1.1\r\n" + KEY + b"\r\n",
]


@pytest.fixture
def random():
    return Random(os.environ.get("FUZZ_SEED", "0"))


def test_bodies(server, random):
    statuses = set()
    for _ in range(2 * ROUNDS):
        path, good = random.choice(BODIES)
        if random.random() < 0.8:
            body = json.dumps(mutate_json(random, good, [body for _, body in BODIES])).encode()
        else:
            body = mutate_bytes(random, json.dumps(good).encode())
        reply = server.fetch(path, body)
        statuses.add(reply.status)
        assert reply.status < 500, body
        parsed = reply.events if reply.body.startswith(b"data:") else [reply.json]
        assert any("error" in each for each in parsed) == (reply.status != 200), body
    assert statuses >= {200, 400}


def test_heads(server, random):
    statuses = set()
    for _ in range(ROUNDS):
        sent, received = b"".join(random.choices(REQUESTS, k=random.randint(1, 3))), b""
        sent = mutate_bytes(random, sent) if random.random() < 0.9 else sent
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(0.005)  # what comes later is still checked, in the log
            with contextlib.suppress(ConnectionError, TimeoutError):
                for piece in cut(random, sent):
                    connection.sendall(piece)
                while data := connection.recv(1 << 16):
                    received += data
        statuses.update(re.findall(rb"HTTP/1.1 (\d)\d\d ", received))
        assert b"5" not in statuses, sent
    assert server.fetch("/health").status == 200
    assert "Traceback" not in server.log, server.log


def test_json_is_read_and_counted_as_the_standard_library_reads_it(random, monkeypatch):
    for _ in range(3 * ROUNDS):
        text = json.dumps(mutate_json(random, random.choice(BODIES)[1])).replace("\\ud800", "?")
        value = json.loads(text, object_pairs_hook=lambda pairs: [each for pair in pairs for each in pair])
        values = [value, *(container[key] for container, key in members(value))]
        counts = {"MAX_STRINGS": sum(type(each) is str for each in values)}
        counts["MAX_CONTAINERS"] = sum(type(each) is list for each in values)
        lowered = random.choice([None, *counts])
        for name, count in counts.items():
            monkeypatch.setattr(json_text, name, count - (name == lowered))
        try:
            assert json.dumps(json_text.parse_body(text.encode())) == json.dumps(json.loads(text))
            assert not lowered
        except RequestError as error:
            assert lowered or "recursion limit" in str(error), text


def test_stop_strings(random):
    def word(length):
        return "".join(random.choices("aab😀", k=length))

    for _ in range(10 * ROUNDS):
        stops = [word(random.randint(1, 8)) for _ in range(random.choice([1, 2, 9, 30]))]
        scanner, seen, sent = MarkerScanner(Markers(stops)), "", ""
        for piece in cut(random, "c" * random.choice([0, 300]) + word(random.randint(0, 30))):
            armed, old, seen = random.random() < 0.8, len(seen), seen + piece
            safe, stop, rest = scanner.feed(piece, armed)
            sent += safe
            starts = range(max(0, old - 8, len(seen) - 30), len(seen))
            found = [
                (at, each) for at in starts for each in stops if seen.startswith(each, at) and at + len(each) > old
            ]
            if armed and found:
                assert ((len(sent), stop), sent + stop + rest) == (min(found), seen)
                break
            endings = [seen[-size:] for size in range(1, 8)]
            held = [ending for ending in endings for each in stops if each.startswith(ending) and each != ending]
            assert (stop, sent + scanner.held, scanner.held) == ("", seen, max(held, key=len, default=""))


@pytest.mark.parametrize("name", FORMATS)
def test_replies_read_the_same_however_they_are_cut(name, random):
    tools = FORMATS[name]
    calls = tools.write([ToolCall("f", json.dumps(SCHEMA)), ToolCall("g", '{"a": [1.5, "\\u00fc"]}')])
    fragments = FRAGMENTS + [marker.encode() for marker in ("<think>", "</think>", '{"a":', *tools.markers)]
    called = 0
    for _ in range(ROUNDS):
        good = random.choice(["", " \n", "Text. ", " <think>a</think>\n\n"]) + calls + random.choice(["", " More."])
        text = mutate_bytes(random, good.encode(), fragments).decode(errors="replace")
        shape = ReplyShape(random.choice([None, None, True, False]), tools, ["f", "g"], random.random() < 0.5)
        whole, parser = ReplyParser(shape).feed(text, True), ReplyParser(shape)
        parts = [*(parser.feed(piece, False) for piece in cut(random, text)), parser.feed("", True)]
        reasoning, content, found = zip(*parts, strict=True)
        assert ("".join(reasoning), "".join(content), found[-1]) == whole, text
        assert json.dumps(whole, ensure_ascii=False).encode()
        called += bool(whole.calls)
    assert called


@pytest.mark.parametrize("name", FORMATS)
def test_white_space_around_a_call_is_read_once(name):
    """Backtracking through it would take hours."""
    tools, space = FORMATS[name], " " * 1_000_000
    for start in ("", tools.opener, tools.write([ToolCall("f", "{}")])):
        assert tools.read(start + space + "x")[1].endswith("x")


def test_config_files_load_or_get_one_message(random, tmp_path):
    lines = b"model: a/b\nmax-model-len: 8k\nno_speculation: yes\napi_key:\n  - a\n  - 'b'\nlayer-budgets: [64, 128]\n"
    settings = {name: field.default for name, field in ServerSettings.model_fields.items()} | {"model": "a/b"}
    loaded = 0
    for _ in range(ROUNDS):
        as_json = random.random() < 0.5
        content = json.dumps(mutate_json(random, settings)).encode() if as_json else mutate_bytes(random, lines)
        (tmp_path / "c.yaml").write_bytes(content)
        with contextlib.suppress(OctavoError):
            loaded += bool(load_settings(ServerSettings, {}, str(tmp_path / "c.yaml")))
    assert loaded


def test_generation_configs_load_or_get_one_message(random, tmp_path):
    good = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0, "repetition_penalty": 1.1}
    loaded = 0
    for _ in range(ROUNDS):
        content = json.dumps(mutate_json(random, good)).encode()
        (tmp_path / "generation_config.json").write_bytes(random.choice([content, mutate_bytes(random, content)]))
        with contextlib.suppress(OctavoError):
            loaded += 0 <= model_defaults(Checkpoint("m", tmp_path))["temperature"] <= 2
    assert loaded
