import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from octavo.configs.errors import OctavoError
from octavo.configs.settings import EngineSettings
from octavo.tools import plan
from octavo.tools.gpus import find_gpu
from support.running import random_tokens, requests_for, start

CONFIGS = Path(__file__).parents[1] / "gpu" / "configs"


def planned(model, gpu="H100", context=None, batch=1, priority="balanced", **settings):
    settings = EngineSettings(model=str(CONFIGS / model), **settings)
    return plan.run(settings, find_gpu(gpu), context, batch, priority)


def octavo(*arguments):
    command = [sys.executable, "-m", "octavo", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_llama_2_7b_takes_a_gibibyte_for_2048_tokens():
    report = octavo("plan", CONFIGS / "Llama-2-7B", "--context", 2048)
    assert (report["kv_bytes"], report["kv_bytes_per_token"]) == (1_073_741_824, 524_288)
    assert report["weight_bytes"] == 2 * 6_738_415_616
    assert [(each["attention"], each["kv_bytes"]) for each in report["attention_types"]] == [
        ("MHA (this model)", 1 << 30),
        ("GQA, 8 KV heads", 1 << 28),
        ("MQA", 1 << 25),
    ]


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama", {}),
        ("deepseek-lite", {"kv_cache_dtype": "int8"}),
        ("mixed-windows", {}),
        ("llama", {"layer_budgets": [40, 90]}),
    ],
)
def test_it_agrees_with_what_the_engine_allocates(tiny, variant, settings):
    report = planned(tiny(variant), context=320, dtype="float32", kv_cache_tokens=2048, **settings)
    engine = start(tiny(variant), kv_cache_tokens=2048, speculation=False, **settings)
    [fit] = [each for each in report["formats"] if each["format"] == settings.get("kv_cache_dtype", "auto")]
    assert fit["pool_bytes"] == engine.worker.runner.arena.nbytes
    assert (fit["tokens"], fit["weight_bytes"]) == (engine.info.kv_cache_tokens, engine.info.weight_bytes)
    held = [engine.stats().pages_used for _ in engine.run(requests_for([random_tokens(8)], 312))]
    assert max(held) * engine.info.page_bytes == report["kv_bytes"]


def test_the_smaller_formats_hold_more_of_llama_3_8b_on_an_h100():
    fits = {each["format"]: each for each in planned("Llama-3.1-8B")["formats"]}
    assert fits["auto"]["kv_bytes_per_token"] == 131_072
    assert fits["int8"]["tokens"] >= 1.9 * fits["auto"]["tokens"]
    assert fits["int4"]["tokens"] >= 3.3 * fits["auto"]["tokens"]
    # A step reads 7,504,924,672 weights outside the embedding, and the context.
    assert fits["auto"]["decode_tokens_per_s"] == pytest.approx(3350e9 / (2 * 7_504_924_672 + 8192 * 131_072))


def test_formats_that_the_model_or_gpu_lacks_are_left_out():
    report = planned("DeepSeek-V2-Lite", "a100 80gb")
    assert (report["kv_bytes_per_token"], report["recommended_attention"]) == (31_104, "MLA")
    assert [each["format"] for each in report["formats"]] == ["auto", "int8"]


@pytest.mark.parametrize(
    ("model", "asked", "flags"),
    [
        ("Llama-3.1-8B", {}, ""),
        ("Llama-3.1-8B", {"batch": 64}, "--kv-cache-dtype int8"),
        ("Llama-3.1-8B", {"batch": 64, "priority": "accuracy"}, "--tensor-parallel-size 2"),
        ("Llama-3.1-70B", {"batch": 32}, "--tensor-parallel-size 4"),
        ("DeepSeek-V3", {"gpu": "H200"}, "--tensor-parallel-size 8"),
        (
            "Llama-3.1-8B",
            {"layer_budgets": [256, 768], "speculation": False},
            "--layer-budgets 256,768 --no-speculation",
        ),
    ],
)
def test_the_command_takes_the_fewest_gpus(model, asked, flags):
    report = planned(model, **asked)
    assert report["command"] == f"octavo serve {shlex.quote(str(CONFIGS / model))} --max-model-len 8192 {flags}".strip()
    assert plan.render(report)[-1] == report["command"]


def test_what_cannot_fit_gets_no_command():
    report = planned("Llama-3.1-70B", tensor_parallel_size=1)
    assert report["formats"][0]["tokens"] == 0
    assert "do not fit" in plan.render(report)[-1]


@pytest.mark.parametrize(
    ("priority", "context", "pick"),
    [("latency", 32768, "MQA"), ("accuracy", 8193, "4 to 8"), ("accuracy", 8192, "MHA"), ("balanced", 8192, "with 8")],
)
def test_the_decision_tree(priority, context, pick):
    assert pick in plan.recommend_attention(priority, context)


@pytest.mark.parametrize(
    ("model", "asked", "cause"),
    [
        ("Llama-2-7B", {"context": 5000}, "over the model's context"),
        ("Llama-2-7B", {"gpu": "H1000"}, "Choose from"),
        ("Llama-2-7B", {"tensor_parallel_size": 3}, "does not divide"),
        ("DeepSeek-V3", {"gpu": "A100-80GB"}, "FP8"),
    ],
)
def test_impossible_plans_name_the_cause(model, asked, cause):
    with pytest.raises(OctavoError, match=cause):
        planned(model, **asked)


def test_a_gpu_that_is_not_listed_is_described_by_its_figures():
    assert find_gpu("T4", 16, 320)[:3] == ("T4", 16, 320)
    assert find_gpu("a100 80gb", 70)[1:] == (70, 2039, False)


def test_the_limits_that_a_large_batch_needs_are_counted():
    load = {"context": 256, "batch": 4096, "kv_cache_dtype": "int4"}
    assert planned("Llama-3.1-8B", **load) == planned("Llama-3.1-8B", **load, max_num_seqs=4096)
