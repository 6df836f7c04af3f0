"""Paged attention, and the merge of its partial results.

Decode, prefill, shared prefixes and absorbed MLA are one kernel with different items and tiles. A tile's rows
are (token, query head) pairs of one KV head, so each key is loaded once for all of them.
"""

# pyright: reportArgumentType=none, reportAttributeAccessIssue=none, reportCallIssue=none
# pyright: reportAssignmentType=none, reportGeneralTypeIssues=none, reportOperatorIssue=none

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...configs.layout import AttentionShape
from . import plan
from .blocks import INTERPRETED, Block, Pointer, Scalar, load_fields, padded, store_rows
from .formats import PAGE, join_planes, load_planes, load_tile, locate, locate_first_token
from .launches import AttentionTile
from .pages import PagedCache
from .softmax import FLOOR, HIDDEN, LOG2_E, at_most, fold, score

TOTAL, FIELDS, MERGE_FIELDS = map(tl.constexpr, (plan.TOTAL, plan.FIELDS, plan.MERGE_FIELDS))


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


class Queries(NamedTuple):
    """A tile of an item's queries, inside the kernel."""

    planes: Block
    latents: Block  # planes too
    positions: Block  # [queries, 1]
    first: Scalar  # the item's first position
    last: Scalar  # and the last key that it reads
    kv_head: Scalar
    scale: Scalar
    sink: Scalar
    recent: Scalar


@triton.jit
def _visible(q: Block, first: Scalar, last: Block, KEYS: tl.constexpr, G: tl.constexpr) -> Block:
    """Which of the keys from `first` on each query sees, up to its own `last`."""
    seen = at_most(last - first, KEYS)
    if G.windowed:
        seen &= at_most(q.sink - 1 - first, KEYS) | ~at_most(q.positions - q.recent - first, KEYS)
    return seen


