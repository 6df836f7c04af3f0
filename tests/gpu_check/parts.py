"""The parts of gpu-check, the most informative first. Each names its steps, and a step returns its figures."""

import json
import re
from functools import partial

from sanitizer import TESTS, compile_kernels, sanitize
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


def serving(session, name, *flags):
    # Random weights repeat themselves, which would flatter speculation.
    return session.serving(folder(session, name), "--load-format", "dummy", "--no-speculation", *flags)


def load(session, server, workloads, *flags):
    sizes = ["--size", "cpu", *TOY_LOAD] if session.rehearse else ["--size", "gpu", *flags]
    report = session.octavo("bench", "serve", f"octavo={server.url}", "--workload", workloads, *sizes)
    return {result.pop("workload"): result for result in report["results"]}


def launch(server):
    self_check = re.search(r"The self-check .*", server.start_log)
    return {"launch_to_first_token_s": server.launch_seconds, "self_check": self_check and self_check[0]}


def http(session, name, workloads, *flags):
    with serving(session, name, *flags) as server:
        return launch(server) | load(session, server, workloads)


def long_contexts(session, name, cache_format):
    with serving(session, name, "--kv-cache-dtype", cache_format, "--host-cache-gb", 0) as server:
        pool = int(re.search(r'kv_cache_tokens="(\d+)"', server.metric("cache_config_info")[0])[1])
        filling = max(1, pool // (32768 + 1024))
        return {"kv_cache_tokens": pool, **load(session, server, "long", "--requests", filling)}


def turns(session, offload):
    pool, host = (256, 0.01) if session.rehearse else (131072, 52)
    # The host tier takes all of the conversations, which the default one may be too small for.
    flags = ["--kv-cache-tokens", pool, "--host-cache-gb", host if offload else 0]
    with serving(session, LLAMA, *flags) as server:
        # A tier of a given size is pinned in the background from the start, and the first run overlaps that.
        figures = load(session, server, "turns", "--repeat", 3 if offload else 1)
        restored = server.metric("prefix_cache_tier_hits", 'tier="host"')[1]
        if offload and not restored:
            raise StepError("No prefix came back from the host tier.")
        return {"tokens_from_host": restored, **figures}


def essentials(session):
    """What to run if the GPU is at hand for only a few minutes."""
    started = []

    def bf16(name):
        return session.probe("bf16", config=name, scratch=str(session.scratch), toy=session.rehearse)

    def first_start():
        with serving(session, LLAMA) as server:
            started.append(server)
            return launch(server)

    def figures():
        # This start finds every kernel compiled. A self-check that stopped the first must not cost the figures too.
        return http(session, LLAMA, "single,chat,prefix", *([] if started else ["--no-self-check"]))

    return {
        "bf16 GQA": partial(bf16, LLAMA),
        "bf16 MLA": partial(bf16, DEEPSEEK),
        "first start": first_start,
        "warm start and figures": figures,
    }


def sanitizer(session):
    tools = {tool: partial(sanitize, session, tool) for tool in TESTS}
    return {"compile": partial(compile_kernels, session), **tools}


def kernel_tests(session):
    return {"pytest": partial(session.pytest, "backends", "gpu")}


def engine_tests(session):
    return {"pytest": partial(session.pytest, "engine", "models")}


def weights(session):
    def check(dtype):
        return session.probe("weights", model=session.model, scratch=str(session.scratch), dtype=dtype)

    return {dtype: partial(check, dtype) for dtype in ("bfloat16", "float32")}


def kernels(session):
    return {"timings": lambda: session.octavo("bench", "kernels", *["--rehearse"] * session.rehearse)}


def tune(session):
    return {"sweep": lambda: session.octavo("bench", "kernels", "--tune", *["--rehearse"] * session.rehearse)}


def llama(session):
    """To set beside the `prefix` of `essentials`, which has the defaults."""
    return {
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
    for part in (
        essentials,
        kernel_tests,
        engine_tests,
        sanitizer,
        weights,
        kernels,
        llama,
        offload,
        long,
        deepseek,
        tune,
    )
}
