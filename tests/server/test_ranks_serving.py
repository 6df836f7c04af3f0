"""Two CPU ranks behind real sockets, started by `octavo serve` and by torchrun."""

import contextlib
import json
import shutil
import signal
import sys
from types import SimpleNamespace

import psutil
import pytest
from octavo.configs.vocabulary import synthetic_tokenizer
from support.running import Answer, assert_matches_transformers, random_tokens, requests_for
from support.serving import OCTAVO, Server, ended, free_port, until

TWO_RANKS = ("--tensor-parallel-size", 2, "--device", "cpu", "--dtype", "float32", "--max-num-seqs", 8)
GREEDY = {"model": "m", "temperature": 0, "ignore_eos": True}
LONG_STREAM = GREEDY | {"prompt": [5, 6, 7], "max_tokens": 4000, "stream": True}

# torchrun's store listens on every interface, unless its process already has one on that port.
TORCHRUN = """
import socket, sys
from torch.distributed import TCPStore, run
node, port, *command = sys.argv[1:]
if node == "0":
    listener = socket.create_server(("127.0.0.1", int(port)))
    store = TCPStore("127.0.0.1", int(port), is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
place = ["--nnodes", "2", "--node-rank", node, "--master-addr", "127.0.0.1", "--master-port", port]
run.main([*place, "--no-python", *command])
"""


@pytest.fixture
def model(tiny, tmp_path, request):
    folder = shutil.copytree(tiny(getattr(request, "param", "llama")), tmp_path / "model")
    synthetic_tokenizer(256).save(str(folder / "tokenizer.json"))
    return folder


def family(server):
    parent = psutil.Process(server.process.pid)
    return [parent, *parent.children(recursive=True)]


def addresses(processes):
    return {socket.laddr.ip for process in processes for socket in process.net_connections("tcp")}


def last_events(response):
    return [line.removeprefix(b"data: ") for line in response.read().split(b"\n\n")[-3:-1]]


@pytest.mark.parametrize(("victim", "streaming"), [(0, True), (1, True), (1, False)])
def test_when_a_rank_dies_requests_fail_and_every_process_exits(victim, streaming, model):
    with Server(model, *TWO_RANKS) as server, contextlib.ExitStack() as stack:
        _, *ranks = processes = family(server)
        assert len(ranks) == 2
        assert addresses(processes) <= {"127.0.0.1", "::1"}
        if streaming:
            stream, whole = (
                stack.enter_context(contextlib.closing(server.send("/v1/completions", body)))
                for body in (LONG_STREAM, LONG_STREAM | {"stream": False})
            )
            until(lambda: server.stats()["running"] == 2)
        ranks[victim].kill()
        if streaming:
            assert "The engine" in json.loads(last_events(stream.getresponse())[0])["error"]["message"]
            assert whole.getresponse().status >= 500
        assert server.process.wait(60) == 1
        until(lambda: all(map(ended, processes)))
        assert victim == 0 or server.log.count("Rank 1 has gone") == 1


def test_an_error_that_every_rank_meets_is_said_once_and_leaves_nothing(model, tmp_path):
    next(model.glob("*.safetensors")).write_bytes(b"cut short")
    (temporary := tmp_path / "temporary").mkdir()
    with Server(model, *TWO_RANKS, wait=False, TMPDIR=str(temporary)) as server:
        until(lambda: len(family(server)) == 3)
        processes = family(server)
        assert server.process.wait(120) == 1
        until(lambda: all(map(ended, processes)))
        [line] = server.log.splitlines()
        assert ".safetensors" in line
        assert not list(temporary.glob("octavo*")) + list(temporary.glob("tmp*"))


@contextlib.contextmanager
def torchrun_node(node, port, *arguments):
    command = [sys.executable, "-c", TORCHRUN, str(node), str(port), *OCTAVO]
    server = Server(*arguments, command=command, wait=False, GLOO_SOCKET_IFNAME="lo")
    try:
        yield server
    finally:
        if server.process.poll() is None:
            for process in family(server):
                process.kill()
        server.process.wait()


def complete(server, requests):
    body = {"prompt": [request.prompt for request in requests], "max_tokens": requests[0].sampling.max_tokens}
    reply = server.fetch("/v1/completions", GREEDY | body | {"logprobs": 1, "return_token_ids": True})
    return [
        Answer(
            choice["token_ids"],
            choice["logprobs"]["token_logprobs"],
            finish=SimpleNamespace(reason=choice["finish_reason"]),
        )
        for choice in reply.json["choices"]
    ]


@pytest.mark.parametrize("model", ["deepseek-v3"], indirect=True)
def test_two_torchrun_nodes_match_transformers_and_drain(model):
    meeting_port, port = free_port(), free_port()
    arguments = (model, *TWO_RANKS, "--kv-cache-tokens", 192, "--host-cache-gb", 0.01, "--port", port)
    with torchrun_node(0, meeting_port, *arguments) as server, torchrun_node(1, meeting_port, *arguments) as other:
        until(lambda: "Serving on" in server.log or server.process.poll() is not None, 300)
        assert "Serving on" in server.log, server.log + other.log
        server.port = port
        processes = family(server) + family(other)
        assert addresses(processes) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        requests = requests_for([random_tokens(length, seed=length) for length in (60, 61, 150)], 42)
        for _ in range(2):
            assert_matches_transformers(model, requests, complete(server, requests))
        until(lambda: server.stats()["host_hit_tokens"] or not complete(server, requests))
        assert server.stats()["preemptions"]

        with contextlib.closing(server.send("/v1/completions", LONG_STREAM | {"max_tokens": 150})) as stream:
            response = stream.getresponse()
            for node in (other, server):
                node.process.send_signal(signal.SIGTERM)
            last, done = last_events(response)
        assert (json.loads(last)["choices"][0]["finish_reason"], done) == ("length", b"[DONE]")
        until(lambda: all(map(ended, processes)))
        assert "SIGKILL" not in server.log + other.log  # torchrun's answer to a rank that stays