@triton.jit
def _find_tile(
    q: Block, table: Pointer, start: Scalar, gap: Scalar, tile: Scalar, KEYS: tl.constexpr, G: tl.constexpr
) -> Scalar:
    """A tile's first key and its page ids. Tiles count from `start`, and skip `gap` of them after the sink."""
    first = start // PAGE * PAGE + tile * KEYS
    if G.windowed:
        first += tl.where(first < q.sink, 0, gap) * KEYS
    # The last page stands in for later and dropped ones, whose ids may be anything.
    pages = ()
    for page in tl.static_range((KEYS + PAGE - 1) // PAGE):
        index = first // PAGE + page
        is_held = index * PAGE <= q.last
        if G.windowed:
            is_held &= (index * PAGE < q.sink) | (index * PAGE + PAGE > q.first - q.recent + 1)
        pages += (tl.load(table + tl.where(is_held, index, q.last // PAGE)),)
    return first, pages


@triton.jit
def _fold_pages(
    state: Block, q: Block, pool: Pointer, table: Pointer, start: Scalar, split: Scalar, splits: Scalar,
    KEYS: tl.constexpr, G: tl.constexpr,
) -> Block:  # fmt: skip
    """One split of the keys from `start` on. With int4, only those before each query's page, and not token 0."""
    lasts, all_see, stop = tl.minimum(q.positions, q.last), tl.minimum(q.first, q.last) + 1, q.last + 1
    if G.bits == 4:
        lasts, all_see = tl.minimum(q.positions // PAGE * PAGE - 1, q.last), q.first // PAGE * PAGE
        stop = tl.maximum(q.last // PAGE * PAGE, all_see)
    gap, oldest = 0, q.first - q.recent + 1
    if G.windowed:
        gap = tl.maximum(tl.minimum(oldest, stop) // KEYS - (q.sink + KEYS - 1) // KEYS, 0)
    tiles = tl.maximum((stop - start + KEYS - 1) // KEYS - gap, 0)
    begin, end = tiles * split // splits, tiles * (split + 1) // splits
    # Page ids are fetched a tile ahead. Inside the pipeline they would use up one of its stages.
    ahead = _find_tile(q, table, start, gap, begin, KEYS, G)
    for tile in range(begin, end):
        first, pages = ahead
        ahead = _find_tile(q, table, start, gap, tile + 1, KEYS, G)
        key = first + tl.arange(0, KEYS)
        # Loads are masked as well as scores, since stale bytes may be NaN. Only tiles at an edge mask scores.
        live, is_edge = key < stop, first + KEYS > all_see
        if G.windowed:
            live &= (key < q.sink) | (key >= oldest)
            is_edge |= first <= q.last - q.recent
        if G.bits == 4:
            is_edge |= first == 0
        keys, values, key_scales, value_scales = load_tile(pool, pages, q.kv_head, first, live, G, q.planes[0].dtype)
        scores = score(q.planes, keys) * key_scales[None, :]
        if G.latent:
            scores += score(q.latents, values) * value_scales[None, :]
        if is_edge:
            seen = _visible(q, first, lasts, KEYS, G)
            if G.bits == 4:
                seen &= ~at_most(-first, KEYS)
            scores = tl.where(seen, scores, HIDDEN)
            if G.bits:
                value_scales = tl.where(live, value_scales, 0)
        state = fold(state, scores, q.scale, values, value_scales)
    return state


@triton.jit
def _fold_exact(
    state: Block, q: Block, keys: Pointer, values: Pointer, live: Block, seen: Block, G: tl.constexpr
) -> Block:
    DTYPE: tl.constexpr = q.planes[0].dtype
    scores = tl.where(seen, score(q.planes, load_planes(keys, live, G.key_dim, G, DTYPE)), HIDDEN)
    return fold(state, scores, q.scale, load_planes(values, live, G.value_dim, G, DTYPE), None)


@triton.jit
def _fold_exact_parts(
    state: Block, q: Block, tail_pool: Pointer, tail_table: Pointer, first_pool: Pointer, first_table: Pointer,
    G: tl.constexpr, TAIL: tl.constexpr, FIRST: tl.constexpr,
) -> Block:  # fmt: skip
    """What int4 keeps exact: token 0, and each query's own page."""
    tokens = tl.arange(0, 16)
    keys, values = locate_first_token(first_pool, tl.load(first_table) + tokens * 0, q.kv_head, FIRST)
    seen = _visible(q, 0, tl.where(q.positions < PAGE, -1, 0), 16, G)
    state = _fold_exact(state, q, keys, values, tokens == 0, seen, G)
    for index in tl.range(q.first // PAGE, q.last // PAGE + 1, num_stages=1):
        key = index * PAGE + tl.arange(0, PAGE)
        key_rows, value_rows, _ = locate(tail_pool, tl.load(tail_table + index), q.kv_head, key, TAIL)
        own = _visible(q, index * PAGE, tl.where(q.positions // PAGE == index, q.positions, -1), PAGE, G)
        state = _fold_exact(state, q, key_rows, value_rows, key <= q.last, own, G)
    return state


@triton.jit
def _rows(item: Pointer, first: Scalar, kv_head: Scalar, QUERIES: tl.constexpr, GROUP: tl.constexpr) -> Block:
    """Each row's place among the item's tokens, and its query head.

    A slot's sign is a zero that the compiler cannot see, so it keeps no row's address in a register for later.
    """
    row = first + (tl.load(item, volatile=True) >> 31) + tl.arange(0, QUERIES)
    return row // GROUP, kv_head * GROUP + row % GROUP


@triton.jit(
    do_not_specialize=[
        *("items", "sink", "recent", "table", "stride"),
        *("tail_table", "tail_stride", "first_table", "first_stride"),
    ]
)
def _paged_kernel(
    q: Pointer, q_strides: Scalar, latent: Pointer, latent_strides: Scalar, items: Pointer,
    out: Pointer, parts: Pointer, part_lse: Pointer, scale: Scalar, sink: Scalar, recent: Scalar,
    pool: Pointer, table: Pointer, stride: Scalar, G: tl.constexpr,
    tail_pool: Pointer, tail_table: Pointer, tail_stride: Scalar, TAIL: tl.constexpr,
    first_pool: Pointer, first_table: Pointer, first_stride: Scalar, FIRST: tl.constexpr,
    WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """An item is one task for each KV head and tile of its queries. A program takes one task, or several."""
    GROUP: tl.constexpr = G.heads // G.kv_heads
    TASKS: tl.constexpr = G.kv_heads * ((WIDTH * GROUP + QUERIES - 1) // QUERIES)
    PLANES: tl.constexpr = G.planes
    GIVEN: tl.constexpr = q.dtype.element_ty
    # A weight times a value's scale would underflow fp16.
    DTYPE: tl.constexpr = tl.bfloat16 if G.bits and GIVEN.is_fp16() else GIVEN
    tasks = tl.load(items + TOTAL) * TASKS
    # Hoisting addresses out of this loop would cost the inner one its registers.
    for task in tl.range(tl.program_id(0), tasks, tl.num_programs(0), disable_licm=True):
        item = items + task // TASKS * (FIELDS + WIDTH)
        slot, count, position, start, stop, split, splits, part = load_fields(item, TOTAL)
        kv_head, first_row = task % G.kv_heads, task % TASKS // G.kv_heads * QUERIES
        place, head = _rows(item, first_row, kv_head, QUERIES, GROUP)
        token, asks = tl.load(item + FIELDS + place, mask=place < count, other=0).to(tl.int64), place < count
        head, slot = head.to(tl.int64), slot.to(tl.int64)
        planes = load_planes(q + token * q_strides[0] + head * q_strides[1], asks, G.key_dim, G, DTYPE)
        latents = planes
        if G.latent:
            rows = latent + token * latent_strides[0] + head * latent_strides[1]
            latents = load_planes(rows, asks, G.value_dim, G, DTYPE)
        positions = (position + place)[:, None]
        queries = Queries(planes, latents, positions, position, stop - 1, kv_head, scale, sink, recent)

        sums = (tl.full([QUERIES, padded(G.value_dim // PLANES)], 0, tl.float32),) * PLANES
        state = tl.full([QUERIES], FLOOR, tl.float32), tl.full([QUERIES], 0, tl.float32), sums
        start = tl.where(first_row < count * GROUP, start, stop)  # a tile of no queries reads no keys
        state = _fold_pages(state, queries, pool, table + slot * stride, start, split, splits, KEYS, G)
        if G.bits == 4:  # noqa: SIM102 (only the outer test is a constant)
            if (split == 0) & (position < stop):
                tables = tail_table + slot * tail_stride, first_table + slot * first_stride
                state = _fold_exact_parts(state, queries, tail_pool, tables[0], first_pool, tables[1], G, TAIL, FIRST)

        top, total, sums = state
        total = tl.where(total == 0, 1, total)
        result = join_planes(sums) * (1 / total)[:, None]
        place, head = _rows(item, first_row, kv_head, QUERIES, GROUP)
        asks = place < count
        if part < 0:
            vector = tl.load(item + FIELDS + place, mask=asks, other=0) * G.heads + head
            store_rows(out + vector.to(tl.int64) * G.value_dim, result, asks, G.value_dim)
        else:
            vector = (part + place * splits + split) * G.heads + head
            store_rows(parts + vector.to(tl.int64) * G.value_dim, result, asks, G.value_dim)
            tl.store(part_lse + vector, top + tl.log2(total), mask=asks)


@triton.jit(do_not_specialize=["merges"])
def _merge_kernel(
    out: Pointer, parts: Pointer, part_lse: Pointer, merges: Pointer,
    G: tl.constexpr, HEADS: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Weighs a token's partial results by their log-sum-exp, PARTS at a time, for HEADS heads."""
    token, own_first, own, shared_first, shared = load_fields(merges + tl.program_id(0) * MERGE_FIELDS, MERGE_FIELDS)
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


def attend_items(
    q: Tensor, q_latent: Tensor | None, results: Results, cache: PagedCache, items: Tensor, scale: float,
    tile: AttentionTile, programs: int | None = None,
) -> None:  # fmt: skip
    shape, width = cache.shape, items.shape[1] - plan.FIELDS
    rows = width * shape.heads // shape.kv_heads
    queries = min(padded(rows), tile.queries)
    latent = q if q_latent is None else q_latent
    _paged_kernel[(programs or shape.kv_heads * -(-rows // queries) * len(items),)](
        q, q.stride()[:2], latent, latent.stride()[:2], items, *results, scale * LOG2_E.value, *shape.retention,
        *cache.pages, *cache.tail, *cache.first_token, width, queries, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def merge(results: Results, cache: PagedCache, merges: Tensor) -> None:
    """Few tokens have many partial results each, and many tokens have few."""
    heads, parts = (1, 64) if len(results.out) <= 32 and not INTERPRETED else (8, 8)
    columns = min(128, padded(cache.shape.value_dim))
    grid = len(merges), -(-cache.shape.heads // heads), -(-cache.shape.value_dim // columns)
    _merge_kernel[grid](*results, merges, cache.pages.geometry, heads, parts, columns)
