"""`octavo bench serve`: sends the same workloads to OpenAI-compatible servers, one server at a time."""

import asyncio
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import uvloop
from rich.table import Table

from ..configs.checkpoint import Checkpoint
from ..configs.errors import OctavoError
from ..configs.machine import raise_open_file_limit
from ..server.terminal import server_root
from .charts import bar_chart
from .client import Client, Exchange
from .corpus import BUILT_IN, Reader, read_text
from .output import progress_bar, table
from .streams import Stream, summarize
from .workloads import COPY_CUE, Corpus, Prompt, Workload, build_turns

SETTLE_SECONDS = 1.2  # a server's threads may spin after its last request, on the cores that the next one needs
WARM_UP = Workload(requests=2, concurrency=2, input_tokens=48, output_tokens=8)
TOKENIZE_CHARACTERS = 4000
CORPUS_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Benchmark:
    urls: Sequence[str]  # each may start with NAME=
    workloads: Mapping[str, Workload]
    fields: Mapping[str, Any]  # of every request's body
    api_key: str | None = None
    tokenizer: str | None = None
    texts: Sequence[Path] = ()
    seed: int = 0
    repeat: int = 1
    timeout: float = 600


@dataclass(frozen=True)
class Server:
    name: str
    client: Client
    fields: Mapping[str, Any]
    corpus: Corpus


def run(benchmark: Benchmark) -> dict[str, Any]:
    raise_open_file_limit()
    return {
        "workloads": {name: asdict(workload) for name, workload in benchmark.workloads.items()},
        "fields": benchmark.fields,
        "seed": benchmark.seed,
        "results": uvloop.run(_race(benchmark)),
    }


