"""Times every combination of features, at a usual size and at ten times that, and says what each one costs.

The combinations take turns at the interfaces. A fit then gives each feature a factor, and a combination that
is much slower than its factors predict has a cliff.
"""

import itertools
import json
import random
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from octavo import LLM, SamplingParams
from octavo.tools.corpus import BUILT_IN, read_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OCTAVO = [sys.executable, "-P", "-m", "octavo"]
CHARACTERS, TOKENS = 400, 32  # in a usual prompt, and in its answer
SETTLE_SECONDS = 0.4  # two engines share the cores, and the one that just ran may be readying pages
SIZES = {"One request": (1, 1), "Ten at once": (10, 1), "One ten times as long": (1, 10)}
FORMATS = {name: {"kv_cache_dtype": name} for name in ("int8", "fp8", "int4")}
ENGINE = {"offload": {"kv_cache_tokens": 4096, "host_cache_gb": 1}, "no speculation": {"speculation": False}}
REQUEST = {
    "grammar": {"ignore_eos": False, "structured_outputs": {"json": {"type": "array", "minItems": 10 * TOKENS}}},
    "n=4": {"n": 4},
    "logprobs": {"logprobs": 5},
}
TEXT, DICE = " ".join(map(read_text, BUILT_IN)), random.Random(0)


def subsets(features: dict[str, dict[str, Any]]) -> Iterator[tuple[set[str], dict[str, Any]]]:
    for count in range(len(features) + 1):
        for names in itertools.combinations(features, count):
            yield set(names), {key: value for name in names for key, value in features[name].items()}


def passage(scale: int) -> str:
    start = DICE.randrange(len(TEXT) - scale * CHARACTERS)
    return TEXT[start : start + scale * CHARACTERS]


def over_http(url: str, stream: bool, prompts: list[str], fields: dict[str, Any]) -> None:
    def post(prompt: str) -> None:
        body = json.dumps(fields | {"prompt": prompt, "stream": stream}).encode()
        with urllib.request.urlopen(f"{url}/v1/completions", body) as response:
            assert b'"length"' in response.read()

    with ThreadPoolExecutor(len(prompts)) as threads:
        list(threads.map(post, prompts))


def in_python(llm: LLM, prompts: list[str], fields: dict[str, Any]) -> None:
    assert not any(result.error for result in llm.generate(prompts, SamplingParams(**fields), use_tqdm=False))


def seconds(complete: Any, fields: dict[str, Any], requests: int, scale: int) -> float:
    time.sleep(SETTLE_SECONDS)
    prompts, start = [passage(scale) for _ in range(requests)], time.perf_counter()
    complete(prompts, {"max_tokens": scale * TOKENS, "ignore_eos": True, "temperature": 0.8, "top_p": 0.9} | fields)
    return time.perf_counter() - start


def try_requests(settings: dict[str, Any], flags: list[str], turn: int) -> Iterator[tuple[set[str], list[float]]]:
    command = [*OCTAVO, "serve", MODEL, "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, LLM(MODEL, **settings) as llm:
        try:
            url = next(found[0] for line in server.stderr or () if (found := re.search(r"http://\S+", line)))
            interfaces = [
                (set(), partial(over_http, url, False)),
                ({"streamed"}, partial(over_http, url, True)),
                ({"Python"}, partial(in_python, llm)),
            ]
            for _, complete in interfaces:
                seconds(complete, REQUEST["grammar"], 1, 1)  # compiles it
            for index, (names, fields) in enumerate(subsets(REQUEST), turn):
                interface, complete = interfaces[index % len(interfaces)]
                yield names | interface, [seconds(complete, fields, *size) for size in SIZES.values()]
        finally:
            server.terminate()


def try_command(flags: list[str], scale: int) -> float:
    start, command = time.perf_counter(), [*OCTAVO, "generate", MODEL, "-", f"--max-tokens={scale * TOKENS}", *flags]
    subprocess.run(command, input=passage(scale).encode(), capture_output=True, check=True)
    return time.perf_counter() - start


def main() -> None:
    runs, commands = [], []
    formats = [(set(), {}), *(({name}, settings) for name, settings in FORMATS.items())]
    for turn, ((form, one), (others, more)) in enumerate(itertools.product(formats, subsets(ENGINE))):
        settings = one | more
        flags = [f"--no-{key}" if value is False else f"--{key}={value}" for key, value in settings.items()]
        flags = [flag.replace("_", "-") for flag in flags]
        runs += [(form | others | names, times) for names, times in try_requests(settings, flags, turn)]
        commands.append([try_command(flags, scale) for scale in (1, 10)])

    features = [*FORMATS, *ENGINE, *REQUEST, "streamed", "Python"]
    used = np.array([[1, *(feature in names for feature in features)] for names, _ in runs], float)
    logs = np.log([times for _, times in runs])
    fit = np.linalg.lstsq(used, logs)[0]
    excess = np.exp(logs - used @ fit)
    print(f"| | {' | '.join(SIZES)} |")
    print("| None, over HTTP |", *(f"{value:.2f} s |" for value in np.exp(fit[0])))
    for feature, factors in zip(features, np.exp(fit[1:]), strict=True):
        print(f"| {feature} |", *(f"{factor:.2f}x |" for factor in factors))
    print(f"| The worst of {len(runs)}, against its factors |", *(f"{value:.2f}x |" for value in excess.max(0)))
    print("They were:", *(sorted(runs[index][0]) for index in excess.argmax(0)))
    for size, times in zip(("usual", "ten times as long"), np.transpose(commands), strict=True):
        print(f"octavo generate, {size}: median {np.median(times):.1f} s, at most {times.max():.1f} s")


if __name__ == "__main__":
    main()
