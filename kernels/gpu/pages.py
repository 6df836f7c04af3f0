"""A layer's view of the arena, and the kernels that write, seal and read its pages."""

# pyright: reportArgumentType=none, reportAttributeAccessIssue=none, reportCallIssue=none
# pyright: reportAssignmentType=none, reportGeneralTypeIssues=none, reportOperatorIssue=none

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...configs.layout import AttentionShape
from ...configs.retention import pages_for
from ...configs.settings import CacheFormat
from ..backend import Batch, ExactParts, Region, Rope
from ..hadamard import hadamard
from .blocks import INTERPRETED, Block, Pointer, Scalar, load_rows, padded, store_rows
from .formats import PAGE, Geometry, join_planes, load_tile, locate, locate_first_token, locate_mean, rotate, store_tile

ELEMENTS = 1 << 16 if INTERPRETED else 2048  # that one program writes or reads
QUANTIZED = {"int8": (8, torch.int8), "fp8": (8, torch.float8_e4m3fn), "int4": (4, torch.int8)}


class Pages(NamedTuple):
    """As a kernel takes them."""

    pool: Tensor | None = None  # [pages, the layer's elements]
    table: Tensor | None = None
    table_stride: int | None = None
    geometry: Geometry | None = None


class PagedCache(NamedTuple):
    shape: AttentionShape
    pages: Pages
    # Only int4 has the rest.
    tail: Pages = Pages()
    first_token: Pages = Pages()
    rotation: Tensor | None = None  # turns the output back


def open_cache(region: Region, exact: ExactParts | None, cache_format: CacheFormat, dtype: torch.dtype) -> PagedCache:
    shape, pages = region.layer.shape, _open(region, cache_format, dtype)
    if exact is None:
        return PagedCache(shape, pages)
    rotation = hadamard(shape.value_dim).to(region.arena.device, dtype)
    return PagedCache(shape, pages, *(_open(part, "auto", dtype) for part in exact), rotation)


def _open(region: Region, cache_format: CacheFormat, dtype: torch.dtype) -> Pages:
    (layer, arena, table), shape = region, region.layer.shape
    bits, element = QUANTIZED.get(cache_format, (0, dtype))
    pool = arena[:, layer.offset : layer.offset + layer.nbytes].view(element)
    geometry = Geometry(
        *(shape.heads, shape.kv_heads, shape.key_dim, shape.value_dim, shape.latent),
        windowed=not shape.retention.is_full,
        bits=bits,
        fp8=cache_format == "fp8",
        planes=16 // bits if bits else 1,
        head_stride=shape.page_bytes(cache_format, 1) // shape.kv_heads,
        page_stride=pool.stride(0),
    )
    return Pages(pool, table, table.stride(0), geometry)


@triton.jit
def _turn(rows: Pointer, angles: Pointer, live: Block, ADJACENT: tl.constexpr, G: tl.constexpr) -> Block:
    """RoPE and, for a quantized cache, the Hadamard matrix."""
    HALF: tl.constexpr = G.key_dim // 2
    columns = tl.arange(0, padded(G.key_dim))[None, :]
    mask = live[:, None] & (columns < G.key_dim)
    if ADJACENT:
        partner, pair, leads = columns ^ 1, columns // 2, columns % 2 == 0
    else:
        partner, pair, leads = (columns + HALF) % G.key_dim, columns % HALF, columns < HALF
    own = tl.load(rows[:, None] + columns, mask=mask, other=0).to(tl.float32)
    other = tl.load(rows[:, None] + partner, mask=mask, other=0).to(tl.float32)
    cos = tl.load(angles[:, None] + pair, mask=mask, other=0)
    sin = tl.load(angles[:, None] + HALF + pair, mask=mask, other=0)
    x = own * cos + tl.where(leads, -other, other) * sin
    return rotate(x, G.key_dim) if G.bits else x


