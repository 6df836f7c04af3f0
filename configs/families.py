"""Reads each family's config.json into an Architecture, and refuses what Octavo would compute wrongly."""

from collections.abc import Mapping
from typing import Any, Literal, NoReturn

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from .architecture import Architecture, Experts, Latent, Layer, WeightFormat
from .errors import OctavoError
from .layout import AttentionShape
from .retention import Retention
from .rope import RopeSpec
from .routing import Routing

FORMAT_VERSION = 1  # of the keys that only Octavo writes: a KV head count for each layer

_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
# What an absent key means, where that differs from ModelConfig.
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "mixtral": _MISTRAL | {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "norm_topk_prob": True},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "deepseek_v2": {"n_shared_experts": 2},
    "deepseek_v3": {
        "max_position_embeddings": 4096,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
}


class ModelConfig(BaseModel):
    """The keys that change what a model computes."""

    model_type: str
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
    dtype: str | None = Field(default=None, validation_alias=AliasChoices("dtype", "torch_dtype"))
    quantization_config: dict[str, Any] | None = Field(
        default=None, validation_alias=AliasChoices("quantization_config", "compression_config")
    )
    dual_chunk_attention_config: dict[str, PositiveInt] | None = None

    rope_theta: float = 10000
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_interleave: bool = True
    partial_rotary_factor: float | None = None

    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = False
    max_window_layers: NonNegativeInt = 0
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    kv_lora_rank: PositiveInt = 512
    q_lora_rank: PositiveInt | None = 1536
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128

    n_routed_experts: PositiveInt | None = Field(
        default=None, validation_alias=AliasChoices("n_routed_experts", "num_local_experts")
    )
    n_shared_experts: NonNegativeInt | None = None
    num_experts_per_tok: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None
    first_k_dense_replace: NonNegativeInt = 0
    moe_layer_freq: PositiveInt = 1
    n_group: PositiveInt | None = None
    topk_group: PositiveInt | None = None
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "greedy"
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    norm_topk_prob: bool = False
    routed_scaling_factor: PositiveFloat = 1.0


def read_architecture(raw: Mapping[str, Any]) -> Architecture:
    family, classes = str(raw.get("model_type")), raw.get("architectures") or []
    if family not in FAMILY_DEFAULTS:
        _refuse(f"the architecture {family!r} is not supported. Octavo runs {', '.join(FAMILY_DEFAULTS)}")
    if classes and not any(str(name).endswith("ForCausalLM") for name in classes):
        _refuse(f"{classes} is not supported. Octavo runs models that generate text (ForCausalLM)")
    try:
        config = ModelConfig.model_validate(FAMILY_DEFAULTS[family] | dict(raw))
        rope = _rope(config)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0]) if problem["loc"] else "rope_scaling"
        key = "rope_type" if key == "type" else key
        found = "" if isinstance(problem["input"], dict) else f" = {problem['input']!r} is not supported"
        _refuse(f"{key}{found}. {problem['msg']}")
    if config.octavo_format_version > FORMAT_VERSION:
        _refuse(f"format version {config.octavo_format_version} needs a newer Octavo")

    shapes = _attention_shapes(config)
    latent, softmax_scale = None, shapes[0].key_dim ** -0.5
    if shapes[0].latent:
        latent = Latent(config.q_lora_rank, config.qk_nope_head_dim, config.v_head_dim)
        softmax_scale = (latent.nope_dim + shapes[0].key_dim) ** -0.5 * rope.yarn_gain(rope.mscale_all_dim) ** 2
    experts, first, every = _experts(config), config.first_k_dense_replace, config.moe_layer_freq
    return Architecture(
        family=family,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=tuple(
            Layer(shape, experts if index >= first and index % every == 0 else None)
            for index, shape in enumerate(shapes)
        ),
        latent=latent,
        rope=rope,
        softmax_scale=softmax_scale,
        norm_eps=config.rms_norm_eps,
        max_length=_max_length(config),
        tied_embeddings=config.tie_word_embeddings,
        qkv_bias=config.attention_bias or family == "qwen2",
        output_bias=config.attention_bias and family != "qwen2",
        mlp_bias=config.mlp_bias,
        head_norms=family == "qwen3",
        dtype=config.dtype or "float32",
        weight_format=_weight_format(config.quantization_config),
    )


def _refuse(reason: str) -> NoReturn:
    raise OctavoError(f"config.json: {reason}.") from None


def _rope(config: ModelConfig) -> RopeSpec:
    given = {
        "rope_theta": config.rope_theta,
        "original_max_position_embeddings": config.max_position_embeddings,
        "partial_rotary_factor": config.partial_rotary_factor,
        **(config.rope_parameters or {}),
        **(config.rope_scaling or {}),
        "adjacent": config.model_type.startswith("deepseek") and config.rope_interleave,
    }
    if any(isinstance(value, dict) for value in given.values()):
        _refuse("RoPE settings that differ by layer type are not supported")
    if config.rope_scaling and "rope_type" not in config.rope_scaling:
        given["rope_type"] = config.rope_scaling.get("type")
    return RopeSpec.model_validate({key: value for key, value in given.items() if value is not None})


