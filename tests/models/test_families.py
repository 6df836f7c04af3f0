"""Every family against transformers, in fp32."""

import json

import pytest
import torch
from octavo.models import attention
from support.running import answer, assert_matches_transformers, random_tokens, requests_for, start
from support.tiny import VARIANTS, read_tensors, tiny_checkpoint, write_checkpoint


@pytest.fixture(params=["cpu", "triton"])
def backend(request, device):
    return {"backend": request.param, "device": device if request.param == "triton" else "cpu"}


def check(model, oracle, backend):
    """Chunked prefill beside decode, past every window, and decode across pages."""
    slow = backend == {"backend": "triton", "device": "cpu"}
    engine = start(model, max_num_batched_tokens=48, **backend)
    lengths, outputs = ([62, 93], 5) if slow else ([1, 30, 150], 100)
    requests = requests_for([random_tokens(n, seed=n) for n in lengths], outputs, prompt_logprobs=0, temperature=1)
    assert_matches_transformers(oracle, requests, answer(engine, requests))
    return engine


@pytest.mark.parametrize("variant", VARIANTS)
def test_family_matches_transformers(variant, tiny, backend, monkeypatch):
    monkeypatch.setattr(attention, "EXPANDED_KEYS", 64)  # several blocks, even in a short context
    monkeypatch.setattr("octavo.kernels.gpu.backend.MIN_EXPANDED_TRIPLES", 0)
    check(tiny(variant), tiny(variant), backend)


@pytest.mark.parametrize("variant", ["llama", "mqa-tied", "qwen2", "mixtral", "deepseek-v2", "deepseek-v3"])
def test_new_config_spelling(variant, tmp_path):
    family, overrides = VARIANTS[variant]
    model = tiny_checkpoint(tmp_path, family, old_spelling=False, **overrides)
    assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
    check(model, model, {"backend": "cpu"})


def test_layers_with_different_kv_head_counts(tmp_path, backend):
    """The oracle is an MHA model whose heads repeat those that the hybrid shares."""
    source = tiny_checkpoint(tmp_path / "source", "llama", num_hidden_layers=3, num_key_value_heads=4)
    hybrid, repeated = read_tensors(source), read_tensors(source)
    for layer, kv_heads in enumerate([4, 2, 1]):
        for name in (f"model.layers.{layer}.self_attn.{part}_proj.weight" for part in "kv"):
            heads = hybrid[name].view(4, 16, 64)[:kv_heads]
            hybrid[name] = heads.flatten(0, 1)
            repeated[name] = heads.repeat_interleave(4 // kv_heads, 0).flatten(0, 1)
    model = write_checkpoint(tmp_path / "hybrid", source, hybrid, num_key_value_heads=[4, 2, 1])
    check(model, write_checkpoint(tmp_path / "oracle", source, repeated), backend)


def compressed_tensors(strategy):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
FP8_FORMS = {
    "block": ("deepseek_v3", BLOCKS),
    "block, shared experts cut": ("deepseek_v3", BLOCKS),
    "channel": ("llama", compressed_tensors("channel")),
    "tensor": ("mixtral", compressed_tensors("tensor")),
}


@pytest.mark.parametrize("form", FP8_FORMS)
def test_fp8_weights_match_their_dequantized_twin(form, tmp_path, backend):
    if backend["device"] == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    family, quantization = FP8_FORMS[form]
    form, _, cut = form.partition(",")
    sizes = {"hidden_size": 160, "intermediate_size": 144, "head_dim": 16, "moe_intermediate_size": 128 if cut else 32}
    source = tiny_checkpoint(tmp_path / "source", family, **sizes)
    quantized, twin = read_tensors(source), read_tensors(source)
    generator = torch.Generator().manual_seed(0)
    for name, weight in twin.items():
        if weight.dim() == 2 and ".layers." in name and not name.endswith("gate.weight"):
            rows, columns = weight.shape
            shape = {"block": (-(-rows // 128), -(-columns // 128)), "channel": (rows, 1), "tensor": (1,)}[form]
            scales = spread = 0.002 + 0.01 * torch.rand(shape, generator=generator)
            if form == "block":
                spread = torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
            quantized[name] = (weight / spread).to(torch.float8_e4m3fn)
            quantized[name + ("_scale_inv" if form == "block" else "_scale")] = scales
            twin[name] = quantized[name].float() * spread
    if form == "block":  # the layer for multi-token prediction
        quantized["model.layers.2.embed_tokens.weight"] = torch.zeros(250, 160)
    model = write_checkpoint(tmp_path / "fp8", source, quantized, quantization_config=quantization)
    engine = check(model, write_checkpoint(tmp_path / "twin", source, twin), backend)
    if form == "block":  # only whole blocks can be cut apart
        assert engine.worker.runner.model.blocks[1].mlp.routing.shared == (2 if cut else 0)
