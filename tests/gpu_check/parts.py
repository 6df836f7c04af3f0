"""The parts of gpu-check, the most informative first. Each names its steps, and a step returns its figures."""

import importlib.util
import json
import os
import re
from functools import partial
from xml.etree import ElementTree

from session import ROOT, StepError

LLAMA, DEEPSEEK = "Llama-3.1-8B", "DeepSeek-V2-Lite"
TOY_CONFIG = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 8192,
}
TOY_LOAD = ["--requests", 6, "--input-tokens", 128, "--output-tokens", 4]


def folder(session, name):
    """Of a published config, which a rehearsal shrinks."""
    published = ROOT / "tests" / "gpu" / "configs" / name
    if not session.rehearse:
        return str(published)
    (toy := session.scratch / name).mkdir(exist_ok=True)
    config = json.loads((published / "config.json").read_text()) | TOY_CONFIG
    (toy / "config.json").write_text(json.dumps(config))
    return str(toy)


def pytest(session, *folders):
    """A rehearsal only collects the tests: `make test` runs them on the CPU."""
    results = session.scratch / "junit.xml"
    flags = ["-q", "--offline", "--tb=short", "--continue-on-collection-errors", f"--junitxml={results}"]
    if session.rehearse:
        flags += ["-q", "--collect-only"]
    elif importlib.util.find_spec("xdist"):  # compiling kernels takes most of the time
        flags += ["-n", min(8, max(1, (os.cpu_count() or 2) // 2))]
    session.python("-m", "pytest", "-p", "no:cacheprovider", *flags, *(f"tests/{each}" for each in folders))
    suite = ElementTree.parse(results).find("testsuite")
    return {count: int(suite.get(count)) for count in ("tests", "skipped")}


def serving(session, name, *flags):
    # Random weights repeat themselves, which would flatter speculation.
    return session.serving(folder(session, name), "--load-format", "dummy", "--no-speculation", *flags)


def load(session, server, workloads, *flags):
    sizes = ["--size", "cpu", *TOY_LOAD] if session.rehearse else ["--size", "gpu", *flags]
    report = session.octavo("bench", "serve", f"octavo={server.url}", "--workload", workloads, *sizes)
    return {result.pop("workload"): result for result in report["results"]}


def http(session, name, workloads, *flags):
    with serving(session, name, *flags) as server:
        return {"launch_to_first_token_s": server.launch_seconds, **load(session, server, workloads)}


def long_contexts(session, name, cache_format):
    with serving(session, name, "--kv-cache-dtype", cache_format, "--host-cache-gb", 0) as server:
        pool = int(re.search(r'kv_cache_tokens="(\d+)"', server.metric("cache_config_info")[0])[1])
        filling = max(1, pool // (32768 + 1024))
        return {"kv_cache_tokens": pool, **load(session, server, "long", "--requests", filling)}


def turns(session, offload):
    pool, host = (256, 0.01) if session.rehearse else (131072, 52)
    # The host tier takes all of the conversations. By default it is a share of the RAM, which may be less.
    flags = ["--kv-cache-tokens", pool, "--host-cache-gb", host if offload else 0]
    with serving(session, LLAMA, *flags) as server:
        # The first run starts while the host tier is still being pinned.
        figures = load(session, server, "turns", "--repeat", 3 if offload else 1)
        restored = server.metric("prefix_cache_tier_hits", 'tier="host"')[1]
        if offload and not restored:
            raise StepError("No prefix came back from the host tier.")
        return {"tokens_from_host": restored, **figures}


def kernel_tests(session):
    return {"pytest": partial(pytest, session, "backends", "gpu")}


def engine_tests(session):
    return {"pytest": partial(pytest, session, "engine", "models")}


def weights(session):
    def check(dtype):
        return session.probe("weights", model=session.model, scratch=str(session.scratch), dtype=dtype)

    return {dtype: partial(check, dtype) for dtype in ("bfloat16", "float32")}


def kernels(session):
    return {"timings": lambda: session.octavo("bench", "kernels", *["--rehearse"] * session.rehearse)}


def tune(session):
    return {"sweep": lambda: session.octavo("bench", "kernels", "--tune", *["--rehearse"] * session.rehearse)}


def llama(session):
    # The second start finds the compiled kernels, so its launch time is the warm one.
    return {
        "defaults": partial(http, session, LLAMA, "prefix,single,chat"),
        "no prefix attention": partial(http, session, LLAMA, "prefix", "--no-prefix-attention"),
        "int8": partial(http, session, LLAMA, "prefix", "--kv-cache-dtype", "int8"),
    }


def deepseek(session):
    return {
        "defaults": partial(http, session, DEEPSEEK, "prefix,single,chat"),
        "no prefix attention": partial(http, session, DEEPSEEK, "prefix", "--no-prefix-attention"),
        "int8": partial(http, session, DEEPSEEK, "prefix", "--kv-cache-dtype", "int8"),
        "experts a step": lambda: session.probe("experts", model=folder(session, DEEPSEEK)),
    }


def offload(session):
    def restore():
        return session.probe("restore", model=folder(session, LLAMA), length=256 if session.rehearse else 16384)

    return {
        "restore under load": restore,
        "turns": partial(turns, session, offload=True),
        "turns, recomputing": partial(turns, session, offload=False),
    }


def long(session):
    return {name: partial(long_contexts, session, LLAMA, name) for name in ("int8", "int4", "auto")}


PARTS = {
    part.__name__.replace("_", "-"): part
    for part in (kernel_tests, engine_tests, weights, kernels, llama, offload, long, deepseek, tune)
}
