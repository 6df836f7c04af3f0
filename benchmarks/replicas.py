"""Prefix hit rates of two replicas behind vllm-router, for the `turns` workload. All ports are on loopback.

The router has its own dependencies, so give it a virtual environment: replicas.py VENV/bin/vllm-router [MODEL]
"""

import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from octavo.tools.corpus import BUILT_IN
from octavo.tools.workloads import WORKLOADS, Corpus, Prompt, build_turns

# One request at a time would all go to one replica, which the router always finds the least loaded.
WORKLOAD = replace(WORKLOADS["cpu"]["turns"], requests=16, concurrency=4)
HOST = "127.0.0.1"


def free_port() -> str:
    with socket.create_server((HOST, 0)) as probe:
        return str(probe.getsockname()[1])


def call(url: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": "application/json"})) as reply:
        return json.load(reply) if reply.headers.get_content_type() == "application/json" else None


@contextlib.contextmanager
def serving(*command: str) -> Iterator[str]:
    """The URL, once it is healthy."""
    port = free_port()
    url = f"http://{HOST}:{port}"
    variables = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // 2))} | dict(os.environ)
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*command, "--host", HOST, "--port", port], stdout=log, stderr=log, env=variables) as process,
    ):
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    call(f"{url}/health")
                    break
                time.sleep(0.2)
            else:
                log.seek(0)
                sys.exit(log.read())
            yield url
        finally:
            process.terminate()


def as_ids(prompt: Prompt, replica: str) -> dict[str, Any]:
    return {"prompt": prompt.tokens}


def as_chat(prompt: Prompt, replica: str) -> dict[str, Any]:
    """Not through the router, where this call would take a turn of the round-robin."""
    text = call(f"{replica}/detokenize", {"tokens": prompt.tokens})["prompt"]
    return {"messages": [{"role": "user", "content": text}]}


def hit_rate(url: str, turns: list[list[dict[str, Any]]]) -> float:
    """The share of prompt tokens that came from a cache, in the turns after the first."""
    # In a fixed order, round-robin would send each conversation back to its replica, always or never.
    order = random.Random(0)
    with ThreadPoolExecutor(WORKLOAD.concurrency) as pool:
        _, *later = (list(pool.map(partial(call, url), order.sample(turn, len(turn)))) for turn in turns)
    usages = [reply["usage"] for turn in later for reply in turn]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return cached / sum(usage["prompt_tokens"] for usage in usages)


def measure(program: str, policy: str, replicas: list[str], path: str, turns: list[list[dict[str, Any]]]) -> str:
    def served() -> list[int]:
        return [call(f"{url}/stats")["prompt_tokens"] for url in replicas]

    before = served()
    for url in replicas:
        call(f"{url}/reset_prefix_cache", {})
    metrics = "--prometheus-host", HOST, "--prometheus-port", free_port()
    with serving(program, "--policy", policy, "--worker-urls", *replicas, *metrics) as router:
        rate = hit_rate(router + path, turns)
    loads = [new - old for new, old in zip(served(), before, strict=True)]
    return f"{rate:.1%} hits, load " + " / ".join(f"{load / sum(loads):.0%}" for load in loads)


def main(program: str, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    # Either replica could hold every conversation, so round-robin loses nothing to eviction.
    tokens = 2 * WORKLOAD.requests * WORKLOAD.input_tokens
    replica = [sys.executable, "-P", "-m", "octavo", "serve", model, "--kv-cache-tokens", str(tokens)]
    with serving(*replica) as first, serving(*replica) as second:
        text = "\n\n".join(path.read_text(encoding="utf-8") for path in BUILT_IN)
        ids = call(f"{first}/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
        prompts = build_turns(WORKLOAD, Corpus(ids, []), seed=0, run=0)
        fields = {"model": model, "max_tokens": WORKLOAD.output_tokens, "ignore_eos": True}
        for path, form in (("/v1/completions", as_ids), ("/v1/chat/completions", as_chat)):
            turns = [[fields | form(prompt, first) for prompt in turn] for turn in prompts]
            for policy in ("cache_aware", "round_robin"):
                print(f"{path:20}  {policy}  {measure(program, policy, [first, second], path, turns)}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
