"""The bytes of a page, and the kernels that write and read them.

A layer's slice holds one block for each KV head: keys [32, key_dim], then values [32, value_dim], and in an
8-bit format 32 key scales and 32 value scales.
"""

# pyright: reportArgumentType=none, reportAttributeAccessIssue=none, reportCallIssue=none
# pyright: reportAssignmentType=none, reportGeneralTypeIssues=none, reportOperatorIssue=none

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...configs.layout import AttentionShape, LayerSlice
from ...configs.retention import PAGE_TOKENS
from ..backend import Batch, Rope
from .blocks import INTERPRETED, Block, Pointer, Scalar, load_rows, padded, store_rows, widen

PAGE = tl.constexpr(PAGE_TOKENS)
EIGHT_BIT = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
ELEMENTS = 1 << 16 if INTERPRETED else 2048  # that one program writes or reads


@dataclass(frozen=True)
class Geometry:
    """What is compiled into a layer's kernels. Strides count the pool's elements."""

    format: str
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    latent: bool
    windowed: bool
    head_stride: int
    page_stride: int


class PagedCache(NamedTuple):
    shape: AttentionShape
    geometry: Geometry
    pool: Tensor  # [pages, the layer's elements]
    table: Tensor


def open_cache(
    layer: LayerSlice, arena: Tensor, table: Tensor, format: str, dtype: torch.dtype
) -> PagedCache:
    shape = layer.shape
    pool = arena[:, layer.offset : layer.offset + layer.nbytes].view(EIGHT_BIT.get(format, dtype))
    head_stride = shape.page_bytes(format, 1) // shape.kv_heads
    sizes = shape.heads, shape.kv_heads, shape.key_dim, shape.value_dim
    geometry = Geometry(
        format, *sizes, shape.latent, not shape.retention.is_full, head_stride, pool.stride(0)
    )
    return PagedCache(shape, geometry, pool, table)


@triton.jit
def locate(pool: Pointer, pages: Block, head: Block, positions: Block, G: tl.constexpr) -> Pointer:
    """Pointers to tokens' keys, values and key scales. A value's scale is PAGE scales after its key's."""
    tokens = positions % PAGE
    keys = pool + pages.to(tl.int64) * G.page_stride + head * G.head_stride
    values = keys + PAGE * G.key_dim
    scales = (values + PAGE * G.value_dim).to(tl.pointer_type(tl.float32))
    return keys + tokens * G.key_dim, values + tokens * G.value_dim, scales + tokens


