"""The CPU backend: allocates each operation's result and launches its kernels."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...configs.layout import AttentionShape, CacheLayout, LayerSlice
from ...configs.retention import PAGE_TOKENS, Retention, pages_for
from ...configs.routing import Routing
from ...configs.settings import CacheFormat
from ..backend import Batch, Draws, ExactParts, Matrix, Region, Rope, Rows
from . import attention, layers, linear, pages, sampling
from .launch import Team, reserve
from .linear import Packed
from .pages import Pages
from .panels import PANEL, TILE_ROWS
from .plan import PIECE_ROWS, plan_pieces
from .replay import RECORDING

BLOCK_BYTES = 384 << 10  # of a linear layer's input, to stay in the L2 cache
SLAB_BYTES = 64 << 20
NO_VIEW = (0, 0, 0)


class Weight(NamedTuple):
    packed: Packed
    experts: int
    block_rows: int
    owners: object  # of the memory that `packed` points into


class LayerCache(NamedTuple):
    fields: tuple[int, ...]  # of a pages.Cache
    shape: AttentionShape
    plan_keys: tuple[str, ...]
    owners: object


class CpuBackend:
    min_shared_reads = 512
    min_expanded_triples = 0

    def __init__(self, device: torch.device, dtype: torch.dtype, layout: CacheLayout) -> None:
        team = Team(dtype)
        self._dtype, self._layout, self._launch = dtype, layout, team.launch
        # Only long rows need these, so a short warm-up would leave them to compile during a request.
        team.load(attention.merge)
        if any(layer.shape.latent for layer in layout.layers):
            team.load(pages.read_kv)
        self._group_heads = max(layer.shape.heads // layer.shape.kv_heads for layer in layout.layers)
        self._plan_kinds = sorted({layer.shape.retention.kind for layer in layout.layers})
        self._slab = torch.empty(0, dtype=dtype)

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return (RECORDING.get() or torch).empty(*shape, dtype=dtype or self._dtype)

    def pack(self, matrix: Matrix, gated: bool = False) -> Weight:
        per_word, halves, experts = 4 // self._dtype.itemsize, 1 + gated, matrix.values.shape[:-2]
        outputs, depth = matrix.values.shape[-2] // halves, -(-matrix.values.shape[-1] // per_word) * per_word
        panels = -(-outputs * halves // PANEL)

        def by_panel(x: Tensor) -> Tensor:
            """[outputs * halves, n] to [panels, halves, PANEL / halves, n]."""
            x = x.unflatten(0, (halves, outputs))
            x = pad(x, (0, 0, 0, missing)) if (missing := panels * PANEL // halves - outputs) else x
            return x.unflatten(1, (panels, -1)).transpose(0, 1)

        # Weights lie end to end on huge pages, as reading them is most of a small step.
        if (size := experts.numel() * panels * depth * PANEL) > len(self._slab):
            self._slab = reserve(max(SLAB_BYTES, size * self._dtype.itemsize), huge=True).view(self._dtype)
        data, self._slab = self._slab[:size], self._slab[size:]
        words = data.view(torch.int32).view(*experts, panels, -1, halves, PANEL // halves)
        for expert in np.ndindex(*experts):
            scales = None if matrix.scales is None else matrix.scales[expert]
            values = _widened(Matrix(matrix.values[expert], scales=scales).dequantized(self._dtype), depth)
            words[expert].copy_(by_panel(values.contiguous().view(torch.int32)).permute(0, 3, 1, 2))
        bias = None if matrix.bias is None else by_panel(matrix.bias.float()[:, None]).contiguous()
        block_rows = min(max(BLOCK_BYTES // (depth * self._dtype.itemsize), 48), 384) // TILE_ROWS * TILE_ROWS
        packed = Packed(data.data_ptr(), _address(bias), panels, depth, outputs, gated)
        return Weight(packed, experts.numel(), block_rows, (data, bias))

    def embed(self, tokens: Tensor, table: Weight) -> Tensor:
        out = self._empty(tokens.shape[0], table.packed.depth)
        self._launch(linear.embed, tokens.shape[0], *table.packed, tokens.data_ptr(), out.data_ptr())
        return out

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        return self._multiply(x, weight, self._dtype)

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        return self._multiply(x, weight, torch.float32)

    def _multiply(self, x: Tensor, weight: Weight, dtype: torch.dtype, blocks: Tensor | None = None) -> Tensor:
        packed, x, (rows, *by_head, _) = weight.packed, _widened(x, weight.packed.depth), x.shape
        out, heads = self._empty(rows, *by_head, packed.outputs, dtype=dtype), math.prod(by_head)
        count = -(-rows // weight.block_rows) if blocks is None else blocks.shape[0]
        job = *packed, *_view(x), heads, rows, count, _address(blocks), out.data_ptr(), dtype != self._dtype
        self._launch(linear.linear, heads * count * packed.panels, *job)
        return out

    def norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        shape = x.shape
        out, heads = self._empty(*shape), shape[1] if len(shape) == 3 else 1
        job = *_view(x), *_view(residual), weight.data_ptr(), out.data_ptr(), heads, shape[-1], eps
        self._launch(layers.norm, shape[0], *job)
        return out

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing, slots: Tensor) -> tuple[Tensor, Tensor]:
        picks, weights = (self._empty(len(logits), routing.picks, dtype=x) for x in (torch.int32, torch.float32))
        tensors = logits.data_ptr(), logits.stride(0), _address(bias), picks.data_ptr(), weights.data_ptr()
        rule = routing.experts, routing.top_k, routing.scoring == "sigmoid", routing.renormalize, routing.scale
        rule += routing.groups, routing.top_groups, routing.group_best, routing.shared
        self._launch(layers.route, len(logits), *tensors, *rule)
        return picks, weights

    def experts(
        self, x: Tensor, picks: Tensor, weights: Tensor, gate_up: Weight, down: Weight, shared: int = 0
    ) -> Tensor:
        (tokens, dim), count, picks, weights = x.shape, picks.numel(), picks.contiguous(), weights.contiguous()
        block_rows, places = min(gate_up.block_rows, down.block_rows), self._empty(count, dtype=torch.int32)
        blocks = self._empty(min(count, down.experts + count // block_rows), 3, dtype=torch.int32)
        job = picks.data_ptr(), count, down.experts, places.data_ptr(), blocks.data_ptr(), len(blocks), block_rows
        self._launch(layers.sort_picks, 1, *job)
        rows, out = self._empty(count, dim), self._empty(tokens, dim)
        order = places.data_ptr(), weights.data_ptr(), picks.shape[1], dim
        self._launch(layers.scatter, tokens, x.data_ptr(), x.stride(0), rows.data_ptr(), *order)
        rows = self._multiply(self._multiply(rows, gate_up, self._dtype, blocks), down, self._dtype, blocks)
        self._launch(layers.combine, tokens, out.data_ptr(), dim, rows.data_ptr(), *order)
        return out

    def open_cache(
        self, layer: LayerSlice, arena: Tensor, page_table: Tensor, exact: ExactParts | None = None
    ) -> LayerCache:
        shape, own = layer.shape, Region(layer, arena, page_table)
        main = tail = first_token = self._pages(own, self._layout.format)
        if exact:
            tail = self._pages(exact.tail, "auto")
            first_token = self._pages(exact.first_token, "auto")._replace(head_stride=tail.stride)
        keys = tuple(f"{shape.retention.kind}.{name}" for name in ("pieces", "queries", "order", "starts"))
        fields = shape.kv_heads, shape.key_dim, shape.value_dim, *main, *tail, *first_token
        return LayerCache(fields, shape, keys, (own, exact))

    def _pages(self, region: Region, cache_format: CacheFormat) -> Pages:
        (layer, arena, table), shape = region, region.layer.shape
        head_bytes = shape.page_bytes(cache_format, self._dtype.itemsize) // shape.kv_heads
        record = (head_bytes - (2 * shape.key_dim if cache_format == "int4" else 0)) // PAGE_TOKENS
        where = arena.data_ptr() + layer.offset, arena.stride(0), head_bytes, record
        return Pages(*where, table.data_ptr(), table.stride(0), pages.FORMATS[cache_format])

    def plan(self, rows: Rows) -> dict[str, np.ndarray]:
        return {
            f"{kind}.{name}": array
            for kind in self._plan_kinds
            for name, array in plan_pieces(rows, self._group_heads, use_groups=kind == "full").items()
        }

    def write_kv(self, q: Tensor, k: Tensor, v: Tensor, rope: Rope, cache: LayerCache, batch: Batch) -> Tensor:
        tokens, heads, dim = q.shape
        out = self._empty(tokens, heads, dim)
        job = *cache.fields, *_view(q), *_view(k), *_view(v), out.data_ptr(), heads, rope.table.data_ptr()
        job += rope.adjacent, batch.positions.data_ptr(), batch.slots.data_ptr()
        self._launch(pages.write_kv, tokens, *job)
        if self._layout.tails:
            self._launch(pages.seal, tokens, *job)
        return out

    def attend(
        self, q: Tensor, cache: LayerCache, batch: Batch, scale: float, q_latent: Tensor | None = None
    ) -> Tensor:
        shape, (pieces, queries, order, starts) = cache.shape, map(batch.work.get, cache.plan_keys)
        assert pieces is not None
        heads, dim, count, parts = shape.heads, shape.value_dim, 0, (0, 0)
        out = self._empty(q.shape[0], heads, dim)
        if order is not None:
            count = order.shape[0]
            held = self._empty(count * heads * (dim + 1), dtype=torch.float32)
            parts = held.data_ptr(), held.data_ptr() + 4 * count * heads * dim
        job = *cache.fields, heads, *shape.retention, *_view(q), *_view(q_latent), batch.positions.data_ptr()
        job += pieces.shape[0], pieces.data_ptr(), _address(queries), out.data_ptr(), count, *parts, False, scale
        self._launch(attention.attend, pieces.shape[0] * shape.kv_heads, *job)
        if starts is not None:
            job = starts.data_ptr(), _address(order), *parts, out.data_ptr(), heads, dim
            self._launch(attention.merge, starts.shape[0] - 1, *job)
        return out

    def read_kv(self, cache: LayerCache, slot: int, start: int, end: int) -> tuple[Tensor, Tensor]:
        shape = cache.shape
        out = self._empty(end - start, shape.kv_heads, shape.key_dim + shape.value_dim)
        self._launch(pages.read_kv, pages_for(end - start), *cache.fields, slot, start, end, out.data_ptr())
        return out[..., : shape.key_dim], out[..., shape.key_dim :]

    def attend_dense(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, offset: int, out: Tensor, lse: Tensor
    ) -> None:
        (tokens, heads, key_dim), records = q.shape, torch.cat([k.transpose(0, 1), v.transpose(0, 1)], 2)
        counting = torch.arange(max(tokens, len(k)), dtype=torch.int32)  # the page table, and the queries
        cuts = [(first, min(PIECE_ROWS, tokens - first), 0, 0, len(k)) for first in range(0, tokens, PIECE_ROWS)]
        positions, pieces = counting + offset, torch.tensor(cuts[::-1], dtype=torch.int32)
        head, record = (stride * k.itemsize for stride in records.stride()[:2])
        as_pages = Pages(records.data_ptr(), PAGE_TOKENS * record, head, record, counting.data_ptr(), 0, pages.EXACT)
        job = heads, key_dim, v.shape[2], *as_pages * 3, heads, *Retention(), *_view(q), *NO_VIEW, positions.data_ptr()
        job += len(cuts), pieces.data_ptr(), counting.data_ptr(), 0, tokens, out.data_ptr(), lse.data_ptr(), True, scale
        self._launch(attention.attend, len(cuts) * heads, *job)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        rows, vocabulary = logits.shape
        out = self._empty(rows, dtype=torch.int32)
        job = logits.data_ptr(), logits.stride(0), vocabulary, *map(_address, draws), out.data_ptr()
        self._launch(sampling.sample, rows, *job)
        return out


def _view(x: Tensor | None) -> tuple[int, ...]:
    return NO_VIEW if x is None else (x.data_ptr(), *x.stride()[:2])


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def _widened(x: Tensor, depth: int) -> Tensor:
    """16-bit values are multiplied in pairs, so an odd depth gets a column of zeros."""
    return x if x.shape[-1] == depth else pad(x, (0, 1))
