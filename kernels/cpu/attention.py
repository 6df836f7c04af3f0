"""One online-softmax core for prefill, decode, shared prefixes and dense blocks.

A task is a piece of the plan (some queries, a range of keys) and a KV head. It brings a block of pages into
panels, and runs all of its rows, which are queries times the KV head's query heads, over them.
"""

import math
from typing import NamedTuple

from ...configs.retention import PAGE_TOKENS
from .launch import Bytes, Floats, Ints, Values, View
from .pages import EXACT, Pages, decode, locate
from .panels import PANEL, TILE_ROWS, interleave, multiply, transpose
from .plan import PIECE_FIELDS
from .vectors import (
    LANES,
    as_floats,
    as_type_of,
    copy,
    device_function,
    exp2,
    is_given,
    itemsize,
    lane_numbers,
    largest,
    load,
    maximum,
    prefetch,
    splat,
    store,
    total,
    where,
)

BLOCK = 128  # keys
LOG2_E = math.log2(math.e)
LOWEST = -1e30  # stands for -inf where two may be subtracted

assert PAGE_TOKENS == PANEL, "a page's keys are the columns of one panel"


class Attend(NamedTuple):
    pages: Pages
    heads: int
    sink: int
    recent: int
    q: View
    q_latent: View
    positions: Ints
    pieces: Ints
    queries: Ints
    out: Values  # [tokens, heads, value_dim]
    part_count: int
    parts: Floats  # [parts, heads, value_dim]
    part_lse: Floats  # [parts, heads]
    resume: int  # the parts already hold results to continue from
    scale: float


@device_function
def _round_up(count: int) -> int:
    return (count + PANEL - 1) & -PANEL


@device_function
def _stage(
    pages: Pages,
    keys: Bytes,
    values: Bytes,
    count: int,
    depth: int,
    key_panel: Values,
    value_panels: Values,
    spare: Values,
) -> None:
    """Puts a page's first `count` tokens into panels. The values of the others become 0, whatever they held."""
    k, k_stride = as_type_of(keys, spare), pages.key_stride // itemsize(spare)
    v, v_stride = as_type_of(values, spare), pages.value_stride // itemsize(spare)
    if pages.format != EXACT or count < PAGE_TOKENS or (pages.key_dim | pages.value_dim) % PANEL:
        k_stride = v_stride = _round_up(pages.key_dim + pages.value_dim)
        k, v = spare, spare + pages.key_dim
        for i in range(count * k_stride, PAGE_TOKENS * k_stride, LANES):
            store(spare + i, 0)
        decode(pages, keys, values, count, spare, k_stride)
    per_word = 4 // itemsize(spare)
    for token in range(0, PAGE_TOKENS, LANES):
        for i in range(0, depth, LANES * per_word):
            transpose(k + token * k_stride + i, k_stride, key_panel + i * PANEL + token * per_word)
        for i in range(0, pages.value_dim, PANEL):
            for pair in range(token, token + LANES, 2):
                interleave(v + pair * v_stride + i, v_stride, value_panels + i * BLOCK + pair * PANEL)


@device_function
def _softmax(scores: Floats, count: int, scale: float, state: Floats, width: int, weights: Values) -> None:
    """Folds a row of scores into its state: [width] sums of values, [LANES] sums of weights, the top score."""
    even = odd = splat(LOWEST)
    for i in range(0, count, PANEL):
        even, odd = maximum(even, load(scores + i)), maximum(odd, load(scores + i + LANES))
    old_top = state[width + LANES]
    top = max(old_top, largest(maximum(even, odd)))
    if top > old_top:
        state[width + LANES] = top
        decay = exp2(splat(old_top - top) * scale)
        for i in range(0, width + LANES, LANES):
            store(state + i, load(state + i) * decay)
    mass = load(state + width)
    for i in range(0, count, PANEL):
        even = exp2((load(scores + i) - top) * scale, weights)
        odd = exp2((load(scores + i + LANES) - top) * scale, weights)
        mass += even + odd
        store(weights + i, even)
        store(weights + i + LANES, odd)
    store(state + width, mass)


@device_function
def _hide(scores: Floats, start: int, end: int) -> None:
    for i in range(start & -LANES, end, LANES):
        lanes = lane_numbers() + i
        store(
            scores + i,
            where(lanes < start, load(scores + i), where(lanes < end, -math.inf, load(scores + i))),
        )


