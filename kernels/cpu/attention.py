"""One online-softmax core for prefill, decode, shared prefixes and dense blocks.

A task is a piece of the plan (some queries, a range of keys) and a KV head. It brings a block of pages into
panels, and runs all of its rows, which are queries times the KV head's query heads, over them.
"""

import math
from typing import NamedTuple

from ...configs.retention import PAGE_TOKENS, UNBOUNDED
from . import vectors as vec
from .jobs import Bytes, Floats, Ints, Values, View
from .pages import EXACT, INT4, Cache, Pages, decode, hadamard, locate
from .panels import PANEL, TILE_ROWS, interleave, multiply, transpose
from .plan import COUNT, FIRST, PIECE_FIELDS, SLOT, START, STOP
from .vectors import LANES, LOG2_E, copy, device_function, load, store

# Keys at a time. Few rows wait for memory, and small blocks keep their prefetches evenly spaced.
SMALL_BLOCK, LARGE_BLOCK = 32, 128
PREFETCH_KEYS = 64
LOWEST = -1e30  # stands for -inf where two may be subtracted
HEADROOM = 8  # weights may grow to 2**8 before a row's sums are rescaled

assert PAGE_TOKENS == PANEL, "a page's keys are the columns of one panel"


class Attend(NamedTuple):
    cache: Cache
    heads: int
    sink: int
    recent: int
    q: View
    q_latent: View
    positions: Ints
    piece_count: int
    pieces: Ints
    queries: Ints
    out: Values  # [tokens, heads, value_dim]
    part_count: int
    parts: Floats  # [parts, heads, value_dim]
    part_lse: Floats  # [parts, heads]
    resume: int  # the parts already hold results to continue from
    scale: float


class Task(NamedTuple):
    """What a task is, and how it divides its scratch memory."""

    piece: int
    kv_head: int
    slot: int
    rows: int
    block: int
    depth: int  # of a key; for MLA that is the whole record
    q_stride: int
    width: int  # of a padded value
    positions: Ints  # [rows]
    states: Floats  # [rows] of: `width` sums of values, LANES sums of weights, and the log2 of their unit
    scores: Floats  # [TILE_ROWS, block]
    weights: Values  # [TILE_ROWS, block]
    q: Values  # [rows, q_stride]
    keys: Values  # a panel for each page
    values: Values  # a panel for every PANEL columns
    spare: Values  # a page, for those that cannot be read in place


@device_function
def _round_up(count: int) -> int:
    return (count + PANEL - 1) & -PANEL


@device_function
def _state(task: Task, row: int) -> Floats:
    return task.states + row * (task.width + 2 * LANES)


@device_function
def _upcoming(job: Attend, task: Task, position: int) -> Bytes:
    """The page to prefetch while `position` is read: a later one of this task, or an early one of the next."""
    piece, head, position = job.pieces + task.piece * PIECE_FIELDS, task.kv_head, position + PREFETCH_KEYS
    if position >= piece[STOP]:
        position, head = position - _round_up(piece[STOP]), head + 1
        if head == job.cache.kv_heads:
            piece, head = job.pieces + min(task.piece + 1, job.piece_count - 1) * PIECE_FIELDS, 0
        position = max(min(piece[START] + position, piece[STOP] - 1), 0) & -PAGE_TOKENS
    return locate(job.cache.pages, piece[SLOT], head, position)


@device_function
def _stage(job: Attend, task: Task, pages: Pages, start: int, key: int, count: int) -> None:
    """Puts `count` tokens of the page at start + key into panels. The others become 0, whatever they held."""
    cache = job.cache
    rows = vec.as_type_of(locate(pages, task.slot, task.kv_head, start + key), task.spare)
    stride, per_word = _round_up(cache.key_dim + cache.value_dim), 4 // vec.itemsize(rows)
    if pages.format != EXACT or count < PAGE_TOKENS or (cache.key_dim | cache.value_dim) % PANEL:
        rows = task.spare
        for i in range(count * stride, PAGE_TOKENS * stride, LANES):
            store(rows + i, 0)
        decode(cache, pages, task.slot, task.kv_head, start + key, count, rows, stride)
    # A burst of prefetches would be dropped. Half are spread over this loop, and half over the scores'.
    ahead, step = _upcoming(job, task, start + key), PAGE_TOKENS * cache.pages.stride // task.width
    for token in range(0, PAGE_TOKENS, LANES):
        for i in range(0, task.depth, LANES * per_word):
            transpose(rows + token * stride + i, stride, task.keys + key * task.q_stride + i * PANEL + token * per_word)
        for i in range(0, task.width, PANEL):
            for pair in range(token, token + LANES, 2):
                panel = task.values + i * task.block + (key + pair) * PANEL
                interleave(rows + pair * stride + cache.key_dim + i, stride, panel)
                vec.prefetch(ahead)
                ahead = ahead + step


