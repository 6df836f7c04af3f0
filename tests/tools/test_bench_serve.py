import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest
from octavo.configs.errors import OctavoError
from octavo.tools import bench_serve
from octavo.tools.bench_serve import Benchmark
from octavo.tools.streams import Stream, summarize
from octavo.tools.workloads import WORKLOADS, Corpus, Workload, build_turns, resize

CORPUS = Corpus(range(10, 50_010), copy_cue=[1, 2, 3])


class StandIn(BaseHTTPRequestHandler):
    """Sends two tokens a chunk, in chunked encoding that cuts every event in two."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.answer(200, [json.dumps({"data": [{"id": "stand-in"}]})])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            return self.answer(200, [json.dumps({"tokens": [hash(word) for word in body["prompt"].split()]})])
        self.server.seen.append(body)
        if self.server.fault == "refuse":
            return self.answer(400, ['{"error": {"message": "the context is too short"}}'])
        events = [{"choices": [{"text": "a b", "finish_reason": None}]}] * (body["max_tokens"] // 2)
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
        events += {
            None: [{"choices": [{"text": "", "finish_reason": "length"}]}, {"choices": [], "usage": usage}],
            "fail": [{"error": {"message": "the engine died"}}],
            "cut": [],
        }[self.server.fault]
        lines = [f"data: {json.dumps(event)}\r\n\r\n" for event in events] + ["data: [DONE]\n\n"]
        return self.answer(200, [half for line in lines for half in (line[:9], line[9:])])

    def answer(self, status, pieces):
        self.send_response(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.write("".join(f"{len(piece):x}\r\n{piece}\r\n" for piece in [*pieces, ""]).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.seen, server.fault, server.url = [], None, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("size", WORKLOADS)
@pytest.mark.parametrize("name", WORKLOADS["cpu"])
def test_lengths_are_exact_and_only_the_shared_part_is_shared(size, name):
    workload = WORKLOADS[size][name]
    first, *later = build_turns(workload, CORPUS, seed=0, run=1)
    shared = workload.shared_tokens
    assert sum(len(prompt.tokens) - shared for prompt in first) == workload.requests * workload.input_tokens
    assert sum(prompt.max_tokens for prompt in first) == workload.requests * workload.output_tokens
    assert (len({len(prompt.tokens) for prompt in first}) > 1) == (workload.spread > 0)
    assert len({tuple(prompt.tokens[:shared]) for prompt in first}) == 1
    assert len({tuple(prompt.tokens[: shared + 4]) for prompt in first}) == workload.requests
    assert len(later) == workload.turns - 1
    for turn in later:
        assert all(new.tokens[: len(old.tokens)] == old.tokens for old, new in zip(first, turn, strict=True))


@pytest.mark.parametrize("name", ["chat", "prefix", "edit"])
def test_another_run_has_the_same_text_after_a_new_start(name):
    [one], [other] = (build_turns(WORKLOADS["cpu"][name], CORPUS, seed=0, run=run) for run in (1, 2))
    assert [prompt.tokens[4:] for prompt in one] == [prompt.tokens[4:] for prompt in other]
    assert not {prompt.tokens[0] for prompt in one} & {prompt.tokens[0] for prompt in other}


def test_figures_on_a_worked_example():
    steady = Stream(sent=0, chunks=[1, 2, 3, 4, 5], input_tokens=10, cached_tokens=0, output_tokens=5)
    in_pairs = Stream(sent=0, chunks=[3, 4, 5, 6], input_tokens=10, cached_tokens=8, output_tokens=7)
    figures = summarize([[steady, in_pairs]])
    assert figures["output_tokens_per_s"] == 12 / 6
    assert figures["decode_tokens_per_s"] == pytest.approx(1 + 2)
    assert figures["first_token_ms"]["p50"] == 2000
    assert figures["inter_token_ms"]["p50"] == (1000 + 500) / 2
    assert figures["inter_chunk_ms"]["p99"] == 1000
    assert summarize([[steady], [replace(steady, sent=10, chunks=[11, 15])]])["seconds"] == 10


def test_two_servers_get_the_same_requests_and_tokens_are_counted_not_chunks(server, tmp_path):
    workloads = {"turns": Workload(3, 1, 40, 10, turns=2)}
    urls = [f"<a>={server.url}/v1/", f"b={server.url}"]
    report = bench_serve.run(Benchmark(urls, workloads, {"temperature": 0.5}))
    assert [
        (row["workload"], row["server"], row["input_tokens"], row["output_tokens"]) for row in report["results"]
    ] == [
        ("turns (first)", "<a>", 120, 30),
        ("turns (first)", "b", 120, 30),
        ("turns", "<a>", 180, 30),
        ("turns", "b", 180, 30),
    ]
    assert server.seen[-12:-6] == server.seen[-6:]
    assert {(body["model"], body["temperature"], body["ignore_eos"]) for body in server.seen} == {
        ("stand-in", 0.5, True)
    }
    assert bench_serve.render(report).row_count == 4
    bench_serve.draw(report, tmp_path / "chart.svg")
    assert "<a>" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("fault", "cause"), [("refuse", "400.*too short"), ("fail", "engine died"), ("cut", "without its usage")]
)
def test_a_failed_request_gives_no_figure(server, fault, cause):
    server.fault = fault
    with pytest.raises(OctavoError, match=cause):
        bench_serve.run(Benchmark([server.url], {"chat": WORKLOADS["cpu"]["chat"]}, {}))


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://", "http://127.0.0.1:port"])
def test_a_bad_url_is_named(url):
    with pytest.raises(OctavoError, match="is not a URL"):
        bench_serve.run(Benchmark([url], {}, {}))


def test_more_requests_still_run_at_once_unless_told_otherwise():
    resized = resize(WORKLOADS["cpu"], requests=41, concurrency=None)
    assert (resized["chat"].concurrency, resized["single"].concurrency) == (41, 1)
    assert resize(WORKLOADS["cpu"], requests=41, concurrency=7)["chat"].concurrency == 7
