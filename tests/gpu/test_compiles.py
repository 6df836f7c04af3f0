"""A sample of `walk.py`, which needs a process of its own: this one may be interpreting Triton."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.sass import WAIT, parse, wgmma_hazards

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU compiles what it runs")


def walk(*arguments):
    command = [sys.executable, Path(__file__).with_name("walk.py"), "--json", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout, result.stderr
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    assert [report["problems"] for report in reports] == [[]] * len(reports)
    assert result.returncode == 0, result.stderr
    return reports


def test_llama_compiles_for_every_generation_and_only_in_its_warm_up():
    for report in walk(*(f"Llama-3.1-8B:auto:{capability}" for capability in (80, 89, 90, 100))):
        assert {"_paged_kernel", "_write_kernel", "_settle_kernel"} <= {kernel["name"] for kernel in report["kernels"]}
        assert report["launches_per_layer"] <= 12


def test_the_int8_loops_move_whole_tiles():
    (report,) = walk("Llama-3.1-8B:int8:90")
    decode = min((kernel["loop"] for kernel in report["kernels"] if kernel["name"] == "_paged_kernel"), key=size)
    assert decode["LDGSTS.E.BYPASS.128"] and decode["LDSM.16.MT88.4"]
    assert not any(instruction.startswith("I2F") for instruction in decode), "conversions run at a quarter rate"


def test_latent_attention_and_experts_compile():
    (report,) = walk("DeepSeek-V2-Lite:auto:90")
    assert {"_dense_kernel", "_matmul_kernel", "_sort_kernel"} <= {kernel["name"] for kernel in report["kernels"]}


def test_real_kernels_have_wgmma_hazards_only_once_their_waits_are_deleted(tmp_path):
    walk("Llama-3.1-8B:auto:90", "--sass", tmp_path)
    kernels = [parse(path.read_text()) for path in tmp_path.iterdir()]
    exposed = [code for code in kernels if any(instruction.left_operand for instruction in code)]
    assert exposed, "no kernel has a wgmma that reads registers"
    for code in exposed:
        assert wgmma_hazards(code) == []
        assert wgmma_hazards([each._replace(opcode="NOP") if each.opcode == WAIT else each for each in code])


def test_a_head_size_of_256_fits_shared_memory(tmp_path):
    config = json.loads(Path(__file__).with_name("configs").joinpath("Llama-3.2-1B", "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"head_dim": 256}))
    (report,) = walk(f"{tmp_path}:auto:90")
    assert "_paged_kernel" in {kernel["name"] for kernel in report["kernels"]}


def test_fp8_is_refused_by_a_gpu_that_lacks_it():
    cache, weights = walk("Llama-3.1-8B:fp8:80", "DeepSeek-V3:auto:80")
    assert "--kv-cache-dtype fp8" in cache["refused"] and "FP8 weights" in weights["refused"]


def size(loop):
    return sum(loop.values())
