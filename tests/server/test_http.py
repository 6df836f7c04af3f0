"""The wire rules, limits and guards, over sockets, with a scripted engine."""

import re
import socket
import threading

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.serving import script, until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = script("x", then="repeat", pause=0.05)


def test_stream_chunks(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"messages": HELLO, "n": 3, "stream": True, "stream_options": options} | script("a\u2028b")
    reply = server.fetch(CHAT, body)
    assert reply.body.isascii()
    *chunks, last = events = reply.events
    assert len({(event["id"], event["created"], event["object"]) for event in events}) == 1
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [(choice["index"], choice["delta"].get("role")) for choice in choices[:3]] == [
        (index, "assistant") for index in range(3)
    ]
    for index in range(3):
        own = [choice for choice in choices if choice["index"] == index]
        assert "".join(choice["delta"].get("content", "") for choice in own) == "a\u2028b"
        assert [choice["finish_reason"] for choice in own] == [None] * (len(own) - 1) + ["stop"]
    assert last["choices"] == []
    assert last["usage"] == {
        "prompt_tokens": 21,
        "completion_tokens": 18,
        "total_tokens": 39,
        "prompt_tokens_details": {"cached_tokens": 0},
    }


def test_the_sdk_accumulates_a_stream(client):
    with client.chat.completions.stream(
        model="m", messages=HELLO, n=2, logprobs=True, extra_body=script("hi")
    ) as stream:
        final = stream.get_final_completion()
    assert [(choice.message.content, len(choice.logprobs.content)) for choice in final.choices] == [("hi", 3)] * 2


def test_nulls_mean_defaults_and_unknown_fields_are_ignored(server):
    names = "max_tokens n stop seed logprobs top_logprobs temperature logit_bias stream stream_options tools "
    names += "tool_choice response_format suffix best_of echo cache_salt priority max_completion_tokens min_tokens"
    nulls = dict.fromkeys(names.split()) | {"novel": {"deep": 1}, "user": "u"}
    assert server.fetch(COMPLETIONS, nulls | {"prompt": "ab"}).json["choices"][0]["text"] == "ab" * 8
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a", "novel": 1}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": None, "name": "n"},
    ]
    reply = server.fetch(CHAT, nulls | {"messages": messages, "tools": [], "max_completion_tokens": 21})
    assert reply.json["choices"][0]["message"]["content"] == "system:a\nb\nassistant:"


def test_a_completion_takes_either_name_for_its_length(server):
    reply = server.fetch("/v1/completions", {"prompt": "a", "max_tokens": None, "max_completion_tokens": 2})
    assert reply.json["usage"]["completion_tokens"] == 2


def test_models(client):
    [model] = client.models.list()
    assert (model.id, model.max_model_len) == ("m", 4096)
    assert client.models.retrieve("m").id == "m"
    with pytest.raises(openai.NotFoundError, match="the model is m"):
        client.completions.create(model="other", prompt="a")


