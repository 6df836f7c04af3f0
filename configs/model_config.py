"""The keys of config.json, and what each family makes of them.

transformers is the specification. A key that it ignores, and that would change the model for whoever wrote it,
is refused: nothing says which of the two the weights were trained for.
"""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from .checkpoint import INDEX, SINGLE_FILE
from .errors import OctavoError

FORMAT_VERSION = 1  # of the keys that only Octavo writes: a KV head count for each layer
EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")

Keys = TypeVar("Keys", bound=BaseModel)


class ModelConfig(BaseModel):
    """The keys that change what a model computes."""

    model_config = ConfigDict(allow_inf_nan=False)

    model_type: str
    architectures: list[str] | None = None
    auto_map: dict[str, Any] | None = None
    octavo_format_version: PositiveInt = FORMAT_VERSION
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: int = Field(gt=0, le=1024)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | list[PositiveInt] | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    max_position_embeddings: PositiveInt = 2048
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    dtype: str | None = None
    torch_dtype: str | None = None
    quantization_config: dict[str, Any] | None = None
    compression_config: dict[str, Any] | None = None
    dual_chunk_attention_config: dict[str, PositiveInt] | None = None

    rope_theta: float = 10000
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_interleave: bool = False
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: PositiveInt | None = None

    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = True
    max_window_layers: NonNegativeInt = 0
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    kv_lora_rank: PositiveInt = 512
    q_lora_rank: PositiveInt | None = 1536
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = Field(default=64, multiple_of=2)
    v_head_dim: PositiveInt = 128

    n_routed_experts: int | None = Field(default=None, gt=0, le=4096, validation_alias=AliasChoices(*EXPERT_COUNT_KEYS))
    n_shared_experts: NonNegativeInt | None = None
    num_experts_per_tok: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None
    first_k_dense_replace: NonNegativeInt = 0
    n_group: PositiveInt | None = None
    topk_group: PositiveInt | None = None
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "greedy"
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    norm_topk_prob: bool = False
    routed_scaling_factor: PositiveFloat = 1.0


@dataclass(frozen=True)
class Family:
    classes: tuple[str, ...]  # that `architectures` and `auto_map` may name
    defaults: dict[str, Any] = field(default_factory=dict)  # what an absent key means, if not as in ModelConfig
    fixed: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # the only values of a key, its default first
    window_keys: tuple[str, ...] = ()  # those that transformers reads

    @property
    def has_experts(self) -> bool:
        return "n_routed_experts" in self.defaults


# Keys that transformers reads for any model, or that relatives of these families use, with the values that change
# nothing. Null changes nothing either.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "per_layer_config": ({},),
    "configuration_files": ([],),
    "transformers_weights": (SINGLE_FILE, INDEX),
    "quantization": ({},),  # MLX
    "attention_chunk_size": (),
    "sliding_window_pattern": (),
    "kv_sharing_modes": (),
    "index_topk": (),
    "llama_4_scaling": (),
    "llama_4_scaling_beta": (0,),
    "no_rope_layers": (),
    "rotary_pct": (1,),
    "alibi": (False,),
    "use_qk_norm": (False,),
    "clip_qkv": (),
    "query_pre_attn_scalar": (),
    "attention_multiplier": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "logit_scale": (1,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
}

