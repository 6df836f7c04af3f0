"""Grouped-query attention (MHA and MQA are its ends), and multi-head latent attention."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..configs.architecture import Architecture, Latent
from ..configs.layout import AttentionShape
from ..kernels.backend import Batch, Cache, Matrix, Rope
from ..kernels.hadamard import hadamard
from .expansion import ExpandedRow
from .loader import Loader

LATENT_NORM_EPS = 1e-6  # DeepSeek's inner norms ignore rms_norm_eps
EXPANDED_KEYS = 2048  # expanded at a time, which bounds the memory whatever the context


class Context(NamedTuple):
    """What every layer's attention needs in one step."""

    batch: Batch
    rope: Rope
    expanded: Sequence[ExpandedRow]  # the last rows, which `batch.work` leaves out


class GroupedAttention:
    def __init__(self, loader: Loader, name: str, model: Architecture, shape: AttentionShape) -> None:
        self.backend, self.scale, self.eps = loader.backend, model.softmax_scale, model.norm_eps
        self.head_dim, self.head_counts = shape.key_dim, [shape.heads, shape.kv_heads, shape.kv_heads]
        self.qkv = loader.linear(f"{name}.q_proj", f"{name}.k_proj", f"{name}.v_proj")
        self.output = loader.linear(f"{name}.o_proj")
        self.head_norms = [loader.tensor(f"{name}.{part}_norm.weight") for part in "qk" if model.head_norms]

    def __call__(self, x: Tensor, cache: Cache, context: Context) -> Tensor:
        backend, tokens = self.backend, x.shape[0]
        qkv = backend.linear(x, self.qkv).view(tokens, -1, self.head_dim)
        q, k, v = qkv.split_with_sizes(self.head_counts, 1)
        if self.head_norms:
            q, k = backend.norm(q, self.head_norms[0], self.eps), backend.norm(k, self.head_norms[1], self.eps)
        q = backend.write_kv(q, k, v, context.rope, cache, context.batch)
        return backend.linear(backend.attend(q, cache, context.batch, self.scale).view(tokens, -1), self.output)


class LatentAttention:
    """Caches a token's latent and rotary key. Each head's key and value are linear in that latent."""

    def __init__(
        self, loader: Loader, name: str, model: Architecture, shape: AttentionShape, latent: Latent, rotate: bool
    ) -> None:
        self.backend, self.scale, self.shape, self.latent = loader.backend, model.softmax_scale, shape, latent
        query = "q_a_proj" if latent.query_rank else "q_proj"
        self.down = loader.linear(f"{name}.{query}", f"{name}.kv_a_proj_with_mqa")
        query_size = latent.query_rank or shape.heads * (latent.nope_dim + shape.key_dim)
        self.down_sizes = [query_size, shape.value_dim, shape.key_dim]
        if latent.query_rank:
            self.query_norm = loader.tensor(f"{name}.q_a_layernorm.weight")
            self.query_up = loader.linear(f"{name}.q_b_proj")
        self.latent_norm = loader.tensor(f"{name}.kv_a_layernorm.weight")
        self.output = loader.linear(f"{name}.o_proj")

        up = loader.tensor(f"{name}.kv_b_proj.weight", torch.float32)
        self.rotation = None
        if rotate:  # spreads the latent's outliers before it is quantized; `up` undoes it
            rotation = hadamard(shape.value_dim).to(loader.device)
            self.rotation = self.backend.pack(Matrix(rotation.to(loader.dtype)))
            up = up @ rotation.T
        up = up.to(loader.dtype)  # [heads * (nope_dim + value_dim), rank]
        key_up, value_up = up.unflatten(0, (shape.heads, -1)).split([latent.nope_dim, latent.value_dim], 1)
        self.up, self.key_up, self.value_up = (self.backend.pack(Matrix(x)) for x in (up, key_up.mT, value_up))

    def __call__(self, x: Tensor, cache: Cache, context: Context) -> Tensor:
        backend, tokens = self.backend, x.shape[0]
        q, latents, rotary_keys = backend.linear(x, self.down).split_with_sizes(self.down_sizes, 1)
        if self.latent.query_rank:
            q = backend.linear(backend.norm(q, self.query_norm, LATENT_NORM_EPS), self.query_up)
        q = q.view(tokens, self.shape.heads, -1)
        q_nope, q_rotary = q.split_with_sizes([self.latent.nope_dim, self.shape.key_dim], 2)
        latents = backend.norm(latents, self.latent_norm, LATENT_NORM_EPS)
        if self.rotation is not None:
            latents = backend.linear(latents, self.rotation)
        q_rotary = backend.write_kv(
            q_rotary, rotary_keys[:, None], latents[:, None], context.rope, cache, context.batch
        )

        parts = []
        if absorbed := context.expanded[0].first_token if context.expanded else tokens:
            q_latent = backend.linear(q_nope[:absorbed], self.key_up)
            mixed = backend.attend(q_rotary[:absorbed], cache, context.batch, self.scale, q_latent)
            parts.append(backend.linear(mixed, self.value_up))
        for row in context.expanded:
            span = slice(row.first_token, row.first_token + row.tokens)
            parts.append(self._attend_expanded(torch.cat([q_nope[span], q_rotary[span]], 2), cache, row).to(x.dtype))
        out = torch.cat(parts) if len(parts) > 1 else parts[0]
        return backend.linear(out.view(tokens, -1), self.output)

    def _attend_expanded(self, q: Tensor, cache: Cache, row: ExpandedRow) -> Tensor:
        heads, nope_dim = self.shape.heads, self.latent.nope_dim
        out = q.new_zeros(row.tokens, heads, self.latent.value_dim, dtype=torch.float32)
        lse = out.new_full((row.tokens, heads), -torch.inf)
        for start in range(0, row.length, EXPANDED_KEYS):
            rotary_keys, latents = self.backend.read_kv(cache, row.slot, start, min(start + EXPANDED_KEYS, row.length))
            expanded = self.backend.linear(latents[:, 0], self.up).unflatten(1, (heads, -1))
            keys = torch.cat([expanded[..., :nope_dim], rotary_keys.expand(-1, heads, -1)], 2)
            offset = row.length - row.tokens - start
            self.backend.attend_dense(q, keys, expanded[..., nope_dim:], self.scale, offset, out, lse)
        return out