BAD_FIELDS = [
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": 2.5}, "temperature"),
    ({"top_p": float("inf")}, "top_p"),
    ({"top_k": -2}, "top_k"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"frequency_penalty": -3}, "frequency_penalty"),
    ({"n": 0}, "n"),
    ({"n": 129}, "n"),
    ({"seed": 1 << 63}, "seed"),
    ({"priority": 1 << 70}, "priority"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    ({"logit_bias": {"320": 1}}, "logit_bias"),
    ({"logit_bias": {"-1": 1}}, "logit_bias"),
    ({"logit_bias": {"1": 101}}, "logit_bias"),
    ({"logit_bias": {"1": float("nan")}}, "logit_bias"),
    ({"stop_token_ids": [320]}, "stop_token_ids"),
    ({"stop": ["a"] * 257}, "stop"),
    ({"stop": 5}, "stop"),
    ({"stop_token_ids": [1] * 1025}, "stop_token_ids"),
    ({"best_of": 2}, "best_of"),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"response_format": {"type": "json_schema"}}, "json_schema"),
    ({"response_format": {"type": "json_schema", "json_schema": {"const": 1}, "schema": {"const": 2}}}, "two schemas"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": "{}"}}}, "json_schema.schema"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "only one"),
    ({"structured_outputs": {"json": "[1"}}, "JSON"),
    ({"guided_json": '{"maximum": ' + "1" * 5000 + "}"}, "JSON"),
    ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
    ({"guided_regex": "a" * 300_000}, "262144"),
]
BAD_COMPLETIONS = [
    *(({"prompt": prompt}, "prompt") for prompt in ("", [], [[]], [320], [-1], [1.5], [True], [1, "a"], 7, None)),
    ({"prompt": [[1]] * 1025}, "prompt"),
    ({"prompt": ["a"] * 9, "n": 128}, "1024"),
    ({"prompt": "a" * 2000, "n": 128, "echo": True, "logprobs": 20}, "repeat prompt tokens"),
    ({"logprobs": 21}, "logprobs"),
    ({"suffix": "s"}, "suffix"),
]
BAD_CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "wizard", "content": "a"}]}, "messages.0.role"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type"),
    ({"logprobs": True, "top_logprobs": 1_000_000}, "top_logprobs"),
    ({"top_logprobs": 2}, "logprobs"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": {"type": "function", "function": {"name": "absent"}}}, "absent"),
    ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ({"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs"),
]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [(COMPLETIONS, *case) for case in BAD_FIELDS + BAD_COMPLETIONS]
    + [(CHAT, *case) for case in BAD_FIELDS + BAD_CHATS],
    ids=lambda value: str(value)[:30],
)
def test_bad_fields_get_a_400_that_names_them(server, path, fields, named):
    body = {"prompt": "PRIVATE", "messages": [{"role": "user", "content": "PRIVATE"}], "stream": True}
    reply = server.fetch(path, body | fields)
    assert reply.status == 400
    assert reply.json["error"].keys() == {"message", "type", "param", "code"}
    assert named in reply.json["error"]["message"]
    assert b"PRIVATE" not in reply.body


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"null", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "x": ' + b"[" * 50_000],
    ids=lambda body: str(body[:12]),
)
def test_bad_bodies(server, body):
    for path in (COMPLETIONS, CHAT, "/tokenize", "/detokenize"):
        reply = server.fetch(path, body)
        assert (reply.status, reply.json["error"]["type"]) == (400, "invalid_request_error")


def test_brackets_are_limited_only_outside_strings(server):
    assert (
        "objects and arrays" in server.fetch(COMPLETIONS, {"prompt": "a", "x": [[]] * 140_000}).json["error"]["message"]
    )
    assert server.fetch(COMPLETIONS, {"prompt": "a", "x": '"[\\' * 140_000}).status == 200


def test_a_body_saved_with_a_bom(server):
    assert server.fetch(COMPLETIONS, b'\xef\xbb\xbf{"prompt": "a"}\r\n').status == 200


def test_an_offer_of_http2_keeps_its_body(keyless):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAAAAIAAAAB"}
    assert keyless.fetch(COMPLETIONS, {"prompt": "a"}, headers).status == 200


