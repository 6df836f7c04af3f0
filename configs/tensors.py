"""Every tensor that a checkpoint must hold, and the slice of it that each rank reads."""

import math
from dataclasses import replace
from typing import NamedTuple

from .architecture import Architecture, Experts
from .errors import OctavoError
from .layout import AttentionShape

FP8_BLOCK = 128
EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Shard(NamedTuple):
    rank: int = 0
    ranks: int = 1

    def span(self, size: int, grain: int = 1) -> range:
        """This rank's part of a dimension, in whole grains. With fewer grains than ranks, ranks share one."""
        grains = -(-size // grain)
        first = grains * self.rank // self.ranks
        last = max(first + 1, grains * (self.rank + 1) // self.ranks)
        return range(first * grain, min(size, last * grain))

    def attention(self, shape: AttentionShape) -> AttentionShape:
        return replace(shape, heads=len(self.span(shape.heads)), kv_heads=len(self.span(shape.kv_heads)))


WHOLE = Shard()


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    axis: int | None = None  # the dimension that ranks divide
    grain: int = 1
    quantized: bool = False  # stays 8-bit on a GPU, in an FP8 checkpoint

    def spans(self, shard: Shard) -> tuple[range, ...]:
        return tuple(
            shard.span(size, self.grain) if axis == self.axis else range(size) for axis, size in enumerate(self.shape)
        )


def tensor_specs(model: Architecture) -> dict[str, TensorSpec]:
    """By published name. FP8 scales are not listed."""
    hidden, specs = model.hidden_size, dict[str, TensorSpec]()

    def linear(name: str, rows: int, columns: int, axis: int | None, grain: int = 1, bias: bool = False) -> None:
        # kv_b_proj is absorbed into per-head products, which need it unquantized.
        quantized = model.weight_format != "plain" and not name.endswith("kv_b_proj")
        specs[f"{name}.weight"] = TensorSpec((rows, columns), axis, grain, quantized)
        if bias:
            specs[f"{name}.bias"] = TensorSpec((rows,), 0 if axis == 0 else None, grain)

    def norm(name: str, size: int) -> None:
        specs[f"{name}.weight"] = TensorSpec((size,))

    def mlp(name: str, size: int, projections: tuple[str, str, str], bias: bool) -> None:
        gate, up, down = projections
        grain = _mlp_grain(model, size)
        linear(f"{name}.{gate}", size, hidden, 0, grain, bias)
        linear(f"{name}.{up}", size, hidden, 0, grain, bias)
        linear(f"{name}.{down}", hidden, size, 1, grain, bias)

    def mixture(name: str, experts: Experts) -> None:
        specs[f"{name}.gate.weight"] = TensorSpec((experts.routing.experts, hidden))
        if experts.selection_bias:
            specs[f"{name}.gate.e_score_correction_bias"] = TensorSpec((experts.routing.experts,))
        for expert in range(experts.routing.experts):
            mlp(f"{name}.experts.{expert}", experts.size, experts.projections, False)
        if experts.shared_size:
            mlp(f"{name}.shared_experts", experts.shared_size, MLP_PROJECTIONS, model.mlp_bias)

    def attention(name: str, shape: AttentionShape) -> None:
        heads, value_dim, bias = shape.heads, shape.value_dim, model.qkv_bias
        if latent := model.latent:
            query_dim, value_dim = latent.nope_dim + shape.key_dim, latent.value_dim
            if latent.query_rank:
                linear(f"{name}.q_a_proj", latent.query_rank, hidden, None, bias=bias)
                norm(f"{name}.q_a_layernorm", latent.query_rank)
                linear(f"{name}.q_b_proj", heads * query_dim, latent.query_rank, 0, query_dim)
            else:
                linear(f"{name}.q_proj", heads * query_dim, hidden, 0, query_dim)
            linear(f"{name}.kv_a_proj_with_mqa", shape.value_dim + shape.key_dim, hidden, None, bias=bias)
            norm(f"{name}.kv_a_layernorm", shape.value_dim)
            expanded = latent.nope_dim + value_dim
            linear(f"{name}.kv_b_proj", heads * expanded, shape.value_dim, 0, expanded)
        else:
            for part, count in (("q", heads), ("k", shape.kv_heads), ("v", shape.kv_heads)):
                linear(f"{name}.{part}_proj", count * value_dim, hidden, 0, value_dim, bias)
            if model.head_norms:
                norm(f"{name}.q_norm", shape.key_dim)
                norm(f"{name}.k_norm", shape.key_dim)
        linear(f"{name}.o_proj", hidden, heads * value_dim, 1, value_dim, model.output_bias)

    specs[f"{EMBEDDING}.weight"] = TensorSpec((model.vocab_size, hidden), 0)
    for index, layer in enumerate(model.layers):
        name = f"model.layers.{index}"
        norm(f"{name}.input_layernorm", hidden)
        attention(f"{name}.self_attn", layer.attention)
        norm(f"{name}.post_attention_layernorm", hidden)
        if layer.experts:
            mixture(f"{name}.{layer.experts.module}", layer.experts)
        else:
            mlp(f"{name}.mlp", model.mlp_size, MLP_PROJECTIONS, model.mlp_bias)
    norm("model.norm", hidden)
    if not model.tied_embeddings:
        specs[f"{HEAD}.weight"] = specs[f"{EMBEDDING}.weight"]
    return specs


def weight_bytes(model: Architecture, itemsize: int, shard: Shard = WHOLE, keep_fp8: bool = True) -> int:
    """What one rank holds. A CPU does not keep FP8."""
    per_fp8_value = 1 + 4 / FP8_BLOCK if model.weight_format == "fp8_block" else 1
    return int(
        sum(
            math.prod(map(len, spec.spans(shard))) * (per_fp8_value if spec.quantized and keep_fp8 else itemsize)
            for spec in tensor_specs(model).values()
        )
    )


def rank_counts(model: Architecture) -> list[int]:
    """The tensor-parallel sizes that divide the model."""
    heads = model.layers[0].attention.heads
    sizes = {model.mlp_size if layer.experts is None else layer.experts.size for layer in model.layers}
    most = min(-(-size // _mlp_grain(model, size)) for size in sizes)
    value_dim = model.latent.value_dim if model.latent else model.layers[0].attention.value_dim

    def divides(ranks: int) -> bool:
        splits_a_block = model.weight_format == "fp8_block" and ranks > 1 and heads // ranks * value_dim % FP8_BLOCK
        kv_heads = (shape.kv_heads for shape in model.attention_shapes)
        return not (heads % ranks or splits_a_block or any(count % ranks and ranks % count for count in kv_heads))

    return [ranks for ranks in range(1, min(heads, most) + 1) if divides(ranks)]


def check_rank_count(model: Architecture, ranks: int) -> None:
    if ranks not in (counts := rank_counts(model)):
        shape = model.layers[0].attention
        raise OctavoError(
            f"--tensor-parallel-size {ranks} does not divide this model's {shape.heads} heads and "
            f"{shape.kv_heads} KV heads. These sizes do: {', '.join(map(str, counts))}."
        )


def _mlp_grain(model: Architecture, size: int) -> int:
    return FP8_BLOCK if model.weight_format == "fp8_block" else math.gcd(size, 16)
