"""The CPU backend, in plain torch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...configs.layout import AttentionShape, CacheLayout, LayerSlice
from ...configs.retention import PAGE_TOKENS
from ...configs.routing import Routing
from ..backend import NO_TOKEN, Batch, Draws, Matrix, Rope, Rows

EIGHT_BITS = {"int8": (torch.int8, 127.0), "fp8": (torch.float8_e4m3fn, 448.0)}


class Weight(NamedTuple):
    values: Tensor
    bias: Tensor | None
    gated: bool


class LayerCache(NamedTuple):
    shape: AttentionShape
    page_table: Tensor
    parts: list[Tensor]  # keys, values, and their scales if any: [pages, PAGE_TOKENS, kv_heads, bytes]


def rotate(x: Tensor, angles: Tensor, adjacent: bool) -> Tensor:
    cos, sin = angles[:, None].chunk(2, -1)
    a, b = (x[..., 0::2], x[..., 1::2]) if adjacent else x.chunk(2, -1)
    pair = (a * cos - b * sin, b * cos + a * sin)
    return torch.stack(pair, -1).flatten(-2) if adjacent else torch.cat(pair, -1)


def hadamard(x: Tensor) -> Tensor:
    matrix = torch.ones(1, 1)
    while x.shape[-1] % (2 * len(matrix)) == 0:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, matrix)
    return (x.unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2)


def mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


class CpuBackend:
    min_shared_reads = 256

    def __init__(self, device: torch.device, dtype: torch.dtype, layout: CacheLayout) -> None:
        self.dtype = dtype
        self.stored, self.largest = EIGHT_BITS.get(layout.format, (dtype, None))

    def pack(self, matrix: Matrix, gated: bool = False) -> Weight:
        return Weight(matrix.dequantized(self.dtype), matrix.bias, gated)

    def embed(self, tokens: Tensor, table: Weight) -> Tensor:
        return table.values[tokens]

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        y = functional.linear(x, weight.values, weight.bias)
        if weight.gated:
            gate, up = y.chunk(2, -1)
            return functional.silu(gate) * up
        return y

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        bias = None if weight.bias is None else weight.bias.float()
        return functional.linear(x.float(), weight.values.float(), bias)

    def norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        if residual is not None:
            x = residual.add_(x)
        return functional.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
        grouped = (scores if bias is None else scores + bias).unflatten(-1, (routing.groups, -1))
        best = grouped.topk(routing.group_best).values.sum(-1).topk(routing.top_groups).indices
        closed = torch.ones(grouped.shape[:2], dtype=torch.bool).scatter_(1, best, False)
        picks = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1).topk(routing.top_k).indices
        weights = scores.gather(1, picks)
        if routing.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return picks.int(), weights * routing.scale

    def experts(self, x: Tensor, picks: Tensor, weights: Tensor, gate_up: Weight, down: Weight) -> Tensor:
        out = torch.zeros(x.shape)
        for expert in picks.unique().tolist():
            tokens, places = torch.where(picks == expert)
            hidden = self.linear(x[tokens], Weight(gate_up.values[expert], None, True))
            out.index_add_(0, tokens, (hidden @ down.values[expert].T) * weights[tokens, places, None])
        return out.to(x.dtype)

    def open_cache(self, layer: LayerSlice, arena: Tensor, page_table: Tensor) -> LayerCache:
        shape, start, parts = layer.shape, layer.offset, []
        sizes = [shape.key_dim * self.stored.itemsize, shape.value_dim * self.stored.itemsize]
        for size in sizes + [4, 4] * bool(self.largest):
            end = start + PAGE_TOKENS * shape.kv_heads * size
            parts.append(arena[:, start:end].unflatten(1, (PAGE_TOKENS, shape.kv_heads, size)))
            start = end
        return LayerCache(shape, page_table, parts)

    def plan(self, rows: Rows) -> dict[str, np.ndarray]:
        table = np.zeros((rows.bucket.rows if rows.bucket else len(rows.slots), 3), np.int32)
        table[: len(rows.slots)] = np.stack([rows.slots, rows.counts, rows.lengths], 1)
        return {"rows": table}

    def write_kv(
        self, q: Tensor, k: Tensor, v: Tensor, rope: Rope, cache: LayerCache, batch: Batch
    ) -> Tensor:
        q, k = (rotate(x.float(), rope.table[batch.positions], rope.adjacent) for x in (q, k))
        parts = [k, v.float()]
        if self.largest:
            q, parts[0] = hadamard(q), hadamard(k)
            scales = [(x.abs().amax(-1, keepdim=True) / self.largest).clamp_min(1e-30) for x in parts]
            parts = [x / scale for x, scale in zip(parts, scales, strict=True)]
            parts = [(x.round() if self.stored == torch.int8 else x).to(self.stored) for x in parts] + scales
        else:
            parts = [x.to(self.stored) for x in parts]
        real = batch.slots >= 0
        positions = batch.positions[real]
        pages = cache.page_table[batch.slots[real], positions // PAGE_TOKENS]
        for target, part in zip(cache.parts, parts, strict=True):
            target[pages, positions % PAGE_TOKENS] = part[real].contiguous().view(torch.uint8)
        return q.to(self.dtype)

    def _gather(self, cache: LayerCache, slot: int, positions: Tensor) -> list[Tensor]:
        pages = cache.page_table[slot, positions // PAGE_TOKENS]
        parts = [part[pages, positions % PAGE_TOKENS] for part in cache.parts]
        exact = [part.view(self.stored).float() for part in parts[:2]]
        if self.largest:
            return [x * scale.view(torch.float32) for x, scale in zip(exact, parts[2:], strict=True)]
        return exact

    def attend(
        self, q: Tensor, cache: LayerCache, batch: Batch, scale: float, q_latent: Tensor | None = None
    ) -> Tensor:
        shape, first = cache.shape, 0
        sink, recent = shape.retention
        out = q.new_zeros(len(q), shape.heads, shape.value_dim)
        if q_latent is not None:
            q = torch.cat([q, q_latent], -1)
        for slot, count, length in batch.work["rows"].tolist():
            if count == 0:
                continue
            j, i = torch.arange(length), torch.arange(length - count, length)[:, None]
            j = j[(j < sink) | (j > length - count - recent)]
            k, v = self._gather(cache, slot, j)
            if q_latent is not None:
                k = torch.cat([k, v], -1)
            out[first : first + count] = functional.scaled_dot_product_attention(
                *(x.transpose(0, 1)[None] for x in (q[first : first + count].float(), k, v)),
                attn_mask=(j <= i) & ((j < sink) | (j > i - recent)),
                scale=scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
            first += count
        return out

    def read_kv(self, cache: LayerCache, slot: int, start: int, end: int) -> tuple[Tensor, Tensor]:
        k, v = self._gather(cache, slot, torch.arange(start, end))
        return k.to(self.dtype), v.to(self.dtype)

    def attend_dense(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, offset: int, out: Tensor, lse: Tensor
    ) -> None:
        scores = torch.einsum("ihd,jhd->ihj", q.float(), k.float()) * scale
        scores.masked_fill_(torch.arange(len(k)) > torch.arange(len(q))[:, None, None] + offset, -torch.inf)
        total = torch.logaddexp(lse, scores.logsumexp(-1))
        base = total.clamp_min(-1e30)[..., None]
        out.mul_((lse[..., None] - base).exp())
        out.add_(torch.einsum("ihj,jhd->ihd", (scores - base).exp(), v.float()))
        lse.copy_(total)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        tokens = logits.argmax(-1).int()
        for row in draws.temperature.nonzero().flatten().tolist():
            x = (logits[row].double() - logits[row].max()) / draws.temperature[row]
            ranked = x.sort(descending=True).values
            if draws.top_k[row] > 0:
                ranked = ranked[ranked >= ranked[: draws.top_k[row]][-1]]
            mass = ranked.softmax(0)
            floor = (
                ranked[max(int((mass.cumsum(0) - mass < draws.top_p[row]).sum()) - 1, 0)] if len(mass) else 0
            )
            low, high = (key[row].numpy().view(np.uint32) for key in (draws.key_low, draws.key_high))
            u = ((mix(mix(np.arange(len(x), dtype=np.uint32) ^ low) + high) >> 9) + 0.5) / 2**23
            kept = (x >= floor) & (x.exp() >= draws.min_p[row])
            tokens[row] = (x - torch.from_numpy(u).log().neg().log()).where(kept, -torch.inf).argmax()
        return tokens.where(logits.amax(-1).isfinite(), NO_TOKEN)
