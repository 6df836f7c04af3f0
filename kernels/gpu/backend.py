"""The Triton backend. Plain matmuls are cuBLAS's, and everything else is a kernel of this folder."""

import functools

import numpy as np
import torch
from torch import Tensor

from ...configs.errors import OctavoError
from ...configs.layout import AttentionShape, CacheLayout, LayerSlice
from ...configs.routing import Routing
from ..backend import Batch, Draws, ExactParts, Matrix, Region, Rope, Rows
from . import attention, dense, matmul, pages, router, rowwise, sampling
from .blocks import INTERPRETED, power_of_two
from .launches import AttentionTile, Entries, Launches, find_gpu
from .matmul import Weight
from .pages import PagedCache
from .plan import FIELDS, Shares, divide_step, list_seals

# An estimate: a group's items and their merge take about as long as an H100 takes to read half this many tokens.
MIN_SHARED_READS = 64 if INTERPRETED else 32768
# An estimate: from here on, expanding saves an H100 more time than its launches take the host.
MIN_EXPANDED_TRIPLES = 0 if INTERPRETED else 20_000_000
FIRST_WITH_FP8 = 89


class TritonBackend:
    """`entries` stand in for the launch table's, to try other tiles."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, layout: CacheLayout, entries: Entries | None = None
    ) -> None:
        self._device, self._dtype, self._layout = device, dtype, layout
        self.launches = Launches(find_gpu(), dtype, entries)
        if layout.format == "fp8":
            self._require_fp8("--kv-cache-dtype fp8", "Use int8, which is also more accurate.")
        self._kinds: dict[str, list[AttentionShape]] = {}
        for shape in dict.fromkeys(layer.shape for layer in layout.layers):
            self._kinds.setdefault(shape.retention.kind, []).append(shape)
        self._tile = functools.cache(functools.partial(self.launches.attention, cache_format=layout.format))
        self._shares = functools.cache(self._find_shares)
        # When one token's heads fill a tile, a group has no loads to share.
        self._groups_pay = "full" in self._kinds and self._shares("full", None)[1].width > 1
        self.min_shared_reads = MIN_SHARED_READS if self._groups_pay else 1 << 62
        self.min_expanded_triples = MIN_EXPANDED_TRIPLES

    def pack(self, matrix: Matrix, gated: bool = False) -> Weight:
        if matrix.scales is not None:
            self._require_fp8("A checkpoint with FP8 weights", "Use the model's bf16 checkpoint.")
        return matmul.pack(matrix, gated)

    def embed(self, tokens: Tensor, table: Weight) -> Tensor:
        return table.values.index_select(0, tokens)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        if x.dim() == 3:
            out = x.new_empty(*x.shape[:2], weight.values.shape[1])
            torch.bmm(x.transpose(0, 1), weight.values.mT, out=out.transpose(0, 1))
            return out
        if weight.scales is not None:
            return matmul.matmul(x, weight, self.launches.linear(len(x), weight.size), x.dtype)
        out = torch.nn.functional.linear(x, weight.values, weight.bias)
        return rowwise.finish(out[:, None], True, out.dtype) if weight.gated else out

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        if weight.scales is not None:
            return matmul.matmul(x, weight, self.launches.linear(len(x), weight.size), torch.float32)
        if x.dtype == torch.float32 or x.is_cpu:  # only CUDA multiplies 16-bit inputs into fp32
            out = x.float() @ weight.values.float().T
        else:
            out = torch.mm(x, weight.values.T, out_dtype=torch.float32)
        return out if weight.bias is None else out + weight.bias

    def norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        return rowwise.norm(x, weight, eps, residual)

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing, slots: Tensor) -> tuple[Tensor, Tensor]:
        return router.route(logits, bias, routing, slots)

    def experts(
        self, x: Tensor, picks: Tensor, weights: Tensor, gate_up: Weight, down: Weight, shared: int = 0
    ) -> Tensor:
        (tokens, token_picks), experts = picks.shape, len(down.values)
        # Tiles follow the rounded count, so that the warm-up meets them all.
        rounded, routed, top_k = power_of_two(tokens), experts - shared, token_picks - shared
        # Twice the mean load, so that few experts need a second tile and a second read of their weights.
        tile = self.launches.matmul(-(-rounded * min(2 * top_k, routed) // routed), down.scales is not None)
        busy_tiles = max(min(rounded * token_picks, experts), rounded * token_picks // tile.tokens)
        first, second = (self.launches.sliced(tile, busy_tiles, weight.size) for weight in (gate_up, down))
        assignment = router.assign(picks, experts, tile.tokens)
        inner = matmul.matmul(x, gate_up, first, x.dtype, assignment, token_picks)
        outputs = matmul.matmul(inner, down, second, x.dtype, assignment, pair_weights=weights)
        return outputs.view(tokens, token_picks, -1).sum(1)

    def open_cache(
        self, layer: LayerSlice, arena: Tensor, page_table: Tensor, exact: ExactParts | None = None
    ) -> PagedCache:
        return pages.open_cache(Region(layer, arena, page_table), exact, self._layout.format, self._dtype)

    def plan(self, rows: Rows) -> dict[str, np.ndarray]:
        work = {"seals": list_seals(rows)} if self._layout.format == "int4" else {}
        for kind in self._kinds:
            narrow, wide = self._shares(kind, rows.bucket.width if rows.bucket and not rows.bucket.is_mixed else None)
            arrays = divide_step(rows, narrow, wide, kind == "full" and self._groups_pay)
            work |= {f"{kind}.{name}": array for name, array in arrays.items()}
        return work

    def write_kv(self, q: Tensor, k: Tensor, v: Tensor, rope: Rope, cache: PagedCache, batch: Batch) -> Tensor:
        return pages.write_kv(q, k, v, rope, cache, batch)

    def attend(
        self, q: Tensor, cache: PagedCache, batch: Batch, scale: float, q_latent: Tensor | None = None
    ) -> Tensor:
        shape, kind = cache.shape, cache.shape.retention.kind
        merges, parts = batch.work[f"{kind}.merges"], batch.work[f"{kind}.parts"]
        results = attention.Results.empty(q, len(parts), shape)
        for name in ("wide", "padded_wide", "narrow"):
            if (items := batch.work.get(f"{kind}.{name}")) is not None:
                tile = self._tile(shape, width=items.shape[1] - FIELDS if name == "narrow" else None)
                # A graph's wide items are mostly padding, so one wave of programs loops over those that are not.
                programs = self.launches.gpu.multiprocessors if name == "padded_wide" else None
                attention.attend_items(q, q_latent, results, cache, items, scale, tile, programs)
        attention.merge(results, cache, merges)
        return results.out if cache.rotation is None else results.out @ cache.rotation

    def read_kv(self, cache: PagedCache, slot: int, start: int, end: int) -> tuple[Tensor, Tensor]:
        k, v = (
            torch.empty(end - start, cache.shape.kv_heads, dim, dtype=self._dtype, device=self._device)
            for dim in (cache.shape.key_dim, cache.shape.value_dim)
        )
        pages.read_kv(cache, slot, start, end, k, v)
        return k, v

    def attend_dense(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, offset: int, out: Tensor, lse: Tensor
    ) -> None:
        dense.attend_dense(q, k, v, scale, offset, out, lse, self.launches.dense_attention())

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sampling.sample(logits, draws)

    def _find_shares(self, kind: str, bucket_width: int | None) -> tuple[Shares, Shares]:
        """For narrow items and wide ones. Without a width, a narrow item is as wide as the smallest tile."""
        shape = max(self._kinds[kind], key=lambda shape: shape.kv_heads)
        group, reach = shape.heads // shape.kv_heads, max(sum(shape.retention) for shape in self._kinds[kind])

        def shares(width: int, tile: AttentionTile, min_keys: int) -> Shares:
            tasks = shape.kv_heads * -(-width * group // tile.queries)
            return Shares(width, max(1, self.launches.gpu.multiprocessors * tile.programs // tasks), min_keys, reach)

        width, wide = bucket_width or max(1, 16 // group), self._tile(shape)
        return (
            shares(width, self._tile(shape, width=width), self._tile(shape, width=1).min_keys),
            shares(max(1, wide.queries // group), wide, wide.min_keys),
        )

    def _require_fp8(self, what: str, advice: str) -> None:
        if (found := self.launches.gpu.capability) < FIRST_WITH_FP8:
            raise OctavoError(f"{what} needs a GPU of compute capability 8.9 or more, not {found / 10}. {advice}")
