"""Every key of every family's config gives transformers' logprobs, or a refusal that names it."""

import dataclasses
import inspect
import json
import re
import sys

import numpy as np
import pytest
import torch
import transformers
from octavo.configs import model_config
from octavo.configs.errors import OctavoError
from octavo.configs.families import read_architecture
from octavo.configs.rope import HARMLESS_KEYS, RopeSpec
from support.running import TOLERANCE, answer, random_tokens, requests_for, start
from support.tiny import COMMON, FAMILIES, LLAMA3_ROPE
from transformers import masking_utils
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

ABSENT = "<absent>"
PROMPT = random_tokens(48)
FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512}
SCALINGS = {"default": {}, "linear": {"rope_type": "linear", "factor": 4.0}, "llama3": LLAMA3_ROPE, "yarn": YARN}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
WINDOW = {"sliding_window": 40, "head_dim": 16}
LATENT = {"num_key_value_heads": None, "rope_scaling": ABSENT, "rope_parameters": YARN}
# Added to the usual tiny configs, so that every key of the family has something to change.
BASES = {"mistral": WINDOW, "mixtral": WINDOW, "qwen2": QWEN_WINDOW, "qwen3": QWEN_WINDOW}
BASES |= {"deepseek_v2": LATENT, "deepseek_v3": LATENT}
# transformers fails on these values of a family's own keys.
NO_REFERENCE = {("ministral", "sliding_window", None), *((f"deepseek_v{n}", "num_key_value_heads", 1) for n in (2, 3))}

