"""Writes and reads the cache, in each of its formats.

A layer's part of a page is [kv_heads, PAGE_TOKENS] records. A record is a token's key, then its value, and in
a quantized format then their two fp32 scales. With 4 bits, a head's records are followed by their mean key.
"""

import math
from typing import NamedTuple

from ...configs.retention import PAGE_TOKENS
from . import vectors as vec
from .jobs import Bytes, Floats, Ints, Values, View
from .vectors import LANES, copy, device_function, load, store

FORMATS = {"auto": 0, "int8": 1, "fp8": 2, "int4": 3}
EXACT, INT8, FP8, INT4 = FORMATS.values()


class Pages(NamedTuple):
    data: Bytes
    page_stride: int
    head_stride: int
    stride: int
    table: Ints
    table_stride: int
    format: int


class Cache(NamedTuple):
    kv_heads: int
    key_dim: int
    value_dim: int
    pages: Pages
    tail: Pages  # these two are only for INT4
    first_token: Pages


@device_function
def locate(pages: Pages, slot: int, head: int, position: int) -> Bytes:
    page = pages.table[slot * pages.table_stride + position // PAGE_TOKENS]
    return pages.data + page * pages.page_stride + head * pages.head_stride + position % PAGE_TOKENS * pages.stride


@device_function
def hadamard(x: Floats, dim: int) -> None:
    size = dim & -dim
    for i in range(0, dim, LANES):
        store(x + i, vec.butterfly(load(x + i), size) * (1 / math.sqrt(size)))
    step = LANES
    while step < size:
        for i in range(0, dim, LANES):
            if not i & step:
                a, b = load(x + i), load(x + i + step)
                store(x + i, a + b)
                store(x + i + step, a - b)
        step *= 2


@device_function
def _quantize(x: Floats, dim: int, cache_format: int, out: Bytes) -> float:
    """Returns the scale. With 4 bits, byte i holds the levels of values i and i + dim / 2."""
    peaks = vec.splat(1e-30)
    for i in range(0, dim, LANES):
        peaks = vec.maximum(vec.maximum(peaks, load(x + i, dim - i)), 0 - load(x + i, dim - i))
    scale = vec.largest(peaks) / (127 if cache_format == INT8 else 448 if cache_format == FP8 else 8)
    if cache_format == INT8:
        copy(x, out, dim, 1 / scale)
    elif cache_format == FP8:
        copy(x, vec.as_fp8(out), dim, 1 / scale)
    else:
        for i in range(0, dim // 2, LANES):
            low, high = vec.floor(load(x + i) / scale), vec.floor(load(x + i + dim // 2) / scale)
            store(out + i, vec.where(low > 7, 7, low) + 8 + vec.where(high > 7, 7, high) * 16, dim // 2 - i)
    return scale


@device_function
def _expand_nibbles(packed: Bytes, half: int, scale: float, mean: Bytes, centered: bool, out: Values) -> None:
    for i in range(0, half, LANES):
        both = load(packed + i, half - i)
        high = vec.floor(both * (1 / 16))
        low, high = (both - high * 16 - 7.5) * scale, (high + 0.5) * scale
        if centered:
            low += load(vec.as_bf16(mean) + i, half - i)
            high += load(vec.as_bf16(mean) + half + i, half - i)
        store(out + i, low, half - i)
        store(out + half + i, high, half - i)


@device_function
def decode(cache: Cache, pages: Pages, slot: int, head: int, start: int, count: int, out: Values, stride: int) -> None:
    """The first `count` records of the page at `start`, as rows of key then value in the model's dtype."""
    key_dim, value_dim, records = cache.key_dim, cache.value_dim, locate(pages, slot, head, start)
    for token in range(count):
        record, row = records + token * pages.stride, out + token * stride
        scales = vec.as_floats(record + pages.stride) + -2
        if pages.format == EXACT:
            vec.move(vec.as_type_of(record, out), row, key_dim + value_dim)
        elif pages.format == INT8:
            copy(record, row, key_dim, scales[0])
            copy(record + key_dim, row + key_dim, value_dim, scales[1])
        elif pages.format == FP8:
            copy(vec.as_fp8(record), row, key_dim, scales[0])
            copy(vec.as_fp8(record) + key_dim, row + key_dim, value_dim, scales[1])
        elif start + token == 0:
            vec.move(vec.as_type_of(locate(cache.first_token, slot, head, 0), out), row, key_dim + value_dim)
        else:
            _expand_nibbles(record, key_dim // 2, scales[0], records + PAGE_TOKENS * pages.stride, True, row)
            _expand_nibbles(record + key_dim // 2, value_dim // 2, scales[1], records, False, row + key_dim)


class Write(NamedTuple):
    cache: Cache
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
    dim, half = job.cache.key_dim, job.cache.key_dim // 2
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
    if job.cache.pages.format != EXACT:
        hadamard(out, dim)


def write_kv(job: Write, token: int, scratch: Bytes) -> None:
    cache, slot, position = job.cache, job.slots[token], job.positions[token]
    if slot < 0:
        return
    key_dim, value_dim, row = cache.key_dim, cache.value_dim, vec.as_floats(scratch)
    for head in range(job.heads):
        _turn(job, job.q.data + token * job.q.stride + head * job.q.head_stride, position, row)
        copy(row, job.out + (token * job.heads + head) * key_dim, key_dim, 1.0)
    pages = cache.tail if cache.pages.format == INT4 else cache.pages
    for head in range(cache.kv_heads):
        _turn(job, job.k.data + token * job.k.stride + head * job.k.head_stride, position, row)
        copy(job.v.data + token * job.v.stride + head * job.v.head_stride, row + key_dim, value_dim, 1.0)
        if cache.pages.format == INT4:
            hadamard(row + key_dim, value_dim)
        record = locate(pages, slot, head, position)
        if pages.format == EXACT:
            copy(row, vec.as_type_of(record, job.out), key_dim + value_dim, 1.0)
        else:
            scales = vec.as_floats(record + key_dim + value_dim)
            scales[0] = _quantize(row, key_dim, pages.format, record)
            scales[1] = _quantize(row + key_dim, value_dim, pages.format, record + key_dim)


def seal(job: Write, token: int, scratch: Bytes) -> None:
    """Quantizes the open page that a token has filled."""
    cache, slot, start = job.cache, job.slots[token], job.positions[token] + 1 - PAGE_TOKENS
    if slot < 0 or start % PAGE_TOKENS:
        return
    key_dim, width, row = cache.key_dim, cache.key_dim + cache.value_dim, vec.as_floats(scratch)
    first = 1 if start == 0 else 0  # token 0 is unlike the others, and would spoil their mean
    for head in range(cache.kv_heads):
        exact = vec.as_type_of(locate(cache.tail, slot, head, start), job.out)
        records = locate(cache.pages, slot, head, start)
        mean = vec.as_bf16(records + PAGE_TOKENS * cache.pages.stride)
        if first:
            vec.move(exact, vec.as_type_of(locate(cache.first_token, slot, head, 0), exact), width)
        for i in range(0, key_dim, LANES):
            sums = vec.splat(0)
            for other in range(first, PAGE_TOKENS):
                sums += load(exact + other * width + i)
            store(mean + i, sums / (PAGE_TOKENS - first))
        for other in range(PAGE_TOKENS):
            copy(exact + other * width, row, width, 1.0)
            for i in range(0, key_dim, LANES):
                store(row + i, load(row + i) - load(mean + i))
            record = records + other * cache.pages.stride
            scales = vec.as_floats(record + width // 2)
            scales[0] = _quantize(row, key_dim, INT4, record)
            scales[1] = _quantize(row + key_dim, cache.value_dim, INT4, record + key_dim // 2)


class Read(NamedTuple):
    cache: Cache
    slot: int
    start: int
    end: int
    out: Values  # [end - start, kv_heads, key_dim + value_dim]


def read_kv(job: Read, page: int, scratch: Bytes) -> None:
    cache, start = job.cache, job.start + page * PAGE_TOKENS
    width, count = cache.key_dim + cache.value_dim, min(PAGE_TOKENS, job.end - start)
    for head in range(cache.kv_heads):
        out = job.out + (page * PAGE_TOKENS * cache.kv_heads + head) * width
        decode(cache, cache.pages, job.slot, head, start, count, out, cache.kv_heads * width)