def test_endless_headers_are_cut_off(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nx: " + b"a" * (64 << 20))


def test_unknown_routes_and_methods(server):
    for path, status in (("/v1/embeddings", 404), (COMPLETIONS, 405)):
        reply = server.fetch(path)
        assert (reply.status, reply.json["error"]["type"]) == (status, "invalid_request_error")


def test_the_edge_of_the_context(client):
    def chat(tokens):
        content = "x" * (tokens - len("user:\nassistant:"))
        return client.chat.completions.create(model="m", messages=[{"role": "user", "content": content}])

    assert chat(4095).usage.completion_tokens == 1
    too_long = [lambda: chat(4096), lambda: chat(4097)]
    for request in [*too_long, lambda: client.completions.create(model="m", prompt="x", max_tokens=4096)]:
        with pytest.raises(openai.BadRequestError, match="This model's maximum context length is 4096") as error:
            request()
        assert error.value.code == "context_length_exceeded"


def test_large_prompts(server):
    assert server.fetch(COMPLETIONS, {"prompt": "word " * 3_000_000}).json["error"]["code"] == "context_length_exceeded"
    assert "prompt is longer" in server.fetch(COMPLETIONS, {"prompt": "word " * 100_000}).json["error"]["message"]
    assert server.fetch(COMPLETIONS, b" " * (17 << 20)).status == 413
    assert server.fetch(COMPLETIONS, b" " * (17 << 20), method="POST", headers={}).status == 401

    # Tokenizing is the slow part, and the loop goes on answering meanwhile.
    replies = []
    slow = threading.Thread(target=lambda: replies.append(server.fetch("/tokenize", {"prompt": "é " * 300_000})))
    slow.start()
    answered = 0
    while slow.is_alive():
        answered += server.fetch("/health").status == 200
    assert replies[0].json["count"] == 900_000
    assert answered > 10


def test_every_route_needs_a_key_but_two(server):
    paths = server.fetch("/openapi.json").json["paths"]
    routes = [(method.upper(), path.replace("{name}", "m")) for path in paths for method in paths[path]]
    routes += [("GET", path) for path in ("/openapi.json", "/health/", "//health", "/health/../stats", "/absent")]
    assert len(routes) >= 16
    hosts = [{}, {"host": "a/health?"}, {"host": "localhost/health#"}]
    keys = [{"authorization": key} for key in ("Bearer", "Bearer key-on", "Basic key-one", "key-one", "Bearer é")]
    for method, path in routes:
        for headers in hosts + keys:
            reply = server.fetch(path, headers=headers, method=method)
            assert reply.status == (200 if path in ("/", "/health") else 401), (path, headers)
    assert "Incorrect API key provided" in reply.json["error"]["message"]
    assert server.fetch("/v1/models", headers={"authorization": "bearer key-two"}).status == 200


def test_request_ids(server):
    def ids(given):
        reply = server.fetch(COMPLETIONS, {"prompt": "a"}, {"authorization": "Bearer key-one", "x-request-id": given})
        return reply.headers["x-request-id"], reply.json["id"]

    assert ids("trace-1") == ("trace-1", "cmpl-trace-1")
    assert re.fullmatch("[0-9a-f]{32}", ids('<b>"odd"')[0])
    assert server.fetch("/stats", headers={}).headers["x-request-id"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("pause", [0.01, 1000], ids=["running", "queued"])
def test_a_hang_up_aborts(server, stream, pause):
    until(lambda: server.stats()["running"] == 0)
    body = {"prompt": "a", "n": 2, "max_tokens": 4000, "stream": stream} | script("x", then="repeat", pause=pause)
    connection = server.send(COMPLETIONS, body)
    until(lambda: server.stats()["running"] == 2)
    connection.close()
    until(lambda: server.stats()["running"] == 0, 20)


def test_a_stop_string_aborts(server):
    reply = server.fetch(COMPLETIONS, {"prompt": "a", "max_tokens": 4000, "stop": "xx"} | ENDLESS)
    assert reply.json["usage"]["completion_tokens"] == 2
    until(lambda: server.stats()["running"] == 0, 20)


def test_an_engine_error_fails_only_its_request(server, client):
    neighbour = server.send(COMPLETIONS, {"prompt": "a", "max_tokens": 5} | ENDLESS)
    with pytest.raises(openai.InternalServerError, match="not finite"):
        client.completions.create(model="m", prompt="a", extra_body=script("ab", then="error"))
    stream = client.completions.create(
        model="m", prompt="a", stream=True, extra_body=script("ab", then="error", pause=0.2)
    )
    with pytest.raises(openai.APIError, match="not finite"):
        list(stream)
    assert b'"xxxxx"' in neighbour.getresponse().read()


def test_a_reader_that_stalls_is_cut_off(start):
    with start() as server:
        body = {"prompt": "a", "n": 128, "max_tokens": 4000, "logprobs": 20, "stream": True}
        connection = server.send(COMPLETIONS, body | script("x", then="repeat", per_step=4, pause=0.005))
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        until(lambda: (stats := server.stats())["generated_tokens"] and not stats["running"])
        assert server.stats()["generated_tokens"] < 128 * 4000 / 3
        assert b"behind its stream" in connection.getresponse().read()[-400:]


def test_metrics(server):
    def read():
        families = text_string_to_metric_families(server.fetch("/metrics").body.decode())
        samples = [sample for family in families for sample in family.samples]
        assert all(sample.labels.pop("model_name") == "m" for sample in samples)
        return {" ".join([s.name.removeprefix("octavo:"), *s.labels.values()][:2]): s.value for s in samples}

    until(lambda: server.stats()["running"] == 0)
    before = read()
    server.fetch(COMPLETIONS, {"prompt": "abc", "n": 2, "max_tokens": 5, "logprobs": 0})
    after = read()
    gains = {
        "prompt_tokens_total": 3,
        "generation_tokens_total": 10,
        "request_success_total length": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 2,
        "request_queue_time_seconds_count": 1,
        "num_preemptions_total": 0,
        "prefix_cache_hits_total": 0,
        "prefix_cache_queries_total": 0,
        "prefix_cache_tier_hits_total host": 0,
        "num_requests_waiting": 0,
    }
    assert {name: after[name] - before[name] for name in gains} == gains
    assert (after["kv_cache_usage_perc"], after["host_cache_usage_perc"]) == (0.3, 0.25)
    assert after["kv_cache_pages shared"] == 100
    assert any(name.startswith("cache_config_info") for name in after)


def test_prompts_and_keys_stay_out_of_the_log(server):
    server.fetch(COMPLETIONS, {"prompt": "PRIVATE", "n": -1})
    server.fetch(COMPLETIONS + "?PRIVATE", {"prompt": "PRIVATE"})
    assert "PRIVATE" not in server.log and "key-one" not in server.log


@pytest.fixture(scope="module")
def keyless(start):
    flags = "--max-num-seqs", 1, "--max-queued-seqs", 2, "--allowed-origins", "https://friend.test"
    with start(*flags) as server:
        yield server


def test_a_full_queue_gets_a_429(keyless):
    held = keyless.send(COMPLETIONS, {"prompt": "a", "n": 2, "max_tokens": 4000} | ENDLESS)
    until(lambda: keyless.stats()["running"] == 2)
    refused = keyless.fetch(COMPLETIONS, {"prompt": "a", "n": 2})
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    assert keyless.fetch(COMPLETIONS, {"prompt": "a"}).status == 200
    held.close()
    until(lambda: keyless.fetch(COMPLETIONS, {"prompt": "a", "n": 8}).status == 200)


def test_a_keyless_server_refuses_other_sites(keyless, server):
    def post(**headers):
        return keyless.fetch(COMPLETIONS, {"prompt": "a"}, headers)

    for host in ("localhost", "LOCALHOST:1", "127.0.0.1:80", "[::1]:8000", "[::1]"):
        assert post(host=host).status == 200
    for host in ("other.test", "localhost.other.test:8000", "127.0.0.1.other.test"):
        assert post(host=host).status == 403
    assert post(origin=keyless.url).status == 200
    for origin in ("https://other.test", "null", "http://127.0.0.1:1"):
        reply = post(origin=origin)
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (403, None)
    assert post(origin="https://friend.test").headers["access-control-allow-origin"] == "https://friend.test"

    preflight = {"origin": "https://friend.test", "access-control-request-method": "POST"}
    assert keyless.fetch(CHAT, headers=preflight, method="OPTIONS").status == 200
    assert server.fetch(CHAT, headers=preflight, method="OPTIONS").headers["access-control-allow-origin"] is None
