"""One decoder for every family, assembled from the description of each layer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..configs.architecture import Architecture
from ..configs.layout import CacheLayout
from ..configs.tensors import EMBEDDING, HEAD
from ..kernels.backend import Batch, Cache
from .attention import Context, GroupedAttention, LatentAttention
from .expansion import ExpandedRow, ExpansionRule
from .loader import Loader
from .mlp import Mixture, Mlp
from .rope import build_rope


class Block(NamedTuple):
    attention_norm: Tensor
    attention: GroupedAttention | LatentAttention
    mlp_norm: Tensor
    mlp: Mlp | Mixture


class Decoder:
    """Each rank holds a slice of the heads, of every MLP and of the vocabulary, and the whole hidden state."""

    def __init__(self, model: Architecture, layout: CacheLayout, loader: Loader, max_length: int) -> None:
        self.backend, self.shard, self.eps = loader.backend, loader.shard, model.norm_eps
        self.vocab_size, self.vocabulary = model.vocab_size, loader.shard.span(model.vocab_size)
        self.expansion = ExpansionRule.find(model, layout, self.backend.min_expanded_triples)
        self.rope = build_rope(model.rope, model.layers[0].attention.key_dim, max_length, loader.device)
        self.embedding = loader.linear(EMBEDDING)
        self.blocks = [_block(model, layout, loader, index) for index in range(len(model.layers))]
        self.norm = loader.tensor("model.norm.weight")
        self.head = loader.linear(HEAD) if loader.has(f"{HEAD}.weight") else self.embedding

    def __call__(
        self, tokens: Tensor, batch: Batch, caches: Sequence[Cache], expanded: Sequence[ExpandedRow], keep: Tensor
    ) -> Tensor:
        """The final hidden state of the tokens that `keep` lists."""
        norm, eps, context = self.backend.norm, self.eps, Context(batch, self.rope, expanded)
        residual, x, slots = self._embed(tokens), None, batch.slots
        for block, cache in zip(self.blocks, caches, strict=True):
            x = norm(residual, block.attention_norm, eps) if x is None else norm(x, block.attention_norm, eps, residual)
            x = self._sum_ranks(block.attention(x, cache, context))
            if block is self.blocks[-1]:  # the other tokens have written all their KV
                x, residual, slots = (each.index_select(0, keep) for each in (x, residual, slots))
            x = self._sum_ranks(block.mlp(norm(x, block.mlp_norm, eps, residual), slots))
        assert x is not None
        return norm(x, self.norm, eps, residual)

    def logits(self, hidden: Tensor) -> Tensor:
        """fp32 [tokens, vocabulary], on every rank."""
        own = self.backend.logits(hidden, self.head)
        if self.shard.ranks == 1:
            return own
        sizes = [len(self.shard._replace(rank=rank).span(self.vocab_size)) for rank in range(self.shard.ranks)]
        padded = own.new_empty(len(sizes), len(own), max(sizes))
        dist.all_gather(list(padded), torch.nn.functional.pad(own, (0, max(sizes) - own.shape[1])))
        return torch.cat([part[:, :size] for part, size in zip(padded, sizes, strict=True)], 1)

    def _embed(self, tokens: Tensor) -> Tensor:
        if self.shard.ranks == 1:
            return self.backend.embed(tokens, self.embedding)
        rows = tokens - self.vocabulary.start
        own = rows.clamp(0, len(self.vocabulary) - 1)
        return self._sum_ranks(self.backend.embed(own, self.embedding).masked_fill_((own != rows)[:, None], 0))

    def _sum_ranks(self, x: Tensor) -> Tensor:
        if self.shard.ranks > 1:
            dist.all_reduce(x)
        return x


def _block(model: Architecture, layout: CacheLayout, loader: Loader, index: int) -> Block:
    name, shape, experts = f"model.layers.{index}", layout.layers[index].shape, model.layers[index].experts
    if model.latent:
        attention = LatentAttention(loader, f"{name}.self_attn", model, shape, model.latent, layout.format != "auto")
    else:
        attention = GroupedAttention(loader, f"{name}.self_attn", model, shape)
    return Block(
        attention_norm=loader.tensor(f"{name}.input_layernorm.weight"),
        attention=attention,
        mlp_norm=loader.tensor(f"{name}.post_attention_layernorm.weight"),
        mlp=Mixture(loader, f"{name}.{experts.module}", experts) if experts else Mlp(loader, f"{name}.mlp"),
    )