# Merges mix these names up, and the classes differ only in their windows, which have keys of their own.
_LLAMA_CLASSES = ("LlamaForCausalLM", "MistralForCausalLM", "MinistralForCausalLM")
_HALVES = {"rope_interleave": (False,)}
_NO_MLP_BIAS = {"mlp_bias": (False,)}
_EVERY_LAYER = {"moe_layer_freq": (1,)}
_MISTRAL = Family(
    _LLAMA_CLASSES,
    {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    _HALVES | _NO_MLP_BIAS | {"attention_bias": (False,)},
    ("sliding_window", "layer_types"),
)
_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
WINDOW_KEYS = ("layer_types", "sliding_window", "use_sliding_window", "max_window_layers")
FAMILIES = {
    "llama": Family(_LLAMA_CLASSES, fixed=_HALVES),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "mixtral": Family(
        ("MixtralForCausalLM",),
        _MISTRAL.defaults
        | {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
        | {"n_routed_experts": 8, "num_experts_per_tok": 2},
        _MISTRAL.fixed
        | _EVERY_LAYER
        | {"topk_method": ("greedy",), "scoring_func": ("softmax",), "norm_topk_prob": (True,)}
        | {"routed_scaling_factor": (1,), "n_shared_experts": (0,)},
        ("sliding_window",),
    ),
    "qwen2": Family(("Qwen2ForCausalLM",), _QWEN, _HALVES | _NO_MLP_BIAS, WINDOW_KEYS),
    "qwen3": Family(
        ("Qwen3ForCausalLM",), _QWEN | {"head_dim": 128}, _HALVES | _NO_MLP_BIAS | {"use_qk_norm": (True,)}, WINDOW_KEYS
    ),
    "deepseek_v2": Family(
        ("DeepseekV2ForCausalLM",),
        {"n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1407},
        _EVERY_LAYER
        | {"topk_method": ("greedy", "group_limited_greedy"), "scoring_func": ("softmax",)}
        | {"norm_topk_prob": (False,), "rope_interleave": (True,)},
    ),
    "deepseek_v3": Family(
        ("DeepseekV3ForCausalLM",),
        {"max_position_embeddings": 4096, "rope_interleave": True, "first_k_dense_replace": 3}
        | {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
        | {"n_group": 8, "topk_group": 4, "norm_topk_prob": True, "routed_scaling_factor": 2.5},
        _EVERY_LAYER | _NO_MLP_BIAS | {"topk_method": ("noaux_tc",), "scoring_func": ("sigmoid",)},
    ),
}


def read_config(raw: Mapping[str, Any]) -> ModelConfig:
    """With the family's defaults filled in. Keys that no table here names are taken to be notes, and left out."""
    name = str(raw.get("model_type"))
    if (family := FAMILIES.get(name)) is None:
        found = "is missing" if raw.get("model_type") is None else f"{reprlib.repr(name)} is not supported"
        refuse(f"model_type {found}. Octavo runs {', '.join(FAMILIES)}")
    for key, allowed in (UNSUPPORTED | family.fixed).items():
        if raw.get(key) is not None and raw[key] not in allowed:
            takes = f", which takes {' or '.join(map(json.dumps, allowed))}" if allowed else ""
            refuse(f"{key} = {reprlib.repr(raw[key])} is not supported for {name}{takes}")
    counts = {key: raw[key] for key in EXPERT_COUNT_KEYS if key in raw}
    if family.has_experts and len(set(map(str, counts.values()))) > 1:
        refuse(f"{' and '.join(counts)} disagree")
    defaults = family.defaults | {key: allowed[0] for key, allowed in family.fixed.items()}
    given = {key: value for key, value in raw.items() if key not in counts}
    given = {key: value for key, value in given.items() if value is not None or key not in family.fixed}
    if family.has_experts and counts:
        del defaults["n_routed_experts"]  # it would prevail over another spelling
        given |= counts
    config = validate(ModelConfig, defaults | given)
    if config.octavo_format_version > FORMAT_VERSION:
        refuse(f"octavo_format_version {config.octavo_format_version} needs a newer Octavo")
    _check_classes(config, family)
    return config


def validate(keys: type[Keys], given: Mapping[str, Any], within: str = "") -> Keys:
    """`within` is the key of config.json that holds `given`, if it is nested."""
    try:
        return keys.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["loc"]:
            key, value = problem["loc"][0], problem["input"]
            found = "is missing" if problem["type"] == "missing" else f"= {reprlib.repr(value)} is not supported"
            explained = problem["type"] in ("missing", "extra_forbidden")
            reason = f"{key} {found}" if explained else f"{key} {found}. {reason}"
        refuse(f"in {within}, {reason}" if within else reason)


def refuse(reason: str) -> NoReturn:
    raise OctavoError(f"config.json: {reason}.") from None


def _check_classes(config: ModelConfig, family: Family) -> None:
    """A model with code of its own often keeps the model_type of the family that it started from."""
    code = (config.auto_map or {}).get("AutoModelForCausalLM")
    named = {"architectures": config.architectures, "auto_map": code and [str(code).rpartition(".")[2]]}
    known = {name.lower() for name in family.classes}  # early configs spell it LLaMA
    for key, classes in named.items():
        # Training under FSDP saves the name of its wrapper.
        if classes and not any(name.removeprefix("FSDP").lower() in known for name in classes):
            refuse(
                f"{key} names {classes[0]!r}, which is not supported. Octavo runs no code from a checkpoint, and "
                f"for model_type {config.model_type!r} it computes {family.classes[0]}"
            )
