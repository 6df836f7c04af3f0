"""Reads each family's config.json into an Architecture, and refuses what Octavo would compute wrongly."""

from collections.abc import Collection, Mapping
from typing import Any

from .architecture import Architecture, Experts, Latent, Layer
from .layout import AttentionShape
from .model_config import EXPERT_COUNT_KEYS, FAMILIES, WINDOW_KEYS, ModelConfig, read_config, refuse
from .quantization import weight_format
from .retention import Retention
from .rope import read_rope
from .routing import Routing


def read_architecture(raw: Mapping[str, Any]) -> Architecture:
    config = read_config(raw)
    family, rope = config.model_type, read_rope(config)
    # Past its trained length, Qwen2.5-1M needs an attention of its own.
    trained = (config.dual_chunk_attention_config or {}).get("original_max_position_embeddings")
    max_length = trained or max(config.max_position_embeddings, rope.scaled_length)

    shapes = _attention_shapes(config, _windows(config, max_length))
    latent, softmax_scale = None, shapes[0].key_dim ** -0.5
    if shapes[0].latent:
        latent = Latent(config.q_lora_rank, config.qk_nope_head_dim, config.v_head_dim)
        softmax_scale = (latent.nope_dim + shapes[0].key_dim) ** -0.5 * rope.latent_softmax_gain
    experts, first = _experts(config), 0 if family == "mixtral" else config.first_k_dense_replace
    return Architecture(
        family=family,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=tuple(Layer(shape, experts if index >= first else None) for index, shape in enumerate(shapes)),
        latent=latent,
        rope=rope,
        softmax_scale=softmax_scale,
        norm_eps=config.rms_norm_eps,
        max_length=max_length,
        tied_embeddings=config.tie_word_embeddings,
        qkv_bias=config.attention_bias or family == "qwen2",
        output_bias=config.attention_bias and family != "qwen2",
        mlp_bias=config.mlp_bias,
        head_norms=family == "qwen3",
        dtype=config.dtype or config.torch_dtype or "float32",
        weight_format=weight_format(config),
    )


def _attention_shapes(config: ModelConfig, windows: list[int | None]) -> list[AttentionShape]:
    layers, heads = config.num_hidden_layers, config.num_attention_heads
    if config.model_type.startswith("deepseek"):
        return [AttentionShape(heads, 1, config.qk_rope_head_dim, config.kv_lora_rank, Retention(), True)] * layers

    kv_heads = config.num_key_value_heads or heads
    kv_heads = kv_heads if isinstance(kv_heads, list) else [kv_heads] * layers
    if len(kv_heads) != layers or any(heads % count for count in kv_heads):
        refuse(f"num_key_value_heads must divide the {heads} heads, once or for each of the {layers} layers")
    head_dim = config.head_dim or config.hidden_size // heads
    if head_dim % 2 or not head_dim:
        refuse(f"RoPE needs an even head_dim, not {head_dim}")
    return [
        AttentionShape(heads, count, head_dim, head_dim, Retention(recent=window) if window else Retention())
        for count, window in zip(kv_heads, windows, strict=True)
    ]


def _windows(config: ModelConfig, max_length: int) -> list[int | None]:
    """Of each layer. A key that the family does not read may be there only if reading it would change nothing."""
    layers = config.num_hidden_layers

    def reading(keys: Collection[str]) -> list[int | None]:
        window = config.sliding_window if "sliding_window" in keys else None
        if "use_sliding_window" in keys and not config.use_sliding_window:
            window = None
        first = config.max_window_layers if "max_window_layers" in keys else 0
        sliding = [layer >= first for layer in range(layers)]
        if "layer_types" in keys and config.layer_types is not None:
            sliding = [kind == "sliding_attention" for kind in config.layer_types]
            if len(sliding) != layers or (any(sliding) and window is None):
                refuse(
                    f"layer_types needs {layers} entries (num_hidden_layers). If any slides, it needs a "
                    "sliding_window that use_sliding_window does not turn off"
                )
        # A window as long as the context hides nothing, and full attention can share prefix reads.
        return [window if slides and window and window < max_length else None for slides in sliding]

    own = FAMILIES[config.model_type].window_keys
    if (windows := reading(own)) != reading(WINDOW_KEYS):
        foreign = [key for key in WINDOW_KEYS if key not in own and key in config.model_fields_set]
        refuse(
            f"{config.model_type} has no {' or '.join(foreign)}, which here would change what its layers attend to. "
            "Remove what is left over from another model, or give the model_type that it was written for"
        )
    return windows


def _experts(config: ModelConfig) -> Experts | None:
    mixtral = config.model_type == "mixtral"
    count, top_k = config.n_routed_experts, config.num_experts_per_tok
    if count is None:
        return None
    size = config.intermediate_size if mixtral else config.moe_intermediate_size
    if top_k is None or size is None:
        refuse("experts need num_experts_per_tok and moe_intermediate_size")
    grouped, biased = config.topk_method != "greedy", config.topk_method == "noaux_tc"
    groups, top_groups = (config.n_group or 1, config.topk_group or 1) if grouped else (1, 1)
    counted = 2 if biased else 1  # of a group's experts, in its score
    if count % groups or top_groups > groups or top_k > count // groups * top_groups or count // groups < counted:
        refuse(
            f"cannot pick {top_k} (num_experts_per_tok) of {count} experts ({' or '.join(EXPERT_COUNT_KEYS)}) "
            f"from {top_groups} (topk_group) of {groups} (n_group) equal groups"
        )
    renormalize = config.norm_topk_prob
    if renormalize and top_k == 1 and not mixtral:
        refuse("with num_experts_per_tok = 1, transformers applies norm_topk_prob and DeepSeek's own code does not")
    return Experts(
        routing=Routing(
            count, top_k, config.scoring_func, groups, top_groups, counted, renormalize, config.routed_scaling_factor
        ),
        size=size,
        shared_size=size * (config.n_shared_experts or 0),
        selection_bias=biased,
        module="block_sparse_moe" if mixtral else "mlp",
        projections=("w1", "w3", "w2") if mixtral else ("gate_proj", "up_proj", "down_proj"),
    )
