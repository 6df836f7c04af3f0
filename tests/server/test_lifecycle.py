"""Start-up, signals and the death of either process."""

import contextlib
import json
import re
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from support.bystander import suspended
from support.serving import SCRIPTED, Server, bare_checkpoint, ended, free_port, script, until

COMPLETIONS = "/v1/completions"


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_sigterm_drains_and_exits_zero(start):
    with start("--drain-timeout", 4) as server:
        body = {"prompt": "a", "stream": True} | script("x", then="repeat", pause=0.1)
        short, endless = (server.send(COMPLETIONS, body | {"max_tokens": n}).getresponse() for n in (10, 4000))
        server.engine.terminate()  # as a service manager does
        server.process.terminate()
        until(lambda: not accepts(server.port))
        assert b'"finish_reason":"length"' in short.read()
        assert b"shutting down" in endless.read()
        assert server.process.wait(30) == 0
        assert ended(server.engine)


@pytest.mark.parametrize(("then", "said"), [("die", "exit status 3"), ("hang", "no progress")])
def test_a_dead_or_stalled_engine_fails_everything(start, then, said):
    with start("--stall-timeout", 1.5) as server:
        waiting = server.send(COMPLETIONS, {"prompt": "a"} | script("x", pause=1000))
        until(lambda: server.stats()["running"])
        stream = server.fetch(COMPLETIONS, {"prompt": "a", "stream": True} | script("ab", then=then, pause=0.2))
        assert said in stream.events[-1]["error"]["message"]
        response = waiting.getresponse()
        assert (response.status, json.load(response)["error"]["type"]) == (503, "server_error")
        with contextlib.suppress(ConnectionError):
            assert server.fetch("/health").status == 503
        assert server.process.wait(30) == 1
        assert said in server.log.splitlines()[-1]
        assert ended(server.engine)


@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "steps and computes nothing"])
def test_a_stall_is_noticed_though_every_client_gives_up_sooner(start, frozen):
    def give_up():
        with contextlib.suppress(ConnectionError), contextlib.closing(server.send(COMPLETIONS, body)):
            time.sleep(0.3)
        time.sleep(0.3)
        return server.process.poll() is not None

    body = {"prompt": "a"} | script("x", stuck=True)
    with start("--stall-timeout", 1) as server:
        with suspended(server.engine) if frozen else contextlib.nullcontext():
            until(give_up, 30)
        assert server.process.returncode == 1
        assert "no progress" in server.log.splitlines()[-1]
        assert ended(server.engine)


def test_neither_compiling_nor_idling_is_a_stall(start):
    with start("--stall-timeout", 1.5) as server:
        assert server.fetch(COMPLETIONS, {"prompt": "a"} | script("x", compile=3)).json["choices"][0]["text"] == "x"
        server.fetch("/reset_prefix_cache", method="POST")
        time.sleep(2)
        assert server.fetch("/health").status == 200


def test_an_engine_in_a_long_step_dies_with_the_front(start):
    with start() as server:
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()
        server.send(COMPLETIONS, {"prompt": "a", "stream": True} | script("a", then="hang")).getresponse()
        server.process.kill()
        until(lambda: ended(server.engine), 20)


def test_while_loading_health_fails_and_sigterm_exits_zero(tmp_path):
    folder, port = bare_checkpoint(tmp_path, loading_seconds=1000), free_port()
    with Server(folder, "--load-format", "dummy", "--port", port, command=SCRIPTED, wait=False) as server:
        server.port = port
        until(lambda: accepts(port))
        early = server.send(COMPLETIONS, {"prompt": "a"})
        assert server.fetch("/health").status == 503
        [engine] = psutil.Process(server.process.pid).children()
        server.process.terminate()
        assert early.getresponse().status == 503
        assert server.process.wait(30) == 0
        assert ended(engine)


def test_beyond_loopback_a_key_is_generated_and_printed_once(start):
    with start("--host", "0.0.0.0", "--public-metrics", OCTAVO_API_KEY="") as server:
        [key] = re.findall(r"sk-\S+", server.log)
        assert [server.fetch(path).status for path in ("/v1/models", "/stats", "/metrics")] == [401, 401, 200]
        assert server.client(key).models.list().data[0].id == "m"


def test_no_auth_opens_the_server_to_any_name(start):
    with start("--host", "0.0.0.0", "--no-auth") as server:
        assert server.fetch("/v1/models", headers={"host": "inference.test"}).status == 200


def test_a_taken_port_is_one_message(bare):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = subprocess.run([*SCRIPTED, "serve", bare, "--port", str(port)], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == f"octavo: Cannot listen on 127.0.0.1, port {port}: Address already in use.\n"
