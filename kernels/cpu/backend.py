"""The CPU backend: allocates each operation's result and launches its kernels."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...configs.layout import SCALE_BYTES, AttentionShape, CacheLayout, LayerSlice
from ...configs.retention import PAGE_TOKENS, Retention, pages_for
from ...configs.routing import Routing
from ..backend import Batch, Draws, Matrix, Rope, Rows
from . import attention, layers, linear, pages, sampling
from .launch import Team, reserve
from .linear import Packed
from .pages import Pages
from .panels import PANEL, TILE_ROWS
from .plan import PIECE_ROWS, plan_pieces

BLOCK_BYTES = 384 << 10  # of a linear layer's input, to stay in the L2 cache
SLAB_BYTES = 64 << 20
NO_VIEW = (0, 0, 0)


class Weight(NamedTuple):
    packed: Packed
    experts: int
    block_rows: int
    tensors: tuple[Tensor, Tensor | None]  # what `packed` points into


class LayerCache(NamedTuple):
    pages: Pages
    shape: AttentionShape
    plan_keys: tuple[str, ...]
    tensors: tuple[Tensor, Tensor]  # what `pages` points into


def _view(x: Tensor) -> tuple[int, int, int]:
    strides = x.stride()
    return x.data_ptr(), strides[0], strides[1]


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


class CpuBackend:
    min_shared_reads = 512

    def __init__(self, device: torch.device, dtype: torch.dtype, layout: CacheLayout) -> None:
        self._dtype, self._layout, self._team = dtype, layout, Team(dtype)
        self._launch = self._team.launch
        self._group_heads = max(layer.shape.heads // layer.shape.kv_heads for layer in layout.layers)
        self._slab = torch.empty(0, dtype=dtype)

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(*shape, dtype=dtype or self._dtype)

    def _allocate_weights(self, count: int) -> Tensor:
        """Weights lie end to end on huge pages, as reading them is most of a small step."""
        if count > len(self._slab):
            self._slab = reserve(max(SLAB_BYTES, count * self._dtype.itemsize), huge=True).view(self._dtype)
        taken, self._slab = self._slab[:count], self._slab[count:]
        return taken

    def pack(self, matrix: Matrix, gated: bool = False) -> Weight:
        per_word, halves = 4 // self._dtype.itemsize, 1 + gated
        outputs, depth = matrix.values.shape[-2] // halves, -(-matrix.values.shape[-1] // per_word) * per_word
        count = -(-outputs * halves // PANEL)

        def by_panel(x: Tensor) -> Tensor:
            """[outputs * halves, n] to [panels, halves, PANEL / halves, n]."""
            x = x.unflatten(0, (halves, outputs))
            x = pad(x, (0, 0, 0, missing)) if (missing := count * PANEL // halves - outputs) else x
            return x.unflatten(1, (count, -1)).transpose(0, 1)

        experts = matrix.values.shape[:-2]
        data = self._allocate_weights(experts.numel() * count * depth * PANEL)
        words = data.view(torch.int32).view(*experts, count, -1, halves, PANEL // halves)
        for expert in np.ndindex(*experts):
            scales = None if matrix.scales is None else matrix.scales[expert]
            values = _widened(Matrix(matrix.values[expert], scales=scales).dequantized(self._dtype), depth)
            words[expert].copy_(by_panel(values.contiguous().view(torch.int32)).permute(0, 3, 1, 2))
        bias = None if matrix.bias is None else by_panel(matrix.bias.float()[:, None]).contiguous()
        block_rows = min(max(BLOCK_BYTES // (depth * self._dtype.itemsize * TILE_ROWS), 4), 32) * TILE_ROWS
        return Weight(
            Packed(data.data_ptr(), _address(bias), count, depth, outputs, gated),
            experts.numel(),
            block_rows,
            (data, bias),
        )

    def embed(self, tokens: Tensor, table: Weight) -> Tensor:
        out = self._empty(tokens.shape[0], table.packed.depth)
        self._launch(linear.embed, tokens.shape[0], *table.packed, tokens.data_ptr(), out.data_ptr())
        return out

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        return self._multiply(x, weight, self._dtype)

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        return self._multiply(x, weight, torch.float32)

    def _multiply(
        self, x: Tensor, weight: Weight, dtype: torch.dtype, blocks: Tensor | None = None
    ) -> Tensor:
        packed, _, block_rows, _ = weight
        x, rows = _widened(x, packed.depth), x.shape[0]
        out = self._empty(rows, packed.outputs, dtype=dtype)
        block_count = -(-rows // block_rows) if blocks is None else blocks.shape[0]
        self._launch(
            linear.linear, block_count * packed.panels, *packed, x.data_ptr(), x.stride(0), rows, block_count,
            _address(blocks), out.data_ptr(), dtype is not self._dtype,
        )  # fmt: skip
        return out

    def norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        shape = x.shape
        out = self._empty(*shape)
        self._launch(
            layers.norm, shape[0], *_view(x), *(NO_VIEW if residual is None else _view(residual)),
            weight.data_ptr(), out.data_ptr(), shape[1] if len(shape) == 3 else 1, shape[-1], eps,
        )  # fmt: skip
        return out

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        tokens = logits.shape[0]
        picks, weights = (
            self._empty(tokens, routing.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32)
        )
        self._launch(
            layers.route, tokens, logits.data_ptr(), logits.stride(0), _address(bias), picks.data_ptr(),
            weights.data_ptr(), routing.experts, routing.top_k, routing.scoring == "sigmoid", routing.groups,
            routing.top_groups, routing.group_best, routing.renormalize, routing.scale,
        )  # fmt: skip
        return picks, weights

    def experts(self, x: Tensor, picks: Tensor, weights: Tensor, gate_up: Weight, down: Weight) -> Tensor:
        (tokens, dim), count, experts = x.shape, picks.numel(), gate_up.experts
        picks, weights = picks.contiguous(), weights.contiguous()
        block_rows = min(gate_up.block_rows, down.block_rows)
        places = self._empty(count, dtype=torch.int32)
        blocks = self._empty(min(count, experts + count // block_rows), 3, dtype=torch.int32)
        self._launch(
            layers.sort_picks, 1, picks.data_ptr(), count, experts, places.data_ptr(), blocks.data_ptr(),
            blocks.shape[0], block_rows,
        )  # fmt: skip
        rows, out = self._empty(count, dim), self._empty(tokens, dim)
        order = places.data_ptr(), weights.data_ptr(), picks.shape[1], dim
        self._launch(layers.scatter, tokens, x.data_ptr(), x.stride(0), rows.data_ptr(), *order)
        rows = self._multiply(self._multiply(rows, gate_up, self._dtype, blocks), down, self._dtype, blocks)
        self._launch(layers.combine, tokens, out.data_ptr(), dim, rows.data_ptr(), *order)
        return out

    def open_cache(self, layer: LayerSlice, arena: Tensor, page_table: Tensor) -> LayerCache:
        shape, exact = layer.shape, self._layout.format == "auto"
        itemsize = self._dtype.itemsize if exact else 1
        record = (shape.key_dim + shape.value_dim) * itemsize + (0 if exact else 2 * SCALE_BYTES)
        keys, strides = arena.data_ptr() + layer.offset, (arena.stride(0), PAGE_TOKENS * record, record)
        view = Pages(
            keys, *strides, keys + shape.key_dim * itemsize, *strides, page_table.data_ptr(), page_table.stride(0),
            pages.FORMATS[self._layout.format], shape.kv_heads, shape.key_dim, shape.value_dim,
        )  # fmt: skip
        kind = _plan_kind(shape.retention)
        keys = tuple(f"{kind}.{name}" for name in ("pieces", "queries", "order", "starts"))
        return LayerCache(view, shape, keys, (arena, page_table))

    def plan(self, rows: Rows) -> dict[str, np.ndarray]:
        return {
            f"{kind}.{name}": array
            for kind in sorted(set(map(_plan_kind, self._layout.lanes)))
            for name, array in plan_pieces(rows, self._group_heads, use_groups=kind == "full").items()
        }

    def write_kv(
        self, q: Tensor, k: Tensor, v: Tensor, rope: Rope, cache: LayerCache, batch: Batch
    ) -> Tensor:
        tokens, heads, dim = q.shape
        out = self._empty(tokens, heads, dim)
        self._launch(
            pages.write_kv, tokens, *cache.pages, *_view(q), *_view(k), *_view(v), out.data_ptr(), heads,
            rope.table.data_ptr(), rope.adjacent, batch.positions.data_ptr(), batch.slots.data_ptr(),
        )  # fmt: skip
        return out

    def attend(
        self, q: Tensor, cache: LayerCache, batch: Batch, scale: float, q_latent: Tensor | None = None
    ) -> Tensor:
        shape, (pieces, queries, order, starts) = cache.shape, map(batch.work.get, cache.plan_keys)
        assert pieces is not None and queries is not None
        heads, dim, count, parts = shape.heads, shape.value_dim, 0, (0, 0)
        out = self._empty(q.shape[0], heads, dim)
        if order is not None:
            count = order.shape[0]
            held = self._empty(count * heads * (dim + 1), dtype=torch.float32)
            parts = held.data_ptr(), held.data_ptr() + 4 * count * heads * dim
        self._launch(
            attention.attend, pieces.shape[0] * shape.kv_heads, *cache.pages, heads, *shape.retention, *_view(q),
            *(NO_VIEW if q_latent is None else _view(q_latent)), batch.positions.data_ptr(), pieces.data_ptr(),
            queries.data_ptr(), out.data_ptr(), count, *parts, False, scale,
        )  # fmt: skip
        if starts is not None:
            lists = starts.data_ptr(), _address(order)
            self._launch(attention.merge, starts.shape[0] - 1, *lists, *parts, out.data_ptr(), heads, dim)
        return out

    def read_kv(self, cache: LayerCache, slot: int, start: int, end: int) -> tuple[Tensor, Tensor]:
        shape = cache.shape
        out = self._empty(end - start, shape.kv_heads, shape.key_dim + shape.value_dim)
        self._launch(pages.read_kv, pages_for(end - start), *cache.pages, slot, start, end, out.data_ptr())
        return out[..., : shape.key_dim], out[..., shape.key_dim :]

    def attend_dense(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, offset: int, out: Tensor, lse: Tensor
    ) -> None:
        tokens, heads, key_dim = q.shape
        counting = torch.arange(max(tokens, len(k)), dtype=torch.int32)  # the page table, and the queries
        positions = counting + offset
        cuts = [
            (first, min(PIECE_ROWS, tokens - first), 0, 0, len(k)) for first in range(0, tokens, PIECE_ROWS)
        ]
        pieces = torch.tensor(cuts[::-1], dtype=torch.int32)
        as_pages = []
        for address, stride, head_stride in map(_view, (k, v)):
            as_pages += address, *(x * k.itemsize for x in (PAGE_TOKENS * stride, head_stride, stride))
        self._launch(
            attention.attend, len(cuts) * heads, *as_pages, counting.data_ptr(), 0, pages.EXACT, heads, key_dim,
            v.shape[2], heads, *Retention(), *_view(q), *NO_VIEW, positions.data_ptr(), pieces.data_ptr(),
            counting.data_ptr(), 0, tokens, out.data_ptr(), lse.data_ptr(), True, scale,
        )  # fmt: skip

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        rows, vocabulary = logits.shape
        out = self._empty(rows, dtype=torch.int32)
        self._launch(
            sampling.sample,
            rows,
            logits.data_ptr(),
            logits.stride(0),
            vocabulary,
            *map(_address, draws),
            out.data_ptr(),
        )
        return out


def _plan_kind(retention: Retention) -> str:
    return "full" if retention.is_full else "windowed"


def _widened(x: Tensor, depth: int) -> Tensor:
    """16-bit values are multiplied in pairs, so an odd depth gets a column of zeros."""
    return x if x.shape[1] == depth else pad(x, (0, 1))