# A family whose config class has the key must honour these values. Any other family may refuse them.
HONOURED = {
    "vocab_size": [260],
    "hidden_size": [32],
    "intermediate_size": [48],
    "num_hidden_layers": [3],
    "num_attention_heads": [8],
    "num_key_value_heads": [1],
    "head_dim": [8],
    "hidden_act": ["swish"],
    "rms_norm_eps": [0.1],
    "max_position_embeddings": [512],
    "tie_word_embeddings": [True],
    "attention_bias": [True],
    "mlp_bias": [True],
    "rope_parameters": [YARN | {"rope_theta": 300.0}],
    "sliding_window": [9, None],
    "use_sliding_window": [False],
    "max_window_layers": [0, 1, 2],
    "layer_types": [[SLIDING, FULL], [FULL, FULL]],
    "rope_interleave": [False, True],
    "kv_lora_rank": [16],
    "q_lora_rank": [16, None],
    "qk_nope_head_dim": [32],
    "qk_rope_head_dim": [8],
    "v_head_dim": [32],
    "n_routed_experts": [16],
    "num_local_experts": [6],
    "n_shared_experts": [1],
    "num_experts_per_tok": [4],
    "moe_intermediate_size": [16],
    "first_k_dense_replace": [0, 2],
    "n_group": [2],
    "topk_group": [3],
    "topk_method": ["greedy"],
    "norm_topk_prob": [False],
    "routed_scaling_factor": [1.5],
}
# Any family may refuse these.
ODD = {
    "architectures": [["OtherForCausalLM"], ["LlamaModel"], "LlamaForCausalLM", 7],
    "auto_map": [{"AutoModelForCausalLM": "modeling_other.OtherForCausalLM"}],
    "octavo_format_version": [1, 2],
    "hidden_act": ["gelu", "relu"],
    "rms_norm_eps": [0.0, float("inf")],
    "quantization_config": [{"quant_method": "awq"}, {"quant_method": "compressed-tensors", "config_groups": [1]}],
    "compression_config": [{"quant_method": "awq"}],
    "dual_chunk_attention_config": [{"chunk_size": 256, "original_max_position_embeddings": 256}],
    "rope_theta": [300.0],
    "rope_scaling": [{"type": "linear", "factor": 2.0}, {"factor": 2.0}, {}],
    "rope_parameters": [{FULL: YARN, SLIDING: {}}],
    "partial_rotary_factor": [0.5, 1.0],
    "original_max_position_embeddings": [16],
    "use_sliding_window": [True],
    "layer_types": [["chunked_attention"] * 2, [FULL]],
    "num_experts": [16],
    "num_experts_per_tok": [1, 9],
    "n_group": [8, 3],
    "topk_method": ["group_limited_greedy", "noaux_tc"],
    "scoring_func": ["softmax", "sigmoid"],
    "norm_topk_prob": [True],
    "moe_layer_freq": [2],
    "is_causal": [False, True],
    "is_encoder_decoder": [True],
    "attention_chunk_size": [16],
    "llama_4_scaling_beta": [0.1, 0],
    "per_layer_config": [{"1": {"rms_norm_eps": 0.1}}],
}
# Keys for training, for generation or for the record, which every family must take.
INERT = {
    "transformers_version": "4.44.2",
    "dtype": "bfloat16",
    "torch_dtype": "float16",
    "output_hidden_states": True,
    "output_router_logits": True,
    "return_dict": False,
    "use_cache": False,
    "chunk_size_feed_forward": 2,
    "id2label": {"0": "a", "1": "b", "2": "c"},
    "label2id": {"a": 0, "b": 1, "c": 2},
    "problem_type": "regression",
    "initializer_range": 0.5,
    "attention_dropout": 0.5,
    "router_aux_loss_coef": 0.5,
    "router_jitter_noise": 0.5,
    "pretraining_tp": 2,
    "num_mtp_layers": 0,
    "num_nextn_predict_layers": 0,
    "pad_token_id": PROMPT[3],
    "bos_token_id": 7,
    "eos_token_id": [8, 9],
}
TOOLS_KEYS = {
    "_name_or_path": "outputs/checkpoint-500",
    "_attn_implementation_autoset": True,
    "_flash_attn_2_enabled": True,
    "unsloth_version": "2025.9.1",
    "unsloth_fixed": True,
    "gradient_checkpointing": True,
    "hidden_dropout": 0.1,
    "is_llama_config": True,
    "rope_interleaved": False,
    "use_mrope": False,
    "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}},
    "aux_loss_alpha": 0.001,
    "seq_aux": True,
    "ep_size": 1,
    "max_length": 20,
    "is_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": {},
    "task_specific_params": None,
    "quantization_config": None,
}
ROPE_VALUES = {
    "rope_type": list(ROPE_INIT_FUNCTIONS),
    "type": ["linear"],
    "rope_theta": [300.0],
    "factor": [2.0, 0.5],
    "original_max_position_embeddings": [32],
    "partial_rotary_factor": [0.5],
    "low_freq_factor": [2.0, 4.0, 8.0],
    "high_freq_factor": [2.0],
    "beta_fast": [4.0, 0],
    "beta_slow": [4.0],
    "truncate": [False],
    "attention_factor": [1.5],
    "mscale": [0.5],
    "mscale_all_dim": [0.5],
    "short_factor": [[2.0] * 8],
    "long_factor": [[2.0] * 8],
    "mrope_section": [[2, 3, 3]],
    "mrope_interleaved": [True],
    "finetuned": [True],
    "max_position_embeddings": [32],
    "extrapolation_factor": [0.5],
    "llama_4_scaling_beta": [0.1],
    "adjacent": [True, False],
}


def changed(keys, changes):
    return {key: value for key, value in (keys | changes).items() if value != ABSENT}


