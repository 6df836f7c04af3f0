"""Tiny random checkpoints, written by transformers under the published tensor names."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

COMMON = {
    "vocab_size": 250,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "rope_scaling": {
        "type": "yarn",
        "factor": 64.0,
        "original_max_position_embeddings": 64,
        "mscale": 0.707,
        "mscale_all_dim": 0.707,
    },
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 40},
    "ministral": {"sliding_window": 40, "head_dim": 16},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "deepseek_v2": DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": DEEPSEEK,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "llama": ("llama", {"rope_scaling": LLAMA3_ROPE, "rope_theta": 500.0}),
    "mha-biased": (
        "llama",
        {
            "num_key_value_heads": 4,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_scaling": {"type": "linear", "factor": 4.0},
        },
    ),
    "mqa-tied": (
        "llama",
        {
            "num_key_value_heads": 1,
            "head_dim": 48,
            "tie_word_embeddings": True,
            "rope_scaling": {"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 64},
        },
    ),
    "mistral": ("mistral", {}),
    "mixed-windows": (
        "ministral",
        {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    ),
    "mixtral": ("mixtral", {}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "deepseek-lite": ("deepseek_v2", {"q_lora_rank": None, "topk_method": "greedy"}),
    "deepseek-v2": ("deepseek_v2", {}),
    "deepseek-v3": ("deepseek_v3", {}),
}


def tiny_checkpoint(folder, family="llama", old_spelling=True, **overrides):
    """Returns the folder's path. It has no tokenizer."""
    keys = json.loads(json.dumps(COMMON | FAMILIES[family] | overrides))
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(keys)))
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        # A fresh model's ones, zeros and tiny weights would hide faults.
        for name, tensor in model.state_dict().items():
            if tensor.dim() > 1:
                tensor.normal_(0, 1.5 * tensor.shape[-1] ** -0.5)
            else:
                tensor.normal_(1 if "norm" in name else 0, 0.2)
    model.save_pretrained(folder, max_shard_size="150KB")
    if old_spelling:  # only the keys given, as published models have them; transformers 5 writes its own
        (folder / "config.json").write_text(json.dumps(keys | {"model_type": family, "torch_dtype": "float32"}))
    return str(folder)


def read_tensors(folder):
    return {name: value for path in Path(folder).glob("*.safetensors") for name, value in load_file(path).items()}


def write_checkpoint(folder, source, tensors, **config):
    folder.mkdir()
    save_file({name: value.contiguous() for name, value in tensors.items()}, folder / "model.safetensors")
    original = json.loads((Path(source) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(original | config))
    return folder
