"""A model as plain data: what each layer is made of, whatever its family."""

from dataclasses import dataclass
from typing import Literal

from .layout import AttentionShape
from .rope import RopeSpec
from .routing import Routing

WeightFormat = Literal["plain", "fp8", "fp8_block"]


@dataclass(frozen=True)
class Latent:
    """The sizes of MLA that the cache does not see."""

    query_rank: int | None
    nope_dim: int
    value_dim: int


@dataclass(frozen=True)
class Experts:
    routing: Routing
    size: int
    shared_size: int  # 0 if there are no shared experts
    selection_bias: bool
    module: str  # the published names
    projections: tuple[str, str, str]  # gate, up, down


@dataclass(frozen=True)
class Layer:
    attention: AttentionShape
    experts: Experts | None  # None for a dense MLP


@dataclass(frozen=True)
class Architecture:
    family: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: tuple[Layer, ...]
    latent: Latent | None
    rope: RopeSpec
    softmax_scale: float
    norm_eps: float
    max_length: int
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool  # q and k are normed by head before RoPE
    dtype: str
    weight_format: WeightFormat

    @property
    def attention_shapes(self) -> list[AttentionShape]:
        return [layer.attention for layer in self.layers]