@triton.jit
def load_tile(rows: Pointer, live: Block, DIM: tl.constexpr, G: tl.constexpr, DTYPE: tl.constexpr) -> Block:
    """Tokens' vectors, not yet scaled, as a tuple of planes: all columns, or the even and the odd ones."""
    if G.format == "auto":
        planes = (load_rows(rows, live, DIM, padded(DIM)),)
    else:
        words = load_rows(rows.to(tl.pointer_type(tl.int16)), live, DIM // 2, padded(DIM // 2))
        planes = widen(words, 0, G.format == "fp8", DTYPE), widen(words, 1, G.format == "fp8", DTYPE)
    return planes


@triton.jit
def load_planes(rows: Pointer, live: Block, DIM: tl.constexpr, G: tl.constexpr, DTYPE: tl.constexpr) -> Block:
    """Activations, in the planes that `load_tile` gives."""
    if G.format == "auto":
        planes = (load_rows(rows, live, DIM, padded(DIM)),)
    else:
        whole = load_rows(rows, live, DIM, 2 * padded(DIM // 2)).to(DTYPE)
        even, odd = whole.reshape(whole.shape[0], whole.shape[1] // 2, 2).split()
        planes = even, odd
    return planes


@triton.jit
def join_planes(planes: Block) -> Block:
    return planes[0] if len(planes) == 1 else tl.interleave(planes[0], planes[1])


@triton.jit
def _store_tile(
    rows: Pointer, scales: Pointer, x: Block, live: Block, DIM: tl.constexpr, G: tl.constexpr
) -> None:
    if G.format != "auto":
        x = x.to(tl.float32)
        # A maximum skips NaN and a sum does not: a broken vector must not read back as a finite one.
        scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) / (127 if G.format == "int8" else 448) + tl.sum(
            x * 0, 1
        )
        tl.store(scales, scale, mask=live)
        x *= 1 / scale[:, None]
        if G.format == "int8":
            x = tl.floor(x + 0.5)
    store_rows(rows, x.to(rows.dtype.element_ty), live, DIM)


@triton.jit
def _butterfly(x: Block, DISTANCE: tl.constexpr) -> Block:
    """Turns each pair (a, b) of columns that are DISTANCE apart into (a + b, a - b)."""
    pairs = x.reshape(x.shape[0] * x.shape[1] // (2 * DISTANCE), 2, DISTANCE)
    total = tl.sum(pairs, 1, keep_dims=True)
    return tl.where(tl.arange(0, 2)[None, :, None] == 0, total, total - 2 * pairs).reshape(x.shape)


@triton.jit
def _turn(rows: Pointer, angles: Pointer, live: Block, ADJACENT: tl.constexpr, G: tl.constexpr) -> Block:
    """RoPE and, for 8 bits, a Hadamard matrix on the largest power-of-two blocks that divide the vector."""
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
    if G.format != "auto":
        SIZE: tl.constexpr = G.key_dim & -G.key_dim
        for level in tl.static_range(10):
            if 1 << level < SIZE:
                x = _butterfly(x, 1 << level)
        x *= SIZE**-0.5
    return x


@triton.jit(do_not_specialize=["table", "table_stride", "positions", "slots", "tokens"])
def _write_kernel(
    q: Pointer, k: Pointer, v: Pointer, turned: Pointer, q_strides: Scalar, k_strides: Scalar, v_strides: Scalar,
    angles: Pointer, pool: Pointer, table: Pointer, table_stride: Scalar, positions: Pointer, slots: Pointer,
    tokens: Scalar, ADJACENT: tl.constexpr, G: tl.constexpr, VECTORS: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs take VECTORS keys and values each, and the rest take queries."""
    writers = (tokens * G.kv_heads + VECTORS - 1) // VECTORS
    writes = tl.program_id(0) < writers
    vector = tl.where(writes, tl.program_id(0), tl.program_id(0) - writers) * VECTORS + tl.arange(0, VECTORS)
    token = tl.where(writes, vector // G.kv_heads, vector // G.heads).to(tl.int64)
    head = tl.where(writes, vector % G.kv_heads, vector % G.heads).to(tl.int64)
    slot = tl.load(slots + token, mask=token < tokens, other=-1)
    position = tl.load(positions + token, mask=token < tokens, other=0)
    live = slot >= 0
    angles += position.to(tl.int64) * G.key_dim
    if writes:
        pages = tl.load(table + slot.to(tl.int64) * table_stride + position // PAGE, mask=live, other=0)
        key = _turn(k + token * k_strides[0] + head * k_strides[1], angles, live, ADJACENT, G)
        value = load_rows(
            v + token * v_strides[0] + head * v_strides[1], live, G.value_dim, padded(G.value_dim)
        )
        keys, values, scales = locate(pool, pages, head, position, G)
        _store_tile(keys, scales, key, live, G.key_dim, G)
        _store_tile(values, scales + PAGE, value, live, G.value_dim, G)
    else:
        query = _turn(q + token * q_strides[0] + head * q_strides[1], angles, live, ADJACENT, G)
        store_rows(turned + vector.to(tl.int64) * G.key_dim, query, token < tokens, G.key_dim)


@triton.jit(do_not_specialize=["table", "start", "tokens"])
def _read_kernel(
    k: Pointer, v: Pointer, pool: Pointer, table: Pointer, start: Scalar, tokens: Scalar,
    G: tl.constexpr, VECTORS: tl.constexpr,
) -> None:  # fmt: skip
    vector = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)
    live = vector < tokens * G.kv_heads
    position = start + vector // G.kv_heads
    pages = tl.load(table + position // PAGE, mask=live, other=0)
    keys, values, scales = locate(pool, pages, vector % G.kv_heads, position, G)
    key = load_rows(keys, live, G.key_dim, padded(G.key_dim)).to(tl.float32)
    value = load_rows(values, live, G.value_dim, padded(G.value_dim)).to(tl.float32)
    if G.format != "auto":
        key *= tl.load(scales, mask=live, other=0)[:, None]
        value *= tl.load(scales + PAGE, mask=live, other=0)[:, None]
    store_rows(k + vector * G.key_dim, key, live, G.key_dim)
    store_rows(v + vector * G.value_dim, value, live, G.value_dim)


def _vectors(shape: AttentionShape) -> int:
    return max(1, ELEMENTS // padded(max(shape.key_dim, shape.value_dim)))


def write_kv(q: Tensor, k: Tensor, v: Tensor, rope: Rope, cache: PagedCache, batch: Batch) -> Tensor:
    shape, tokens, vectors = cache.shape, len(q), _vectors(cache.shape)
    turned = q.new_empty(q.shape)
    programs = -(-tokens * shape.kv_heads // vectors) + -(-tokens * shape.heads // vectors)
    _write_kernel[(programs,)](
        q, k, v, turned, q.stride()[:2], k.stride()[:2], v.stride()[:2], rope.table, cache.pool, cache.table,
        cache.table.stride(0), batch.positions, batch.slots, tokens, rope.adjacent, cache.geometry, vectors,
    )  # fmt: skip
    return turned


def read_kv(cache: PagedCache, slot: int, start: int, end: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    shape, tokens, vectors = cache.shape, end - start, _vectors(cache.shape)
    k = cache.pool.new_empty(tokens, shape.kv_heads, shape.key_dim, dtype=dtype)
    v = cache.pool.new_empty(tokens, shape.kv_heads, shape.value_dim, dtype=dtype)
    grid = (-(-tokens * shape.kv_heads // vectors),)
    _read_kernel[grid](k, v, cache.pool, cache.table[slot], start, tokens, cache.geometry, vectors)
    return k, v