def randomize(model):
    """The same weights for the same shapes. Ones, zeros and small values would hide faults."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        mean, deviation = ("norm" in name, 0.2) if tensor.dim() == 1 else (0, 1.5 * tensor.shape[-1] ** -0.5)
        tensor.normal_(mean, deviation, generator=generator)


class Trial:
    """Holds variations of one config against transformers, with random weights of the shapes that it asks for."""

    def __init__(self, folder, family):
        self.folder = folder
        self.base = changed(COMMON | FAMILIES[family], BASES.get(family, {}) | {"model_type": family})
        self.checked = []  # (architecture, logprobs) for which the engine has run

    def outcome(self, changes, key="", as_if=None):
        """Gives "same", "refused" (by `key`), or "unknown" if transformers cannot run `as_if or changes`."""
        config = changed(self.base, changes)
        try:
            architecture = read_architecture(config)
        except OctavoError as error:
            assert re.search(rf"\b{key}\b", str(error)), f"{changes}: {error}"
            return "refused"
        try:
            model, expected = self._reference(changed(self.base, as_if or changes))
        except Exception:  # it raises many kinds
            return "unknown"
        if not any(architecture == known and np.array_equal(expected, logprobs) for known, logprobs in self.checked):
            model.save_pretrained(self.folder)
            (self.folder / "config.json").write_text(json.dumps(config))
            engine = start(self.folder, kv_cache_tokens=64, max_model_len=64, max_num_batched_tokens=64)
            [got] = answer(engine, requests_for([PROMPT], 1, prompt_logprobs=0))
            np.testing.assert_allclose(got.prompt_logprobs, expected, atol=TOLERANCE, rtol=0, err_msg=str(changes))
            self.checked.append((architecture, expected))
        return "same"

    @torch.no_grad()
    def _reference(self, keys):
        (self.folder / "config.json").write_text(json.dumps(keys))
        config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        with transformers.initialization.no_init_weights():
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
            ).eval()
        model.tie_weights()
        randomize(model)
        logits = model(torch.tensor([PROMPT]), use_cache=False).logits[0]
        return model, logits.log_softmax(1)[range(len(PROMPT) - 1), PROMPT[1:]].numpy()


def own_keys(family):
    return {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[family])}


def keys_read(family):
    """A config class's fields and their other names, and the undeclared keys that its model looks for."""
    config = transformers.CONFIG_MAPPING[family]
    model = sys.modules[transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config].__module__]
    source = inspect.getsource(model) + inspect.getsource(masking_utils)
    undeclared = re.findall(r'(?:get|has)attr\((?:self\.)?config, "([a-z]\w*)"', source)
    return own_keys(family) | {*config.attribute_map, *config.attribute_map.values(), *undeclared}


@pytest.mark.parametrize("family", model_config.FAMILIES)
def test_every_key_is_honoured_or_refused(family, tmp_path):
    assert keys_read(family) | model_config.ModelConfig.model_fields.keys() <= {"model_type", *HONOURED, *ODD, *INERT}
    trial, own = Trial(tmp_path, family), own_keys(family)
    assert trial.outcome({}) == "same"
    notes = INERT | TOOLS_KEYS
    assert trial.outcome(notes, as_if=notes | {"return_dict": True}) == "same"  # transformers fails without it
    for key, values in HONOURED.items():
        for value in values:
            outcome = trial.outcome({key: value}, key)
            assert outcome == "same" or key not in own or (family, key, value) in NO_REFERENCE, (key, value, outcome)
    for key, values in ODD.items():
        for value in values:
            trial.outcome({key: value}, key)
    for key in sorted(own & HONOURED.keys()):
        for value in (None, ABSENT):
            trial.outcome({key: value}, key)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_every_rope_key_is_honoured_or_refused(family, scaling, tmp_path):
    keys = {*RopeParameters.__annotations__, *RopeSpec.model_fields, *HARMLESS_KEYS}
    assert keys <= {*ROPE_VALUES, "attn_factor"}
    trial, base = Trial(tmp_path, family), SCALINGS[scaling]

    def outcome(inner, key, **outer):
        return trial.outcome({"rope_scaling": changed(base, inner), "rope_parameters": ABSENT, **outer}, key)

    assert outcome({}, "") == "same"
    assert outcome({"mscale": 0.5, "mscale_all_dim": 2.0}, "") == "same"
    assert outcome({}, "", original_max_position_embeddings=16) == "same"
    assert outcome({"rope_theta": 300.0}, "", rope_theta=5000.0) == "same"
    assert outcome({}, "", rope_theta=300.0, rope_parameters={"rope_type": "default", "rope_theta": 300.0}) == "same"
    assert outcome({}, "rope_parameters", rope_parameters={"rope_theta": 300.0}) == ("refused" if base else "same")
    for key, values in ROPE_VALUES.items():
        for value in (*values, None, ABSENT):
            # Another type may lack keys that it needs, and the refusal names those.
            outcome({key: value}, "rope_scaling" if key.endswith("type") else key)


def test_yarns_attn_factor_multiplies_its_gain(tmp_path):
    """The one key that is honoured though transformers ignores it: DeepSeek-R1-0528-Qwen3-8B depends on it."""
    trial, gain = Trial(tmp_path, "qwen3"), 1 + 0.1 * np.log(YARN["factor"])
    ours, theirs = ({"rope_scaling": YARN | keys} for keys in ({"attn_factor": 0.5}, {"attention_factor": gain / 2}))
    assert trial.outcome(ours, as_if=theirs) == "same"
    assert trial.outcome({"rope_scaling": ours["rope_scaling"] | theirs["rope_scaling"]}, "attn_factor") == "refused"
