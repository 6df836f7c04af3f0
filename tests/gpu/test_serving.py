"""The command line on the Triton backend, in processes of their own and so with Triton as it ships."""

import json
import subprocess

import pytest
import torch
import transformers
import triton
from packaging.version import Version
from support.running import reference
from support.serving import OCTAVO, Server

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() and Version(triton.__version__) < Version("3.8"),
    reason="older interpreters need the tests' patches",
)


def test_the_real_model_answers_over_http_with_the_tokens_of_transformers(smol, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    expected = reference(smol).generate(**prompt, max_new_tokens=4, do_sample=False)[0, -4:]
    with Server(smol, "--device", device, "--backend", "triton", "--dtype", "float32") as server:
        body = {"model": "m", "prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
        assert server.fetch("/v1/completions", body).json["choices"][0]["text"] == tokenizer.decode(expected)


def bench_kernels(*flags):
    result = subprocess.run([*OCTAVO, "bench", "kernels", "--rehearse", "--json", *flags], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return json.loads(result.stdout)


@pytest.mark.skipif(torch.cuda.is_available(), reason="gpu-check runs the real benchmark")
def test_the_benchmark_and_its_tuning_rehearse():
    from octavo.kernels.gpu.launches import TABLE

    rows, table = bench_kernels()["kernels"], TABLE.read_text()
    assert all(row["microseconds"] > 0 and row["of_copy"] > 0 for row in rows)
    assert {"GQA decode, int4", "MLA decode, int8", "Experts, fp8"} <= {row["kernel"] for row in rows}
    assert rows[0]["peers"]["torch"]["microseconds"] > 0
    tuned = bench_kernels("--tune")
    assert tuned["speedups"]["decode"] >= 1 and tuned["entries"].keys() == json.loads(table)["interpreter"].keys()
    assert TABLE.read_text() == table