@device_function
def _hide(scores: Floats, count: int, start: int, end: int) -> None:
    for i in range(max(start, 0) & -LANES, min(end, count) if start < end else 0, LANES):
        keys, kept = vec.lane_numbers() + i, load(scores + i)
        store(scores + i, vec.where(keys < start, kept, vec.where(keys < end, -math.inf, kept)))


@device_function
def _softmax(scores: Floats, count: int, scale: float, state: Floats, width: int, weights: Values) -> None:
    even = odd = vec.splat(-math.inf)
    for i in range(0, count, PANEL):
        even, odd = vec.maximum(even, load(scores + i)), vec.maximum(odd, load(scores + i + LANES))
    tops, unit = vec.maximum(even, odd) * scale, state[width + LANES]
    if vec.any_lane(tops > unit + HEADROOM):
        state[width + LANES] = vec.largest(tops)
        decay, unit = vec.exp2(vec.splat(unit) - vec.largest(tops)), vec.largest(tops)
        for i in range(0, width + LANES, LANES):
            store(state + i, load(state + i) * decay)
    mass = load(state + width)
    for i in range(0, count, PANEL):
        even = vec.exp2(load(scores + i) * scale - unit, weights)
        odd = vec.exp2(load(scores + i + LANES) * scale - unit, weights)
        mass += even + odd
        store(weights + i, even)
        store(weights + i + LANES, odd)
    store(state + width, mass)


@device_function
def _visible(pages: Pages, position: int) -> int:
    """The end of the keys that a query reads from `pages`. Its own page is not among the sealed ones."""
    return position & -PAGE_TOKENS if pages.format == INT4 else position + 1