def attend(job: Attend, task: int, scratch: Bytes) -> None:
    pages = job.pages
    index, kv_head = divmod(task, pages.kv_heads)
    piece = job.pieces + index * PIECE_FIELDS
    tokens, slot, end, first_part = job.queries + piece[0], piece[2], piece[4], piece[0]
    group = job.heads // pages.kv_heads
    rows = piece[1] * group
    if rows == 0:
        return
    # For MLA the whole record is the key.
    depth = pages.key_dim + (pages.value_dim if is_given(job.q_latent.data) else 0)
    q_stride, width = _round_up(depth), _round_up(pages.value_dim)
    state_stride = width + 2 * LANES

    scores = as_floats(scratch)  # [TILE_ROWS, BLOCK]
    states = scores + TILE_ROWS * BLOCK  # [rows, state_stride]
    weights = as_type_of(states + rows * state_stride, job.out)  # [TILE_ROWS, BLOCK]
    q = weights + TILE_ROWS * BLOCK  # [rows, q_stride]
    key_panels = q + rows * q_stride
    value_panels = key_panels + BLOCK * q_stride
    spare = value_panels + BLOCK * width
    positions = as_type_of(spare + (PAGE_TOKENS + 1) * (q_stride + width), job.positions)  # [rows]

    earliest, latest = job.positions[tokens[0]], job.positions[tokens[0]]
    for row in range(rows):
        token, head = tokens[row // group], kv_head * group + row % group
        positions[row] = job.positions[token]
        earliest, latest = min(earliest, positions[row]), max(latest, positions[row])
        copy(
            job.q.data + token * job.q.stride + head * job.q.head_stride,
            q + row * q_stride,
            pages.key_dim,
            1.0,
        )
        latent = job.q_latent.data + token * job.q_latent.stride + head * job.q_latent.head_stride
        copy(latent, q + row * q_stride + pages.key_dim, depth - pages.key_dim, 1.0)
        state, part = states + row * state_stride, (first_part + row // group) * job.heads + head
        for i in range(0, width + LANES, LANES):
            store(state + i, 0)
        state[width + LANES] = LOWEST
        if job.resume and job.part_lse[part] > -math.inf:
            copy(job.parts + part * pages.value_dim, state, pages.value_dim, 1.0)
            state[width], state[width + LANES] = 1, job.part_lse[part] / job.scale

    # The pages between the sinks and the earliest window are no longer held.
    sinks_end, window_start = _round_up(job.sink), (earliest - job.recent + 1) & -PAGE_TOKENS
    start, end = piece[3], min(end, latest + 1)
    while True:
        if sinks_end <= start < window_start:
            start = window_start
        stop = min(start + BLOCK, end)
        if start < sinks_end < window_start:
            stop = min(stop, sinks_end)
        if start >= stop:
            break
        for key in range(0, stop - start, PAGE_TOKENS):
            keys, values = locate(pages, slot, kv_head, start + key)
            if start + key + PAGE_TOKENS < end:
                ahead = locate(pages, slot, kv_head, start + key + PAGE_TOKENS)[0]
                for i in range(0, pages.key_head_stride, 64):
                    prefetch(ahead + i)
            count = min(PAGE_TOKENS, stop - start - key)
            _stage(
                pages,
                keys,
                values,
                count,
                depth,
                key_panels + key * q_stride,
                value_panels + key * PANEL,
                spare,
            )

        tiles = -(-rows // TILE_ROWS)
        for tile in range(tiles):
            first = rows * tile // tiles
            height = rows * (tile + 1) // tiles - first
            seen = 0
            for row in range(first, first + height):
                seen = max(seen, min(positions[row] + 1, stop) - start)
            seen = _round_up(seen)
            if seen == 0:
                continue
            for key in range(0, seen, PANEL):
                multiply(
                    q + first * q_stride,
                    q_stride,
                    height,
                    key_panels + key * q_stride,
                    depth,
                    scores + key,
                    BLOCK,
                    False,
                    scratch,
                    0,
                )
            for row in range(height):
                line, position = scores + row * BLOCK, positions[first + row]
                if min(position + 1, stop) - start < seen:
                    _hide(line, max(min(position + 1, stop) - start, 0), seen)
                if position - job.recent >= start:
                    _hide(line, max(job.sink - start, 0), min(position - job.recent + 1 - start, seen))
                state = states + (first + row) * state_stride
                _softmax(line, seen, job.scale * LOG2_E, state, width, weights + row * BLOCK)
            for i in range(0, width, PANEL):
                multiply(
                    weights,
                    BLOCK,
                    height,
                    value_panels + i * BLOCK,
                    seen,
                    states + first * state_stride + i,
                    state_stride,
                    True,
                    scratch,
                    0,
                )
        start = stop

    for row in range(rows):
        state, head = states + row * state_stride, kv_head * group + row % group
        mass = total(load(state + width))
        share = 0.0 if mass == 0 else 1 / mass
        if first_part >= job.part_count:
            copy(
                state,
                job.out + (tokens[row // group] * job.heads + head) * pages.value_dim,
                pages.value_dim,
                share,
            )
        else:
            part = (first_part + row // group) * job.heads + head
            copy(state, job.parts + part * pages.value_dim, pages.value_dim, share)
            job.part_lse[part] = state[width + LANES] * job.scale + math.log(mass)


class Merge(NamedTuple):
    starts: Ints  # [tokens + 1]: where each token's parts are listed in `order`
    order: Ints
    parts: Floats
    part_lse: Floats
    out: Values
    heads: int
    dim: int


def merge(job: Merge, token: int, scratch: Bytes) -> None:
    order, count = job.order + job.starts[token], job.starts[token + 1] - job.starts[token]
    shares = as_floats(scratch)
    for head in range(job.heads if count else 0):
        top, mass = LOWEST, 0.0
        for i in range(count):
            top = max(top, job.part_lse[order[i] * job.heads + head])
        for i in range(count):
            shares[i] = math.exp(job.part_lse[order[i] * job.heads + head] - top)
            mass += shares[i]
        for column in range(0, job.dim, LANES):
            sums, left = splat(0), job.dim - column
            for i in range(count):
                sums += load(job.parts + (order[i] * job.heads + head) * job.dim + column, left) * shares[i]
            store(job.out + (token * job.heads + head) * job.dim + column, sums * (1 / mass), left)
