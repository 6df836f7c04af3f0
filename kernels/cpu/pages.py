"""Writes and reads the cache, in each of its formats.

A layer's part of a page is [kv_heads, PAGE_TOKENS] records. A record is a token's key, then its value, and in
an 8-bit format then their two fp32 scales.
"""

import math
from typing import NamedTuple

from ...configs.retention import PAGE_TOKENS
from .launch import Bytes, Floats, Ints, Values, View
from .vectors import (
    LANES,
    as_floats,
    as_fp8,
    as_type_of,
    butterfly,
    copy,
    device_function,
    largest,
    load,
    maximum,
    splat,
    store,
)

FORMATS = {"auto": 0, "int8": 1, "fp8": 2}
EXACT, INT8, FP8 = FORMATS.values()


class Pages(NamedTuple):
    """Strides are in bytes. Keys and values have their own, so that two dense tensors can pose as pages."""

    keys: Bytes
    key_page_stride: int
    key_head_stride: int
    key_stride: int
    values: Bytes
    value_page_stride: int
    value_head_stride: int
    value_stride: int
    table: Ints
    table_stride: int
    format: int
    kv_heads: int
    key_dim: int
    value_dim: int


@device_function
def locate(pages: Pages, slot: int, head: int, position: int) -> tuple[Bytes, Bytes]:
    page, token = pages.table[slot * pages.table_stride + position // PAGE_TOKENS], position % PAGE_TOKENS
    return (
        pages.keys + page * pages.key_page_stride + head * pages.key_head_stride + token * pages.key_stride,
        pages.values
        + page * pages.value_page_stride
        + head * pages.value_head_stride
        + token * pages.value_stride,
    )


@device_function
def decode(pages: Pages, keys: Bytes, values: Bytes, count: int, out: Values, stride: int) -> None:
    """`count` records of one page, as rows of key then value in the model's dtype."""
    key_dim, value_dim = pages.key_dim, pages.value_dim
    for token in range(count):
        key, value, row = (
            keys + token * pages.key_stride,
            values + token * pages.value_stride,
            out + token * stride,
        )
        scales = as_floats(value + value_dim)
        if pages.format == EXACT:
            copy(as_type_of(key, out), row, key_dim, 1.0)
            copy(as_type_of(value, out), row + key_dim, value_dim, 1.0)
        elif pages.format == INT8:
            copy(key, row, key_dim, scales[0])
            copy(value, row + key_dim, value_dim, scales[1])
        else:
            copy(as_fp8(key), row, key_dim, scales[0])
            copy(as_fp8(value), row + key_dim, value_dim, scales[1])


@device_function
def _quantize(x: Floats, dim: int, cache_format: int, out: Bytes) -> float:
    peak = splat(1e-30)
    for i in range(0, dim, LANES):
        values = load(x + i, dim - i)
        peak = maximum(maximum(peak, values), 0 - values)
    scale = largest(peak) / (127 if cache_format == INT8 else 448)
    if cache_format == INT8:
        copy(x, out, dim, 1 / scale)
    else:
        copy(x, as_fp8(out), dim, 1 / scale)
    return scale


@device_function
def _hadamard(x: Floats, dim: int) -> None:
    size = dim & -dim
    for i in range(0, dim, LANES):
        store(x + i, butterfly(load(x + i), size) * (1 / math.sqrt(size)))
    step = LANES
    while step < size:
        for i in range(0, dim, LANES):
            if not i & step:
                a, b = load(x + i), load(x + i + step)
                store(x + i, a + b)
                store(x + i + step, a - b)
        step *= 2


class Write(NamedTuple):
    pages: Pages
    q: View
    k: View
    v: View
    out: Values  # [tokens, heads, key_dim]
    heads: int
    angles: Floats
    adjacent: int
    positions: Ints
    slots: Ints


@device_function
def _turn(job: Write, x: Values, position: int, out: Floats) -> None:
    dim, half = job.pages.key_dim, job.pages.key_dim // 2
    cosines = job.angles + position * dim
    if job.adjacent:
        copy(x, out, dim, 1.0)
        for i in range(half):
            a, b, cos, sin = out[2 * i], out[2 * i + 1], cosines[i], cosines[half + i]
            out[2 * i], out[2 * i + 1] = a * cos - b * sin, b * cos + a * sin
    else:
        for i in range(0, half, LANES):
            left, right = load(x + i, half - i), load(x + half + i, half - i)
            cos_i, sin_i = load(cosines + i, half - i), load(cosines + half + i, half - i)
            store(out + i, left * cos_i - right * sin_i, half - i)
            store(out + half + i, right * cos_i + left * sin_i, half - i)
    if job.pages.format != EXACT:
        _hadamard(out, dim)


def write_kv(job: Write, token: int, scratch: Bytes) -> None:
    pages, row, slot, position = job.pages, as_floats(scratch), job.slots[token], job.positions[token]
    if slot < 0:
        return
    for head in range(job.heads):
        _turn(job, job.q.data + token * job.q.stride + head * job.q.head_stride, position, row)
        copy(row, job.out + (token * job.heads + head) * pages.key_dim, pages.key_dim, 1.0)
    for head in range(pages.kv_heads):
        _turn(job, job.k.data + token * job.k.stride + head * job.k.head_stride, position, row)
        v = job.v.data + token * job.v.stride + head * job.v.head_stride
        key, value = locate(pages, slot, head, position)
        if pages.format == EXACT:
            copy(row, as_type_of(key, v), pages.key_dim, 1.0)
            copy(v, as_type_of(value, v), pages.value_dim, 1.0)
        else:
            scales = as_floats(value + pages.value_dim)
            scales[0] = _quantize(row, pages.key_dim, pages.format, key)
            copy(v, row, pages.value_dim, 1.0)
            scales[1] = _quantize(row, pages.value_dim, pages.format, value)


class Read(NamedTuple):
    pages: Pages
    slot: int
    start: int
    end: int
    out: Values  # [end - start, kv_heads, key_dim + value_dim]


def read_kv(job: Read, page: int, scratch: Bytes) -> None:
    pages, position = job.pages, job.start + page * PAGE_TOKENS
    width = pages.key_dim + pages.value_dim
    for head in range(pages.kv_heads):
        keys, values = locate(pages, job.slot, head, position)
        out = job.out + (page * PAGE_TOKENS * pages.kv_heads + head) * width
        decode(pages, keys, values, min(PAGE_TOKENS, job.end - position), out, pages.kv_heads * width)