async def _race(benchmark: Benchmark) -> list[dict[str, Any]]:
    servers = [await _connect(url, benchmark) for url in benchmark.urls]
    if len({server.name for server in servers}) < len(servers):
        raise OctavoError("Two servers have the same name. Tell them apart with NAME=URL.")
    runs: dict[tuple[str, str], list[dict[str, Any]]] = {}
    with progress_bar() as progress:
        requests = sum(workload.requests * workload.turns for workload in benchmark.workloads.values())
        task = progress.add_task("Warming up", total=requests * benchmark.repeat * len(servers))
        for server in servers:
            await _load(server, WARM_UP, benchmark.seed, secrets.randbits(64), lambda: None)
        for name, workload in benchmark.workloads.items():
            # Servers alternate, so that a machine's drifting speed favours none.
            for _ in range(benchmark.repeat):
                this_run = secrets.randbits(64)
                for server in servers:
                    progress.update(task, description=f"{name} on {server.name}")
                    if len(servers) > 1:
                        await asyncio.sleep(SETTLE_SECONDS)
                    first, *later = await _load(
                        server, workload, benchmark.seed, this_run, lambda: progress.advance(task)
                    )
                    rows = {f"{name} (first)": [first], name: later} if later else {name: [first]}
                    for row, turns in rows.items():
                        runs.setdefault((row, server.name), []).append(summarize(turns))
    order = list(dict.fromkeys(row for row, _ in runs))
    results = []
    for (row, name), repeats in sorted(runs.items(), key=lambda item: order.index(item[0][0])):
        median = sorted(repeats, key=lambda one: one["output_tokens_per_s"])[(len(repeats) - 1) // 2]
        rates = [one["output_tokens_per_s"] for one in repeats]
        results.append({"workload": row, "server": name, **median, "repeats": rates})
    return results


async def _connect(target: str, benchmark: Benchmark) -> Server:
    named = re.fullmatch(r"([^=:/]+)=(.+)", target)
    url = server_root(named[2] if named else target)
    client = Client(url, benchmark.api_key, benchmark.timeout)
    model = benchmark.fields.get("model")
    if model is None:
        if not (models := (await client.send("/v1/models")).json().get("data")):
            raise OctavoError(f"{url} lists no model. Name one with --model.")
        model = models[0]["id"]
    text = "\n\n".join(read_text(path, CORPUS_CHARACTERS) for path in benchmark.texts or BUILT_IN)
    if len(text.strip()) < TOKENIZE_CHARACTERS:
        raise OctavoError(f"The text is too short: prompts need {TOKENIZE_CHARACTERS:,} characters to vary.")
    pieces = re.findall(rf".{{1,{TOKENIZE_CHARACTERS}}}\S{{0,100}}", text, re.DOTALL)
    cue, *tokens = await _tokenize([COPY_CUE, *pieces], client, model, benchmark.tokenizer)
    fields = {
        "model": model,
        "stream": True,
        "stream_options": {"include_usage": True},
        "ignore_eos": True,
        **benchmark.fields,
    }
    corpus = Corpus([token for piece in tokens for token in piece], cue)
    return Server(named[1] if named else url.partition("://")[2], client, fields, corpus)


async def _tokenize(texts: list[str], client: Client, model: str, tokenizer: str | None) -> list[list[int]]:
    if tokenizer:
        return list(map(Reader(Checkpoint.find(tokenizer)).encode, texts))
    # vLLM reads `prompt` and llama.cpp reads `content`.
    bodies = [{"model": model, "prompt": text, "content": text, "add_special_tokens": False} for text in texts]
    try:
        return [(await client.send("/tokenize", json.dumps(body).encode())).json()["tokens"] for body in bodies]
    except (OctavoError, KeyError) as error:
        raise OctavoError(f"{error}\nIf the server has no /tokenize, give its model as --tokenizer.") from None


async def _load(
    server: Server, workload: Workload, seed: int, this_run: int, advance: Callable[[], None]
) -> list[list[Stream]]:
    """The streams of each turn. A turn starts when the one before has ended."""
    gate = asyncio.Semaphore(workload.concurrency)

    def encode(place: int, prompt: Prompt) -> bytes:
        body = {"prompt": prompt.tokens, "max_tokens": prompt.max_tokens, "seed": seed + place}
        return json.dumps(body | dict(server.fields), separators=(",", ":")).encode()

    async def send(body: bytes) -> Exchange:
        async with gate:
            exchange = await server.client.send("/v1/completions", body)
        advance()
        return exchange

    turns = []
    for prompts in build_turns(workload, server.corpus, seed, this_run):
        bodies = [encode(place, prompt) for place, prompt in enumerate(prompts)]
        turns.append([Stream.read(exchange) for exchange in await asyncio.gather(*map(send, bodies))])
    return turns


def _rates(report: dict[str, Any]) -> dict[str, dict[str, float]]:
    rates: dict[str, dict[str, float]] = {}
    for result in report["results"]:
        rates.setdefault(result["workload"], {})[result["server"]] = result["output_tokens_per_s"]
    return rates


def render(report: dict[str, Any]) -> Table:
    def row(result: dict[str, Any]) -> list[str]:
        rate, decode = result["output_tokens_per_s"], result["decode_tokens_per_s"]
        others = [other for name, other in rates[result["workload"]].items() if name != result["server"]]
        return [
            result["workload"],
            result["server"],
            f"{rate:,.1f}" + (f" ({rate / max(others):.2f}x)" if others else ""),
            f"{decode:,.1f}" if decode else "-",
            " / ".join(f"{value:,.0f}" for value in result["first_token_ms"].values()),
            " / ".join(f"{value:,.1f}" for value in result["inter_token_ms"].values()),
            f"{result['cached_tokens'] / max(1, result['input_tokens']):.0%}",
        ]

    rates = _rates(report)
    latencies = [f"{name} ms\np50 / 90 / 99" for name in ("First token", "Next token")]
    header = ["Workload", "Server", "Output\ntok/s", "Decode\ntok/s", *latencies, "Cached"]
    return table("Over HTTP. A ratio is to the best other server.", header, map(row, report["results"]), 2)


def draw(report: dict[str, Any], path: Path) -> None:
    bar_chart(path, "Output tokens a second", _rates(report))