@device_function
def _attend_block(job: Attend, task: Task, pages: Pages, start: int, stop: int) -> None:
    block, tiles, idle = task.block, -(-task.rows // TILE_ROWS), vec.as_int8(task.scores)
    for tile in range(tiles):
        first = task.rows * tile // tiles
        height, seen = task.rows * (tile + 1) // tiles - first, 0
        for row in range(first, first + height):
            seen = max(seen, _round_up(min(_visible(pages, task.positions[row]), stop) - start))
        for key in range(0, seen, PANEL):
            ahead, step = idle, 0
            if tile == 0:
                ahead, step = _upcoming(job, task, start + key) + PAGE_TOKENS // 2 * pages.stride, 128
            q, panel = task.q + first * task.q_stride, task.keys + key * task.q_stride
            multiply(q, task.q_stride, height, panel, task.depth, task.scores + key, block, False, ahead, step)
        for row in range(height if seen else 0):
            scores, position = task.scores + row * block, task.positions[first + row]
            _hide(scores, seen, min(_visible(pages, position), stop) - start, seen)
            _hide(scores, seen, job.sink - start, position + 1 - job.recent - start)
            if pages.format != job.cache.pages.format:  # the tail: earlier pages were read sealed
                _hide(scores, seen, 0, (position & -PAGE_TOKENS) - start)
            _softmax(
                scores, seen, job.scale * LOG2_E, _state(task, first + row), task.width, task.weights + row * block
            )
        for i in range(0, task.width if seen else 0, PANEL):
            sums, stride = _state(task, first) + i, task.width + 2 * LANES
            multiply(task.weights, block, height, task.values + i * block, seen, sums, stride, True, idle, 0)


@device_function
def _lay_out(job: Attend, index: int, scratch: Bytes) -> Task:
    cache = job.cache
    piece, kv_head = divmod(index, cache.kv_heads)
    fields = job.pieces + piece * PIECE_FIELDS
    rows, slot = fields[COUNT] * job.heads // cache.kv_heads, fields[SLOT]
    depth = cache.key_dim + (cache.value_dim if vec.is_given(job.q_latent.data) else 0)
    q_stride, width = _round_up(depth), _round_up(cache.value_dim)
    block = SMALL_BLOCK if rows <= 4 * TILE_ROWS or depth > 256 else LARGE_BLOCK
    positions = vec.as_type_of(scratch, job.positions)
    states = vec.as_floats(positions + _round_up(rows))
    scores = states + rows * (width + 2 * LANES)
    weights = vec.as_type_of(scores + TILE_ROWS * block, job.out)
    q = weights + TILE_ROWS * block
    keys = q + rows * q_stride
    values = keys + block * q_stride
    spare = values + block * width
    buffers = positions, states, scores, weights, q, keys, values, spare
    return Task(piece, kv_head, slot, rows, block, depth, q_stride, width, *buffers)


def attend(job: Attend, index: int, scratch: Bytes) -> None:
    cache, task = job.cache, _lay_out(job, index, scratch)
    piece, group, width = job.pieces + task.piece * PIECE_FIELDS, job.heads // cache.kv_heads, task.width
    if task.rows == 0:
        return
    earliest, latest = UNBOUNDED, 0
    for query in range(piece[COUNT]):
        token = job.queries[piece[FIRST] + query]
        earliest, latest = min(earliest, job.positions[token]), max(latest, job.positions[token])
        for member in range(group):
            row, head = query * group + member, task.kv_head * group + member
            q, state, part = task.q + row * task.q_stride, _state(task, row), (piece[FIRST] + query) * job.heads + head
            task.positions[row] = job.positions[token]
            vec.move(job.q.data + token * job.q.stride + head * job.q.head_stride, q, cache.key_dim)
            latent = job.q_latent.data + token * job.q_latent.stride + head * job.q_latent.head_stride
            vec.move(latent, q + cache.key_dim, task.depth - cache.key_dim)
            for i in range(0, width + 2 * LANES, LANES):
                store(state + i, 0 if i <= width else LOWEST)
            if job.resume and job.part_lse[part] > -math.inf:
                copy(job.parts + part * cache.value_dim, state, cache.value_dim, 1.0)
                state[width], state[width + LANES] = 1, job.part_lse[part] * LOG2_E

    # The pages between the sinks and the earliest window are no longer held.
    sinks_end, window_start = _round_up(job.sink), (earliest + 1 - job.recent) & -PAGE_TOKENS
    for is_tail in range(2 if cache.pages.format == INT4 else 1):
        pages = cache.tail if is_tail else cache.pages
        start = max(piece[START], earliest & -PAGE_TOKENS if is_tail else 0)
        end = min(piece[STOP], _visible(pages, latest))
        while True:
            start = window_start if sinks_end <= start < window_start else start
            stop = min(start + task.block, end, sinks_end if start < sinks_end < window_start else end)
            if start >= stop:
                break
            for key in range(0, stop - start, PAGE_TOKENS):
                _stage(job, task, pages, start, key, min(PAGE_TOKENS, stop - start - key))
            _attend_block(job, task, pages, start, stop)
            start = stop

    for query in range(piece[COUNT]):
        for member in range(group):
            state, head = _state(task, query * group + member), task.kv_head * group + member
            mass = vec.total(load(state + width))
            share = 0.0 if mass == 0 else 1 / mass
            if cache.pages.format == INT4:
                hadamard(state, cache.value_dim)
            if piece[FIRST] >= job.part_count:
                out = job.out + (job.queries[piece[FIRST] + query] * job.heads + head) * cache.value_dim
                copy(state, out, cache.value_dim, share)
            else:
                part = (piece[FIRST] + query) * job.heads + head
                copy(state, job.parts + part * cache.value_dim, cache.value_dim, share)
                job.part_lse[part] = state[width + LANES] / LOG2_E + math.log(mass)


class Merge(NamedTuple):
    starts: Ints
    order: Ints
    parts: Floats
    part_lse: Floats
    out: Values
    heads: int
    dim: int


def merge(job: Merge, token: int, scratch: Bytes) -> None:
    order, count = job.order + job.starts[token], job.starts[token + 1] - job.starts[token]
    shares = vec.as_floats(scratch)
    for head in range(job.heads if count else 0):
        top, mass = LOWEST, 0.0
        for i in range(count):
            top = max(top, job.part_lse[order[i] * job.heads + head])
        for i in range(count):
            shares[i] = math.exp(job.part_lse[order[i] * job.heads + head] - top)
            mass += shares[i]
        for column in range(0, job.dim, LANES):
            sums, left = vec.splat(0), job.dim - column
            for i in range(count):
                sums += load(job.parts + (order[i] * job.heads + head) * job.dim + column, left) * shares[i]
            store(job.out + (token * job.heads + head) * job.dim + column, sums * (1 / mass), left)
