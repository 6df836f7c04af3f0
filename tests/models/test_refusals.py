"""What Octavo cannot load rightly, it refuses by name."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from huggingface_hub import errors
from octavo.configs import machine
from octavo.configs.blueprint import Blueprint
from octavo.configs.errors import OctavoError
from octavo.configs.settings import EngineSettings
from support.running import answer, requests_for, start
from support.serving import OCTAVO
from support.tiny import LLAMA3_ROPE, read_tensors, write_checkpoint

INT4 = {"config_groups": {"g": {"weights": {"type": "int", "num_bits": 4, "strategy": "group"}}}}


@pytest.mark.parametrize(
    ("variant", "keys", "message"),
    [
        ("llama", {"model_type": "gpt2", "auto_map": {"AutoModel": "evil.Model"}}, "'gpt2' is not supported.*llama"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type = 'dynamic'.*'yarn'"),
        ("llama", {"rope_scaling": None, "rope_parameters": {"rope_type": "longrope"}}, "'longrope'.*'llama3'"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "needs a factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act = 'gelu'.*'silu'"),
        ("llama", {"num_key_value_heads": 3}, "must divide the 4 heads"),
        ("llama", {"hidden_size": None}, "hidden_size"),
        ("llama", {"octavo_format_version": 2}, "needs a newer Octavo"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "'awq' is not supported.*FP8"),
        ("llama", {"quantization_config": {"quant_method": "compressed-tensors", **INT4}}, "int4 by group"),
        ("llama", {"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}}, r"\[64, 64\]"),
        ("mistral", {"layer_types": ["chunked_attention"] * 2}, "'chunked_attention'"),
        ("deepseek-v3", {"topk_method": "lottery"}, "topk_method = 'lottery'.*noaux_tc"),
        ("deepseek-v3", {"scoring_func": "tanh"}, "scoring_func = 'tanh'"),
        ("llama", {"model_type": None}, "model_type is missing"),
        ("llama", {"is_causal": False}, "is_causal = False"),
        ("llama", {"llama_4_scaling_beta": 0.1}, "llama_4_scaling_beta = 0.1"),
        ("llama", {"rope_scaling": LLAMA3_ROPE | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta = 0.1"),
        ("llama", {"rope_scaling": LLAMA3_ROPE | {"alpha": 1000}}, "in rope_scaling, alpha = 1000"),
        ("llama", {"rope_scaling": {"factor": 2}}, "needs a rope_type"),
        ("llama", {"architectures": ["OtherForCausalLM"]}, "architectures names 'OtherForCausalLM'"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "a/b--code.Other"}}, "auto_map names 'Other'"),
        ("llama", {"sliding_window": 40}, "llama has no sliding_window"),
        ("llama", {"sliding_window": 40, "layer_types": ["sliding_attention"] * 2}, "llama has no layer_types"),
        ("llama", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("mistral", {"max_window_layers": 1}, "mistral has no max_window_layers"),
        ("mistral", {"use_sliding_window": False}, "mistral has no use_sliding_window"),
        ("deepseek-v2", {"norm_topk_prob": True}, "norm_topk_prob = True"),
        ("deepseek-v2", {"rope_scaling": {"type": "yarn", "factor": 4, "mscale": 0.7}}, "need each other"),
        ("deepseek-v3", {"moe_layer_freq": 2}, "moe_layer_freq = 2"),
        ("deepseek-v3", {"n_routed_experts": 1 << 40}, "n_routed_experts.*4096"),
        ("llama", {"intermediate_size": 1 << 34}, r"weights need [\d.,]+ GiB, and cpu has [\d.]+ GiB"),
    ],
)
def test_a_config_is_refused_before_its_weights_are_looked_for(variant, keys, message, tiny, tmp_path):
    config = json.loads((Path(tiny(variant)) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | keys))
    with pytest.raises(OctavoError, match=message):
        start(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "lacks model.norm.weight"),
        ({"model.norm.weight": torch.ones(65)}, r"shape \(65,\)"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "q_proj.bias', for which"),
        ({"model.layers.2.input_layernorm.weight": torch.ones(64)}, "layers.2"),
        ({"lm_head.weight": torch.ones(250, 64, dtype=torch.int8)}, "stored as I8"),
    ],
)
def test_no_tensor_is_guessed_or_ignored(changes, message, tiny, tmp_path):
    tensors = {name: value for name, value in (read_tensors(tiny("llama")) | changes).items() if value is not None}
    with pytest.raises(OctavoError, match=message):
        start(write_checkpoint(tmp_path / "model", tiny("llama"), tensors))


def test_the_index_decides_which_files_are_read(tiny, tmp_path):
    folder = Path(shutil.copytree(tiny("llama"), tmp_path / "model"))
    (folder / "consolidated.safetensors").write_bytes(b"never opened")
    assert answer(start(folder), requests_for([[1]]))[0].finish.reason == "length"

    shard = next(folder.glob("model-*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(OctavoError, match=f"{shard.name} is cut off"):
        start(folder)
    shard.unlink()
    with pytest.raises(OctavoError, match=f"has no {shard.name}"):
        start(folder)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "../elsewhere.safetensors"}}))
    with pytest.raises(OctavoError, match="outside the checkpoint"):
        start(folder)
    index.write_text(json.dumps({"weight_map": {"a": 1}}))
    with pytest.raises(OctavoError, match="weight_map"):
        start(folder)
    index.unlink()
    with pytest.raises(OctavoError, match="does not load consolidated"):
        start(folder)


ADAPTER = {"adapter_config.json": {"peft_type": "LORA", "r": 8}, "adapter_model.safetensors": {}}


def modelopt(algorithm):
    quantization = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}
    return {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": quantization}}


def beside(source, folder, files):
    """A copy of the checkpoint with more JSON files. None removes one."""
    shutil.copytree(source, folder)
    for name, content in files.items():
        (folder / name).unlink() if content is None else (folder / name).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (ADAPTER, "adapter_config.json.*merge_and_unload"),
        (ADAPTER | {"config.json": None}, "adapter_config.json.*merge_and_unload"),
        (modelopt("FP8"), "hf_quant_config.json.*'FP8' is not supported"),
        (modelopt("NVFP4"), "hf_quant_config.json.*'NVFP4' is not supported"),
    ],
)
def test_files_that_change_the_model_are_refused_before_any_weights(files, message, tiny, tmp_path, monkeypatch):
    folder, snapshot = beside(tiny("llama"), tmp_path / "model", files), tmp_path / "snapshot"
    planned = subprocess.run([*OCTAVO, "plan", folder, "--gpu", "H100"], capture_output=True, text=True)
    assert planned.returncode == 1
    assert re.search(message, " ".join(planned.stderr.split()))

    def download(name, revision, allow_patterns):
        return shutil.copytree(folder, snapshot, ignore=lambda _, names: set(names) - set(allow_patterns))

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    for name in (folder, "some/model"):
        with pytest.raises(OctavoError, match=message):
            start(name)
    assert not list(snapshot.glob("*.safetensors"))


def test_modelopts_file_may_describe_weights_that_load(tiny, tmp_path):
    config = json.loads((Path(tiny("llama")) / "config.json").read_text())
    relabelled = {"config.json": config | {"quantization_config": {"quant_method": "fp8"}}}
    for weights, files in {"plain": modelopt(None), "fp8": modelopt("FP8") | relabelled}.items():
        folder = beside(tiny("llama"), tmp_path / weights, files)
        assert Blueprint.find(EngineSettings(model=str(folder))).model.weight_format == weights


def test_a_gated_model_says_how_to_get_in(monkeypatch):
    def gated(*args, **kwargs):
        raise errors.GatedRepoError.__new__(errors.GatedRepoError)

    monkeypatch.setattr("huggingface_hub.snapshot_download", gated)
    with pytest.raises(OctavoError, match=r"is gated.*HF_TOKEN"):
        start("some/model")


def test_dummy_weights_need_only_a_config_and_repeat(tiny, tmp_path):
    shutil.copy(Path(tiny("deepseek-v3")) / "config.json", tmp_path)
    first, second = (answer(start(tmp_path, load_format="dummy"), requests_for([[5, 6]])) for _ in range(2))
    assert first[0].finish.reason == "length"
    assert first[0].logprobs == pytest.approx(second[0].logprobs, abs=1e-4)


def test_the_context_is_fitted_to_the_pool(tiny):
    assert start(tiny("llama"), kv_cache_tokens=100).info.max_model_len == 128
    assert start(tiny("mistral"), kv_cache_tokens=400).info.max_model_len == 4096  # its window fits
    with pytest.raises(OctavoError, match=r"200 tokens needs .* enough for 128"):
        start(tiny("llama"), kv_cache_tokens=100, max_model_len=200)
    with pytest.raises(OctavoError, match="over the model's context of 4096"):
        start(tiny("llama"), max_model_len=5000)
    with pytest.raises(OctavoError, match="is left beside the model"):
        start(tiny("llama"), kv_cache_tokens=1 << 40)


def test_the_host_tier_respects_the_containers_limit(tiny, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{3 << 28}\n")
    (tmp_path / "memory.stat").write_text(f"anon {1 << 28}\nfile {1 << 28}\n")
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    assert machine.free_ram() == 2 << 28
    with pytest.raises(OctavoError, match="host-cache-gb 1 is more than"):
        start(tiny("llama"), host_cache_gb=1)
