"""Times combinations of features through HTTP, Python and the command line, at a usual size and ten times that."""

import json
import random
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from octavo import LLM, SamplingParams
from octavo.tools.corpus import BUILT_IN, read_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OCTAVO = [sys.executable, "-P", "-m", "octavo"]
TOKENS, PROMPT_CHARACTERS, SIZES = 32, 400, (1, 10)
SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "no speculation": {"speculation": False},
    "int8, offload": {"kv_cache_dtype": "int8", "kv_cache_tokens": 3072, "host_cache_gb": 1},
    "int4, offload": {"kv_cache_dtype": "int4", "kv_cache_tokens": 3072, "host_cache_gb": 1},
}
GRAMMAR = {"structured_outputs": {"json": {"type": "array", "items": {"type": "string"}, "minItems": TOKENS}}}
REQUESTS: dict[str, dict[str, Any]] = {
    "plain": {"ignore_eos": True},
    "grammar": GRAMMAR,
    "n=4": {"ignore_eos": True, "n": 4},
    "logprobs": {"ignore_eos": True, "logprobs": 5},
    "all three": GRAMMAR | {"n": 4, "logprobs": 5},
}
TEXT, DICE = " ".join(map(read_text, BUILT_IN)), random.Random(0)


def passage(characters: int) -> str:
    start = DICE.randrange(len(TEXT) - characters)
    return TEXT[start : start + characters]


def report(label: str, complete: Callable[[list[str], dict[str, Any]], object]) -> None:
    """A cell is the seconds for one request, and for ten at once."""
    complete([passage(PROMPT_CHARACTERS)], REQUESTS["all three"] | {"max_tokens": 4})
    cells = []
    for fields in REQUESTS.values():
        times = []
        for size in SIZES:
            start = time.perf_counter()
            prompts = [passage(PROMPT_CHARACTERS) for _ in range(size)]
            complete(prompts, fields | {"max_tokens": TOKENS, "temperature": 0.8, "top_p": 0.9, "seed": 0})
            times.append(f"{time.perf_counter() - start:.2f}")
        cells.append(" / ".join(times))
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def over_http(port: int, stream: bool, prompts: list[str], fields: dict[str, Any]) -> None:
    def post(prompt: str) -> None:
        body = json.dumps(fields | {"prompt": prompt, "stream": stream}).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/completions", body) as response:
            assert b'"length"' in response.read()

    with ThreadPoolExecutor(len(prompts)) as threads:
        list(threads.map(post, prompts))


def in_python(llm: LLM, prompts: list[str], fields: dict[str, Any]) -> None:
    assert not any(result.error for result in llm.generate(prompts, SamplingParams(**fields), use_tqdm=False))


def main() -> None:
    print(f"| Settings | Interface | {' | '.join(REQUESTS)} |")
    for name, settings in SETTINGS.items():
        flags = [f"--{'no-' + key if value is False else f'{key}={value}'}" for key, value in settings.items()]
        flags = [flag.replace("_", "-") for flag in flags]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with subprocess.Popen([*OCTAVO, "serve", MODEL, f"--port={port}", *flags], stderr=subprocess.DEVNULL) as server:
            try:
                time.sleep(2)  # the port is then taken, and requests wait for the model
                report(f"{name} | HTTP", partial(over_http, port, False))
                report(f"{name} | streamed", partial(over_http, port, True))
            finally:
                server.terminate()
        with LLM(MODEL, **settings) as llm:
            report(f"{name} | Python", partial(in_python, llm))
        times = []
        for size in SIZES:
            start, prompt = time.perf_counter(), passage(size * PROMPT_CHARACTERS).encode()
            command = [*OCTAVO, "generate", MODEL, "-", f"--max-tokens={TOKENS}", *flags]
            subprocess.run(command, input=prompt, capture_output=True, check=True)
            times.append(f"{time.perf_counter() - start:.2f}")
        print(f"| {name} | `octavo generate` | {' / '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
