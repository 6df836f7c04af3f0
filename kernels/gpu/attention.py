"""One online-softmax core, and the three kernels around it: paged, dense, and the merge of partial results.

Decode, prefill, shared prefixes and absorbed MLA are the same kernel with different items and tiles. A tile's
rows are (token, query head) pairs of one KV head, so each key is loaded once for all of them. Scores are
in base 2, and everything that is summed is fp32.
"""

# pyright: reportArgumentType=none, reportAttributeAccessIssue=none, reportCallIssue=none
# pyright: reportAssignmentType=none, reportGeneralTypeIssues=none, reportOperatorIssue=none

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...configs.layout import AttentionShape
from . import plan
from .blocks import INTERPRETED, Block, Pointer, Scalar, load_fields, load_rows, padded, store_rows
from .launches import AttentionTile
from .pages import PAGE, PagedCache, join_planes, load_planes, load_tile, locate

TOTAL, FIELDS, MERGE_FIELDS = map(tl.constexpr, (plan.TOTAL, plan.FIELDS, plan.MERGE_FIELDS))
LOG2_E = tl.constexpr(math.log2(math.e))
# Where a running maximum starts. It is finite so that a query that sees no key gives 0 and not NaN.
FLOOR = tl.constexpr(-1e30)


class Results(NamedTuple):
    out: Tensor  # [tokens, heads, value_dim]
    parts: Tensor  # fp32 [partial results, heads, value_dim]
    part_lse: Tensor  # [partial results, heads]

    @classmethod
    def empty(cls, q: Tensor, parts: int, shape: AttentionShape) -> "Results":
        return cls(
            q.new_empty(len(q), shape.heads, shape.value_dim),
            q.new_empty(parts, shape.heads, shape.value_dim, dtype=torch.float32),
            q.new_empty(parts, shape.heads, dtype=torch.float32),
        )


@triton.jit
def _score(queries: Block, keys: Block, scores: Block) -> Block:
    for plane in tl.static_range(len(keys)):
        scores = tl.dot(queries[plane], tl.trans(keys[plane]), scores, input_precision="ieee")
    return scores


@triton.jit
def _fold(
    top: Block, total: Block, sums: Block, scores: Block, scale: Scalar, values: Block, scales: Block
) -> Block:
    """Adds a tile of keys to each query's maximum, sum of weights and planes of weighted values."""
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    decay = tl.exp2(top - new_top)
    weights = tl.exp2(scores * scale - new_top[:, None])
    total = total * decay + tl.sum(weights, 1)
    if scales is not None:
        weights *= scales[None, :]
    weights = weights.to(values[0].dtype)
    new_sums = ()
    for plane in tl.static_range(len(values)):
        new_sums += (tl.dot(weights, values[plane], sums[plane] * decay[:, None], input_precision="ieee"),)
    return new_top, total, new_sums


@triton.jit
def _at_most(limits: Block, KEYS: tl.constexpr) -> Block:
    """Whether each column is within its row's limit.

    Only bits 1 and 2 of a score's column differ between threads. Apart from them, the columns are constants
    and take no registers.
    """
    columns = tl.arange(0, KEYS)[None, :]
    return (columns & ~6) <= limits - (columns & 6)


@triton.jit
def _first_key(
    tile: Scalar, start: Scalar, sink_tiles: Scalar, gap: Scalar, KEYS: tl.constexpr, G: tl.constexpr
) -> Scalar:
    """Tiles are numbered from `start`, a window's as if they came right after the sink's."""
    if G.windowed:
        tile += tl.where(tile < sink_tiles, 0, gap)
    return start // PAGE * PAGE + tile * KEYS