@triton.jit(do_not_specialize=["positions", "slots", "tokens", "table", "stride", "first_table", "first_stride"])
def _write_kernel(
    q: Pointer, k: Pointer, v: Pointer, turned: Pointer, q_strides: Scalar, k_strides: Scalar, v_strides: Scalar,
    angles: Pointer, positions: Pointer, slots: Pointer, tokens: Scalar,
    pool: Pointer, table: Pointer, stride: Scalar, TARGET: tl.constexpr,
    first_pool: Pointer, first_table: Pointer, first_stride: Scalar, FIRST: tl.constexpr,
    G: tl.constexpr, ADJACENT: tl.constexpr, VECTORS: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs take VECTORS keys and values each, and the rest take queries."""
    writers = (tokens * G.kv_heads + VECTORS - 1) // VECTORS
    writes = tl.program_id(0) < writers
    vector = tl.where(writes, tl.program_id(0), tl.program_id(0) - writers) * VECTORS + tl.arange(0, VECTORS)
    token = tl.where(writes, vector // G.kv_heads, vector // G.heads).to(tl.int64)
    head = tl.where(writes, vector % G.kv_heads, vector % G.heads).to(tl.int64)
    slot = tl.load(slots + token, mask=token < tokens, other=-1).to(tl.int64)
    position = tl.load(positions + token, mask=token < tokens, other=0)
    live = slot >= 0
    angles += position.to(tl.int64) * G.key_dim
    if writes:
        pages = tl.load(table + slot * stride + position // PAGE, mask=live, other=0)
        key = _turn(k + token * k_strides[0] + head * k_strides[1], angles, live, ADJACENT, G)
        source = v + token * v_strides[0] + head * v_strides[1]
        value = load_rows(source, live, G.value_dim, padded(G.value_dim))
        if G.bits == 4:
            value = rotate(value.to(tl.float32), G.value_dim)
            is_first = live & (position == 0)
            page = tl.load(first_table + slot * first_stride, mask=is_first, other=0)
            first_key, first_value = locate_first_token(first_pool, page, head, FIRST)
            store_rows(first_key, key, is_first, G.key_dim)
            store_rows(first_value, value, is_first, G.value_dim)
        keys, values, scales = locate(pool, pages, head, position, TARGET)
        store_tile(keys, scales, key, live, G.key_dim, TARGET)
        store_tile(values, scales + PAGE, value, live, G.value_dim, TARGET)
    else:
        query = _turn(q + token * q_strides[0] + head * q_strides[1], angles, live, ADJACENT, G)
        store_rows(turned + vector.to(tl.int64) * G.key_dim, query, token < tokens, G.key_dim)


@triton.jit(do_not_specialize=["seals", "table", "stride", "tail_table", "tail_stride"])
def _seal_kernel(
    seals: Pointer, pool: Pointer, table: Pointer, stride: Scalar, G: tl.constexpr,
    tail_pool: Pointer, tail_table: Pointer, tail_stride: Scalar, TAIL: tl.constexpr,
) -> None:  # fmt: skip
    """Quantizes one KV head of a page that has just filled. `seals` are (slot, tokens up to the page's end)."""
    slot, end = tl.load(seals + 2 * tl.program_id(0)).to(tl.int64), tl.load(seals + 2 * tl.program_id(0) + 1)
    if end > 0:
        head, index, tokens = tl.program_id(1), end // PAGE - 1, tl.arange(0, PAGE)
        page, tail = tl.load(table + slot * stride + index), tl.load(tail_table + slot * tail_stride + index)
        exact_keys, exact_values, _ = locate(tail_pool, tail, head, tokens, TAIL)
        counted = tokens + index > 0  # token 0 is unlike the others, and is read from its exact copy
        key = load_rows(exact_keys, counted, G.key_dim, padded(G.key_dim)).to(tl.float32)
        value = load_rows(exact_values, counted, G.value_dim, padded(G.value_dim))
        mean = (tl.sum(key, 0) / tl.where(index == 0, PAGE - 1, PAGE)).to(tl.bfloat16)
        columns = tl.arange(0, padded(G.key_dim))
        by_plane = columns % 4 * (G.key_dim // 4) + columns // 4
        tl.store(locate_mean(pool, page, head, G) + by_plane, mean, mask=columns < G.key_dim)
        keys, values, scales = locate(pool, page, head, tokens, G)
        store_tile(keys, scales, key - mean.to(tl.float32)[None, :], tokens >= 0, G.key_dim, G)
        store_tile(values, scales + PAGE, value, tokens >= 0, G.value_dim, G)


@triton.jit(do_not_specialize=["slot", "start", "tokens", "table", "stride"])
def _read_kernel(
    k: Pointer, v: Pointer, slot: Scalar, start: Scalar, tokens: Scalar,
    pool: Pointer, table: Pointer, stride: Scalar, G: tl.constexpr,
) -> None:  # fmt: skip
    """One KV head of one page."""
    head, token = tl.program_id(1), tl.program_id(0) * PAGE + tl.arange(0, PAGE)
    page, live = tl.load(table + slot.to(tl.int64) * stride + start // PAGE + tl.program_id(0)), token < tokens
    keys, values, key_scales, value_scales = load_tile(pool, (page,), head, start, live, G, k.dtype.element_ty)
    vector = token.to(tl.int64) * G.kv_heads + head
    store_rows(k + vector * G.key_dim, join_planes(keys) * key_scales[:, None], live, G.key_dim)
    store_rows(v + vector * G.value_dim, join_planes(values) * value_scales[:, None], live, G.value_dim)


def write_kv(q: Tensor, k: Tensor, v: Tensor, rope: Rope, cache: PagedCache, batch: Batch) -> Tensor:
    shape, tokens, turned = cache.shape, len(q), q.new_empty(q.shape)
    vectors = max(1, ELEMENTS // padded(max(shape.key_dim, shape.value_dim)))
    programs = -(-tokens * shape.kv_heads // vectors) + -(-tokens * shape.heads // vectors)
    _write_kernel[(programs,)](
        q, k, v, turned, q.stride()[:2], k.stride()[:2], v.stride()[:2], rope.table, batch.positions, batch.slots,
        tokens, *(cache.tail if cache.tail.geometry else cache.pages), *cache.first_token, cache.pages.geometry,
        rope.adjacent, vectors,
    )  # fmt: skip
    if cache.tail.geometry:
        seals = batch.work["seals"]
        _seal_kernel[len(seals), shape.kv_heads](seals, *cache.pages, *cache.tail)
    return turned


def read_kv(cache: PagedCache, slot: int, start: int, end: int, k: Tensor, v: Tensor) -> None:
    _read_kernel[pages_for(end - start), cache.shape.kv_heads](
        k, v, slot, start, end - start, *cache.pages, num_warps=8
    )
