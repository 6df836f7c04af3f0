"""Sizes and constants of published models."""

import json
from pathlib import Path

import pytest
from octavo.configs.budget import GIB
from octavo.configs.families import read_architecture
from octavo.configs.layout import AttentionShape, plan_layout
from octavo.configs.retention import Retention
from octavo.configs.tensors import rank_counts, weight_bytes

CONFIGS = Path(__file__).parents[1] / "gpu" / "configs"


def published(name):
    return read_architecture(json.loads((CONFIGS / name / "config.json").read_text()))


def token_bytes(name, cache_format="auto"):
    return plan_layout(published(name).attention_shapes, cache_format, 2).token_bytes


def test_what_a_token_costs():
    assert token_bytes("DeepSeek-V2-Lite") == 31_104
    assert token_bytes("Llama-3.1-8B") == 131_072
    assert token_bytes("Llama-2-7B") * 2048 == GIB
    assert token_bytes("Llama-3.1-8B") / token_bytes("Llama-3.1-8B", "int8") >= 1.9


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("Llama-3.1-8B", 8_030_261_248), ("Mixtral-8x7B", 46_702_792_704), ("DeepSeek-V2-Lite", 15_706_484_224)],
)
def test_parameter_counts(name, parameters):
    assert weight_bytes(published(name), itemsize=1) == parameters


@pytest.mark.parametrize(
    ("name", "scale"), [("DeepSeek-V2", 0.114721), ("DeepSeek-V2-Lite", 0.114721), ("DeepSeek-V3", 0.135234)]
)
def test_deepseeks_softmax_scale(name, scale):
    assert published(name).softmax_scale == pytest.approx(scale, abs=1e-6)


def test_mistrals_window_is_4096_if_absent_and_none_if_null():
    config = json.loads((CONFIGS / "Mistral-7B-v0.3" / "config.json").read_text())
    assert read_architecture(config).layers[0].attention.retention.is_full
    del config["sliding_window"]
    assert read_architecture(config).layers[0].attention.retention == Retention(recent=4096)


def test_rank_counts():
    assert rank_counts(published("Llama-3.1-70B")) == [1, 2, 4, 8, 16, 32, 64]
    assert rank_counts(published("DeepSeek-V3")) == [1, 2, 4, 8, 16]


def test_layers_of_two_rules_pack_without_waste_or_overlap():
    shapes = [AttentionShape(32, 8, 128, 128, Retention(recent=512) if n % 4 else Retention()) for n in range(36)]
    layout = plan_layout(shapes, "auto", 2)
    assert (len(layout.lanes), layout.token_bytes) == (4, 36 * 4096)
    assert len({(layer.lane, layer.offset) for layer in layout.layers}) == 36
    assert all(layout.lanes[layer.lane] == layer.shape.retention for layer in layout.layers)


def test_yarns_attn_factor():
    """DeepSeek-R1-0528-Qwen3-8B's cancels the usual gain."""
    config = json.loads((CONFIGS / "Llama-3.1-8B" / "config.json").read_text())
    config["rope_scaling"] = {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.8782488562869419}
    assert read_architecture(config).rope.amplitude == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("DeepSeek-V3", {"auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}}),
        ("DeepSeek-V2", {"auto_map": {"AutoModelForCausalLM": "a/b--modeling_deepseek.DeepseekV2ForCausalLM"}}),
        ("Llama-2-7B", {"architectures": ["LLaMAForCausalLM"], "auto_map": {"AutoTokenizer": ["a.B", None]}}),
        ("Llama-2-7B", {"architectures": ["FSDPLlamaForCausalLM"], "dtype": None}),
        ("Llama-2-7B", {"architectures": ["MistralForCausalLM"], "sliding_window": 4096, "num_local_experts": 1}),
        ("Llama-3.1-8B", {"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 28}),
        ("Llama-3.1-8B", {"layer_types": ["full_attention"] * 32, "sliding_window": None}),
        ("Llama-3.1-8B", {"num_key_value_heads": [8] * 32, "octavo_format_version": 1}),
        ("Mistral-7B-v0.3", {"max_window_layers": 28, "attention_bias": False, "mlp_bias": None}),
        ("Mixtral-8x7B", {"num_experts": 8, "norm_topk_prob": True}),
    ],
)
def test_keys_that_merges_and_conversions_leave_change_nothing(name, keys):
    config = json.loads((CONFIGS / name / "config.json").read_text())
    assert read_architecture(config | keys) == published(name)