@triton.jit
def _load_pages(
    table: Pointer, first: Scalar, stop: Scalar, sink: Scalar, oldest: Scalar, KEYS: tl.constexpr, G: tl.constexpr
) -> Scalar:  # fmt: skip
    """A tile's page ids. The last page stands in for those past it and those dropped, whose ids are anything."""
    pages, last = (), (stop - 1) // PAGE
    for page in tl.static_range((KEYS + PAGE - 1) // PAGE):
        index = tl.minimum(first // PAGE + page, last)
        if G.windowed:
            index = tl.where((index * PAGE < sink) | (index * PAGE + PAGE > oldest), index, last)
        pages += (tl.load(table + index),)
    return pages


@triton.jit(do_not_specialize=["table", "table_stride", "items", "sink", "recent"])
def _paged_kernel(
    q: Pointer, q_strides: Scalar, q_latent: Pointer, latent_strides: Scalar, out: Pointer, parts: Pointer,
    part_lse: Pointer, pool: Pointer, table: Pointer, table_stride: Scalar, items: Pointer,
    scale: Scalar, sink: Scalar, recent: Scalar,
    G: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """An item is one task for each KV head and tile of its queries. A program takes one task, or several."""
    GROUP: tl.constexpr = G.heads // G.kv_heads
    # A weight times a value's scale would underflow fp16.
    DTYPE: tl.constexpr = (
        tl.bfloat16 if G.format != "auto" and q.dtype.element_ty.is_fp16() else q.dtype.element_ty
    )
    PROGRAMS: tl.constexpr = G.kv_heads * ((WIDTH * GROUP + QUERIES - 1) // QUERIES)
    # Hoisting addresses out of this loop would cost the inner one its registers.
    for index in tl.range(
        tl.program_id(0), tl.load(items + TOTAL) * PROGRAMS, tl.num_programs(0), disable_licm=True
    ):
        item = items + index // PROGRAMS * (FIELDS + WIDTH)
        kv_head, first_row = index % G.kv_heads, index % PROGRAMS // G.kv_heads * QUERIES
        slot, count, position, start, stop, split, splits, part = load_fields(item, TOTAL)
        row = first_row + tl.arange(0, QUERIES)
        place, head = row // GROUP, (kv_head * GROUP + row % GROUP).to(tl.int64)
        asks = place < count
        token = tl.load(item + FIELDS + place, mask=place < WIDTH, other=0).to(tl.int64)
        queries = load_planes(q + token * q_strides[0] + head * q_strides[1], asks, G.key_dim, G, DTYPE)
        latents = queries
        if G.latent:
            latents = load_planes(
                q_latent + token * latent_strides[0] + head * latent_strides[1], asks, G.value_dim, G, DTYPE
            )

        sink_tiles, gap, oldest = 0, 0, tl.maximum(position - recent + 1, 0)
        if G.windowed:
            sink_tiles = (sink + KEYS - 1) // KEYS
            gap = tl.maximum(oldest // KEYS - sink_tiles, 0)
        tiles = tl.where(first_row < count * GROUP, (stop - start + KEYS - 1) // KEYS - gap, 0)
        begin, end = tiles * split // splits, tiles * (split + 1) // splits

        top, total = tl.full([QUERIES], FLOOR, tl.float32), tl.full([QUERIES], 0, tl.float32)
        if G.format == "auto":
            sums = (tl.full([QUERIES, padded(G.value_dim)], 0, tl.float32),)
        else:
            half = tl.full([QUERIES, padded(G.value_dim // 2)], 0, tl.float32)
            sums = half, half
        row_table = table + slot.to(tl.int64) * table_stride
        # Page ids are fetched a tile ahead. Inside the pipeline they would use up one of its stages.
        ahead = _load_pages(
            row_table, _first_key(begin, start, sink_tiles, gap, KEYS, G), stop, sink, oldest, KEYS, G
        )
        for tile in range(begin, end):
            first = _first_key(tile, start, sink_tiles, gap, KEYS, G)
            key = first + tl.arange(0, KEYS)
            pages = tl.full([KEYS], 0, tl.int32) + ahead[0]
            for page in tl.static_range(1, len(ahead)):
                pages = tl.where(tl.arange(0, KEYS) >= page * PAGE, ahead[page], pages)
            ahead = _load_pages(
                row_table, _first_key(tile + 1, start, sink_tiles, gap, KEYS, G), stop, sink, oldest, KEYS, G
            )
            # Loads are masked as well as scores, since stale bytes may be NaN.
            live = key < stop
            is_edge = first + KEYS > tl.minimum(stop, position + 1)
            if G.windowed:
                live &= (key < sink) | (key >= oldest)
                is_edge |= first < position + count - recent
            key_rows, value_rows, scales = locate(pool, pages, kv_head, key, G)
            keys = load_tile(key_rows, live, G.key_dim, G, DTYPE)
            values = load_tile(value_rows, live, G.value_dim, G, DTYPE)

            scores = _score(queries, keys, tl.full([QUERIES, KEYS], 0, tl.float32))
            if G.format == "auto":
                value_scales = None
                if G.latent:
                    scores = _score(latents, values, scores)
            else:
                value_scales = tl.load(scales + PAGE)
                scores *= tl.load(scales)[None, :]
                if G.latent:
                    scores += (
                        _score(latents, values, tl.full([QUERIES, KEYS], 0, tl.float32))
                        * value_scales[None, :]
                    )
            if is_edge:
                own = (position + place)[:, None]
                seen = _at_most(tl.minimum(own, stop - 1) - first, KEYS)
                if G.windowed:
                    seen &= _at_most(sink - 1 - first, KEYS) | ~_at_most(own - recent - first, KEYS)
                scores = tl.where(seen, scores, -float("inf"))
                if G.format != "auto":  # unmasked, their loads are four times as wide
                    value_scales = tl.where(live, value_scales, 0)
            top, total, sums = _fold(top, total, sums, scores, scale, values, value_scales)

        total = tl.where(total == 0, 1, total)
        result = join_planes(sums) * (1 / total)[:, None]
        if part < 0:
            token = tl.load(item + FIELDS + place, mask=asks, other=0).to(tl.int64)
            store_rows(out + (token * G.heads + head) * G.value_dim, result, asks, G.value_dim)
        else:
            vector = (part + place * splits + split).to(tl.int64) * G.heads + head
            store_rows(parts + vector * G.value_dim, result, asks, G.value_dim)
            tl.store(part_lse + vector, top + tl.log2(total), mask=asks)


@triton.jit(do_not_specialize=["merges"])
def _merge_kernel(
    out: Pointer, parts: Pointer, part_lse: Pointer, merges: Pointer,
    G: tl.constexpr, HEADS: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Weighs a token's partial results by their log-sum-exp, PARTS at a time, for HEADS heads."""
    token, own_first, own, shared_first, shared = load_fields(
        merges + tl.program_id(0) * MERGE_FIELDS, MERGE_FIELDS
    )
    if own > 0:
        head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
        first_column = tl.program_id(2) * COLUMNS
        columns = first_column + tl.arange(0, COLUMNS)[None, None, :]
        top, total = tl.full([HEADS], FLOOR, tl.float32), tl.full([HEADS], 0, tl.float32)
        sums = tl.full([HEADS, COLUMNS], 0, tl.float32)
        for first in range(0, own + shared, PARTS):
            place = first + tl.arange(0, PARTS)
            part = place + tl.where(place < own, own_first, shared_first - own)
            vector = part.to(tl.int64)[None, :] * G.heads + head[:, None]
            live = (place < own + shared)[None, :] & (head < G.heads)[:, None]
            lse = tl.load(part_lse + vector, mask=live, other=FLOOR)
            mask = live[:, :, None] & (columns < G.value_dim)
            results = tl.load(parts + vector[:, :, None] * G.value_dim + columns, mask=mask, other=0)
            new_top = tl.maximum(top, tl.max(lse, 1))
            decay, weights = tl.exp2(top - new_top), tl.exp2(lse - new_top[:, None])
            sums = sums * decay[:, None] + tl.sum(results * weights[:, :, None], 1)
            top, total = new_top, total * decay + tl.sum(weights, 1)
        rows = out + (token.to(tl.int64) * G.heads + head) * G.value_dim + first_column
        store_rows(rows, sums / tl.maximum(total, 1)[:, None], head < G.heads, G.value_dim - first_column)


@triton.jit
def _load_split(rows: Pointer, live: Block, DIM: tl.constexpr) -> Block:
    """192 columns are planes of 128 and 64, which saves a quarter of a padded dot."""
    MOST: tl.constexpr = padded(DIM // 2 + 1)
    planes = (load_rows(rows, live, DIM, MOST),)
    if DIM > MOST:
        planes += (load_rows(rows + MOST, live, DIM - MOST, padded(DIM - MOST)),)
    return planes


@triton.jit(do_not_specialize=["lse", "tokens", "key_count", "offset"])
def _dense_kernel(
    q: Pointer, k: Pointer, v: Pointer, out: Pointer, lse: Pointer, q_strides: Scalar, k_strides: Scalar,
    v_strides: Scalar, out_strides: Scalar, lse_stride: Scalar, tokens: Scalar, key_count: Scalar, offset: Scalar,
    scale: Scalar, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles of queries, heads). `out` and `lse` are the state that the softmax goes on from."""
    first_token, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES, tl.program_id(1).to(tl.int64)
    token = first_token + tl.arange(0, QUERIES)
    asks = token < tokens
    queries = _load_split(q + token.to(tl.int64) * q_strides[0] + head * q_strides[1], asks, KEY_DIM)
    out += token.to(tl.int64) * out_strides[0] + head * out_strides[1]
    lse += token * lse_stride + head
    top = tl.maximum(tl.load(lse, mask=asks, other=0) * LOG2_E, FLOOR, propagate_nan=tl.PropagateNan.ALL)
    total, sums = tl.full([QUERIES], 1, tl.float32), (load_rows(out, asks, VALUE_DIM, padded(VALUE_DIM)),)
    stop = tl.minimum(key_count, tl.minimum(first_token + QUERIES, tokens) + offset)
    for first in range(0, stop, KEYS):
        key = first + tl.arange(0, KEYS)
        keys = _load_split(k + key.to(tl.int64) * k_strides[0] + head * k_strides[1], key < stop, KEY_DIM)
        value_rows = v + key.to(tl.int64) * v_strides[0] + head * v_strides[1]
        values = (load_rows(value_rows, key < stop, VALUE_DIM, padded(VALUE_DIM)),)
        scores = _score(queries, keys, tl.full([QUERIES, KEYS], 0, tl.float32))
        if first + KEYS > tl.minimum(stop, first_token + offset + 1):
            seen = _at_most(tl.minimum(token + offset, stop - 1)[:, None] - first, KEYS)
            scores = tl.where(seen, scores, -float("inf"))
        top, total, sums = _fold(top, total, sums, scores, scale, values, None)
    store_rows(out, sums[0] * (1 / total)[:, None], asks, VALUE_DIM)
    tl.store(lse, tl.where(top == FLOOR, -float("inf"), (top + tl.log2(total)) / LOG2_E), mask=asks)


def attend_items(
    q: Tensor, q_latent: Tensor | None, results: Results, cache: PagedCache, items: Tensor, scale: float,
    tile: AttentionTile, programs: int | None = None,
) -> None:  # fmt: skip
    shape, width = cache.shape, items.shape[1] - plan.FIELDS
    rows = width * shape.heads // shape.kv_heads
    queries = min(padded(rows), tile.queries)
    latent = q if q_latent is None else q_latent
    _paged_kernel[(programs or shape.kv_heads * -(-rows // queries) * len(items),)](
        q, q.stride()[:2], latent, latent.stride()[:2], *results, cache.pool, cache.table, cache.table.stride(0),
        items, scale * LOG2_E.value, *shape.retention, cache.geometry, width, queries, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def merge(results: Results, cache: PagedCache, merges: Tensor) -> None:
    """Few tokens have many partial results each, and many tokens have few."""
    heads, parts = (1, 64) if len(results.out) <= 32 and not INTERPRETED else (8, 8)
    columns = min(128, padded(cache.shape.value_dim))
    grid = len(merges), -(-cache.shape.heads // heads), -(-cache.shape.value_dim // columns)
    _merge_kernel[grid](*results, merges, cache.geometry, heads, parts, columns)


def attend_dense(
    q: Tensor, k: Tensor, v: Tensor, scale: float, offset: int, out: Tensor, lse: Tensor, tile: AttentionTile
) -> None:
    tokens, heads, key_dim = q.shape
    _dense_kernel[-(-tokens // tile.queries), heads](
        q, k, v, out, lse, *(x.stride()[:2] for x in (q, k, v, out)), lse.stride(0), tokens, len(k), offset,
        scale * LOG2_E.value, key_dim, v.shape[-1], tile.queries, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
