"""The cache formats: where a page's bytes are, and how a tile of them is loaded and stored.

A layer's slice holds one block for each KV head: 32 keys, then 32 values. If they are quantized, 32 key scales
and 32 value scales follow, and for int4 the mean key. Such a tile is loaded as 16-bit words, and so comes in
planes: plane p of P has columns p, p + P, p + 2P and so on. An exact tile is one plane.
"""

# pyright: reportArgumentType=none, reportAttributeAccessIssue=none, reportCallIssue=none
# pyright: reportAssignmentType=none, reportGeneralTypeIssues=none, reportOperatorIssue=none

from dataclasses import dataclass

import triton
import triton.language as tl

from ...configs.retention import PAGE_TOKENS
from .blocks import Block, Pointer, Scalar, load_rows, padded, store_rows, widen

PAGE = tl.constexpr(PAGE_TOKENS)


@dataclass(frozen=True)
class Geometry:
    """What is compiled into a layer's kernels. Strides count a pool's elements: activations, or else bytes."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    latent: bool
    windowed: bool
    bits: int  # 0 if exact
    fp8: bool
    planes: int
    head_stride: int
    page_stride: int


@triton.jit
def locate(pool: Pointer, pages: Block, head: Block, positions: Block, G: tl.constexpr) -> Pointer:
    """Pointers to tokens' keys, values and key scales. A value's scale is PAGE scales after its key's."""
    KEY: tl.constexpr = G.key_dim // 2 if G.bits == 4 else G.key_dim
    VALUE: tl.constexpr = G.value_dim // 2 if G.bits == 4 else G.value_dim
    tokens = positions % PAGE
    block = pool + pages.to(tl.int64) * G.page_stride + head * G.head_stride
    scales = (block + PAGE * (KEY + VALUE)).to(tl.pointer_type(tl.float32))
    return block + tokens * KEY, block + PAGE * KEY + tokens * VALUE, scales + tokens


@triton.jit
def locate_mean(pool: Pointer, page: Scalar, head: Scalar, G: tl.constexpr) -> Pointer:
    """It ends the block, plane by plane."""
    end = pool + page.to(tl.int64) * G.page_stride + (head + 1) * G.head_stride
    return end.to(tl.pointer_type(tl.bfloat16)) - G.key_dim


@triton.jit
def locate_first_token(pool: Pointer, page: Block, head: Block, G: tl.constexpr) -> Pointer:
    """Token 0's exact key and value, which int4 keeps in another lane."""
    key = pool + page.to(tl.int64) * G.page_stride + head * (G.key_dim + G.value_dim)
    return key, key + G.key_dim