def _attention_shapes(config: ModelConfig) -> list[AttentionShape]:
    layers, heads = config.num_hidden_layers, config.num_attention_heads
    if config.model_type.startswith("deepseek"):
        return [AttentionShape(heads, 1, config.qk_rope_head_dim, config.kv_lora_rank, Retention(), True)] * layers

    kv_heads = config.num_key_value_heads or heads
    kv_heads = kv_heads if isinstance(kv_heads, list) else [kv_heads] * layers
    if len(kv_heads) != layers or any(heads % count for count in kv_heads):
        _refuse(f"num_key_value_heads must divide the {heads} heads, once or for each of the {layers} layers")
    head_dim = config.head_dim or config.hidden_size // heads
    if head_dim % 2 or not head_dim:
        _refuse(f"RoPE needs an even head_dim, not {head_dim}")

    window = config.sliding_window
    if config.model_type.startswith("qwen") and not config.use_sliding_window:
        window = None
    if config.layer_types is not None:
        sliding = [kind == "sliding_attention" for kind in config.layer_types]
        if len(sliding) != layers or (any(sliding) and window is None):
            _refuse(f"layer_types needs {layers} entries, and a sliding_window if any of them slides")
    else:
        sliding = [config.model_type != "llama" and layer >= config.max_window_layers for layer in range(layers)]
    # A window as long as the context hides nothing, and full attention can share prefix reads.
    rule = Retention(recent=window) if window and window < _max_length(config) else Retention()
    return [
        AttentionShape(heads, count, head_dim, head_dim, rule if slides else Retention())
        for count, slides in zip(kv_heads, sliding, strict=True)
    ]


def _max_length(config: ModelConfig) -> int:
    length = max(config.max_position_embeddings, _rope(config).scaled_length)
    # Past its trained length, Qwen2.5-1M needs an attention of its own.
    return (config.dual_chunk_attention_config or {}).get("original_max_position_embeddings", length)


def _experts(config: ModelConfig) -> Experts | None:
    mixtral = config.model_type == "mixtral"
    count, top_k = config.n_routed_experts, config.num_experts_per_tok
    if count is None or not (mixtral or config.model_type.startswith("deepseek")):
        return None
    size = config.intermediate_size if mixtral else config.moe_intermediate_size
    if top_k is None or size is None:
        _refuse("experts need num_experts_per_tok and moe_intermediate_size")
    grouped, biased = config.topk_method != "greedy", config.topk_method == "noaux_tc"
    groups, top_groups = (config.n_group or 1, config.topk_group or 1) if grouped else (1, 1)
    if count % groups or top_groups > groups or top_k > count // groups * top_groups:
        _refuse(f"cannot pick {top_k} of {count} experts from {top_groups} of {groups} equal groups")
    renormalize = config.norm_topk_prob and (top_k > 1 or mixtral)
    # DeepSeek-V2 renormalizes or scales, never both.
    scale = 1.0 if renormalize and config.model_type == "deepseek_v2" else config.routed_scaling_factor
    return Experts(
        routing=Routing(count, top_k, config.scoring_func, groups, top_groups, 2 if biased else 1, renormalize, scale),
        size=size,
        shared_size=size * (config.n_shared_experts or 0),
        selection_bias=biased,
        module="block_sparse_moe" if mixtral else "mlp",
        projections=("w1", "w3", "w2") if mixtral else ("gate_proj", "up_proj", "down_proj"),
    )


def _weight_format(quantization: Mapping[str, Any] | None) -> WeightFormat:
    if not quantization:
        return "plain"
    method = quantization.get("quant_method")
    found, blocks = repr(method), None
    if method == "fp8":
        found = f"fp8 {quantization.get('fmt', 'e4m3')}"
        blocks = [quantization.get("weight_block_size")] if found == "fp8 e4m3" else None
    elif method == "compressed-tensors":
        rules = [group.get("weights") or {} for group in quantization.get("config_groups", {}).values()]
        kinds = {f"{rule.get('type')}{rule.get('num_bits')} by {rule.get('strategy')}" for rule in rules}
        found = f"compressed-tensors {', '.join(sorted(kinds))}"
        if (sparsity := (quantization.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            found = f"compressed-tensors {sparsity}"
        elif kinds and kinds <= {"float8 by tensor", "float8 by channel", "float8 by block"}:
            blocks = [rule.get("block_structure") for rule in rules]
    if blocks is None or any(block not in (None, [128, 128]) for block in blocks):
        _refuse(
            f"the weight quantization {found}{f' in blocks of {blocks[0]}' if blocks else ''} is not supported. "
            "Octavo loads unquantized weights, and FP8 (e4m3) scaled by tensor, channel or 128x128 block"
        )
    return "fp8_block" if any(blocks) else "fp8"