@triton.jit
def _unpack(rows: Pointer, live: Block, DIM: tl.constexpr, G: tl.constexpr, DTYPE: tl.constexpr) -> Block:
    PLANES: tl.constexpr = G.planes
    words = load_rows(rows.to(tl.pointer_type(tl.int16)), live, DIM // PLANES, padded(DIM // PLANES))
    planes = ()
    for plane in tl.static_range(PLANES):
        planes += (widen(words, plane, G.bits, G.fp8, DTYPE),)
    return planes


@triton.jit
def load_tile(
    pool: Pointer, pages: Scalar, head: Scalar, first: Scalar, live: Block, G: tl.constexpr, DTYPE: tl.constexpr
) -> Block:  # fmt: skip
    """Planes of keys and of values, then the scales of both, from a tuple of page ids.

    Vectors that are not live read as finite, whatever their bytes. Their scales do not, since unmasked loads
    are wider.
    """
    KEYS: tl.constexpr = live.shape[0]
    positions = tl.arange(0, KEYS) + (first if KEYS < PAGE else 0)
    page_of = tl.arange(0, KEYS) // PAGE
    ids = tl.full([KEYS], 0, tl.int32) + pages[0]
    for page in tl.static_range(1, len(pages)):
        ids = tl.where(page_of == page, pages[page], ids)
    key_rows, value_rows, scales = locate(pool, ids, head, positions, G)
    if G.bits == 0:
        keys = (load_rows(key_rows, live, G.key_dim, padded(G.key_dim)),)
        values = (load_rows(value_rows, live, G.value_dim, padded(G.value_dim)),)
        key_scales = tl.full([KEYS], 1, tl.float32)
        value_scales = key_scales
    else:
        keys, values = _unpack(key_rows, live, G.key_dim, G, DTYPE), _unpack(value_rows, live, G.value_dim, G, DTYPE)
        key_scales, value_scales = tl.load(scales), tl.load(scales + PAGE)
    if G.bits == 4:
        WORDS: tl.constexpr = G.key_dim // 4
        columns, differences, keys = tl.arange(0, padded(WORDS)), keys, ()
        for plane in tl.static_range(4):
            means = tl.full(differences[plane].shape, 0, DTYPE)
            for page in tl.static_range(len(pages)):
                pointers = locate_mean(pool, pages[page], head, G) + plane * WORDS + columns
                mean = tl.load(pointers, mask=columns < WORDS, other=0).to(DTYPE)
                means = tl.where(page_of[:, None] >= page, mean[None, :], means)
            keys += (differences[plane] * key_scales.to(DTYPE)[:, None] + means,)
        key_scales = tl.full([KEYS], 1, tl.float32)
    return keys, values, key_scales, value_scales


@triton.jit
def _halve(x: Block) -> Block:
    return x.reshape(x.shape[0], x.shape[1] // 2, 2).split()


@triton.jit
def load_planes(rows: Pointer, live: Block, DIM: tl.constexpr, G: tl.constexpr, DTYPE: tl.constexpr) -> Block:
    """Exact vectors, in the planes that `load_tile` gives."""
    whole = load_rows(rows, live, DIM, G.planes * padded(DIM // G.planes)).to(DTYPE)
    planes = (whole,)
    if G.planes >= 2:
        even, odd = _halve(whole)
        planes = even, odd
    if G.planes == 4:
        first, third = _halve(planes[0])
        second, fourth = _halve(planes[1])
        planes = first, second, third, fourth
    return planes


@triton.jit
def join_planes(planes: Block) -> Block:
    if len(planes) == 4:
        planes = tl.interleave(planes[0], planes[2]), tl.interleave(planes[1], planes[3])
    return planes[0] if len(planes) == 1 else tl.interleave(planes[0], planes[1])


@triton.jit
def _butterfly(x: Block, DISTANCE: tl.constexpr) -> Block:
    """Turns each pair (a, b) of columns that are DISTANCE apart into (a + b, a - b)."""
    pairs = x.reshape(x.shape[0] * x.shape[1] // (2 * DISTANCE), 2, DISTANCE)
    total = tl.sum(pairs, 1, keep_dims=True)
    return tl.where(tl.arange(0, 2)[None, :, None] == 0, total, total - 2 * pairs).reshape(x.shape)


@triton.jit
def rotate(x: Block, DIM: tl.constexpr) -> Block:
    """fp32 rows times the matrix of kernels/hadamard.py."""
    SIZE: tl.constexpr = DIM & -DIM
    for level in tl.static_range(10):
        if 1 << level < SIZE:
            x = _butterfly(x, 1 << level)
    return x * SIZE**-0.5


@triton.jit
def store_tile(rows: Pointer, scales: Pointer, x: Block, live: Block, DIM: tl.constexpr, G: tl.constexpr) -> None:
    if G.bits:
        x = x.to(tl.float32)
        LARGEST: tl.constexpr = 448 if G.fp8 else 127 if G.bits == 8 else 8
        scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) / LARGEST
        # A maximum skips NaN and a sum does not: a broken vector must not read back as a finite one.
        tl.store(scales, scale + tl.sum(x * 0, 1), mask=live)
        x *= 1 / scale[:, None]
    if G.bits == 4:
        levels = tl.clamp(tl.floor(x) + 8, 0, 15).to(tl.int32).reshape(x.shape[0], x.shape[1] // 4, 4)
        words = tl.sum(levels << 4 * tl.arange(0, 4), 2).to(tl.int16)
        store_rows(rows.to(tl.pointer_type(tl.int16)), words, live, DIM // 4)
    else:
        if G.bits and not G.fp8:
            x = tl.floor(x + 0.5)
        store_rows(rows, x.to(rows.dtype.element_ty), live, DIM)
