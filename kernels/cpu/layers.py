"""The small operations of a layer: its norms, and what surrounds its experts' matrix products."""

import math
from typing import NamedTuple

from . import vectors as vec
from .jobs import Bytes, Floats, Ints, Values, View
from .vectors import LANES, device_function, load, store


class Norm(NamedTuple):
    x: View
    residual: View
    weight: Values
    out: Values
    heads: int
    dim: int
    eps: float


def norm(job: Norm, token: int, scratch: Bytes) -> None:
    dim = job.dim
    for head in range(job.heads):
        x = job.x.data + token * job.x.stride + head * job.x.head_stride
        if vec.is_given(job.residual.data):
            residual = job.residual.data + token * job.residual.stride + head * job.residual.head_stride
            for i in range(0, dim, LANES):
                store(residual + i, load(residual + i, dim - i) + load(x + i, dim - i), dim - i)
            x = residual
        squares = vec.splat(0)
        for i in range(0, dim, LANES):
            values = load(x + i, dim - i)
            squares += values * values
        scale = 1 / math.sqrt(vec.total(squares) / dim + job.eps)
        out = job.out + (token * job.heads + head) * dim
        for i in range(0, dim, LANES):
            store(out + i, load(x + i, dim - i) * scale * load(job.weight + i, dim - i), dim - i)


class Route(NamedTuple):
    logits: Floats
    stride: int
    bias: Floats
    picks: Ints
    weights: Floats
    experts: int
    top_k: int
    sigmoid: int
    renormalize: int
    scale: float
    groups: int
    top_groups: int
    group_best: int
    shared: int


@device_function
def _best(values: Floats, count: int) -> int:
    best = 0
    for i in range(count):
        if values[i] > values[best]:
            best = i
    return best


def route(job: Route, token: int, scratch: Bytes) -> None:
    experts, size, logits = job.experts, job.experts // job.groups, job.logits + token * job.stride
    scores = vec.as_floats(scratch)
    merits, open_merits, group_merits = scores + experts, scores + 2 * experts, scores + 3 * experts
    top, mass = logits[_best(logits, experts)], 0.0
    for i in range(experts):
        scores[i] = 1 / (1 + math.exp(-logits[i])) if job.sigmoid else math.exp(logits[i] - top)
        mass += scores[i]
    for i in range(experts):
        scores[i] /= 1.0 if job.sigmoid else mass
        merits[i] = scores[i] + (job.bias[i] if vec.is_given(job.bias) else 0.0)
        open_merits[i] = -math.inf

    for group in range(job.groups):
        first = second = -math.inf
        for i in range(group * size, (group + 1) * size):
            first, second = max(first, merits[i]), max(second, min(first, merits[i]))
        group_merits[group] = first + second if job.group_best == 2 else first
    for _ in range(job.top_groups):
        group = _best(group_merits, job.groups)
        group_merits[group] = -math.inf
        for i in range(group * size, (group + 1) * size):
            open_merits[i] = merits[i]

    first_pick = token * (job.top_k + job.shared)
    picks, weights, mass = job.picks + first_pick, job.weights + first_pick, 1e-20
    for i in range(job.top_k):
        picks[i] = _best(open_merits, experts)
        open_merits[picks[i]] = -math.inf
        mass += scores[picks[i]]
    for i in range(job.top_k):
        weights[i] = scores[picks[i]] * job.scale / (mass if job.renormalize else 1.0)
    for i in range(job.shared):
        picks[job.top_k + i], weights[job.top_k + i] = experts + i, 1.0


class Sort(NamedTuple):
    picks: Ints
    pick_count: int
    experts: int
    places: Ints  # each pick's row, once rows are in order of expert
    blocks: Ints  # as `linear` takes them, with empty ones at the end
    block_count: int
    block_rows: int


def sort_picks(job: Sort, task: int, scratch: Bytes) -> None:
    cursors = vec.as_type_of(scratch, job.picks)
    for expert in range(job.experts):
        cursors[expert] = 0
    for i in range(job.pick_count):
        cursors[job.picks[i]] += 1
    start = block = 0
    for expert in range(job.experts):
        end = start + cursors[expert]
        for first in range(start, end, job.block_rows):
            entry = job.blocks + 3 * block
            entry[0], entry[1], entry[2] = expert, first, min(job.block_rows, end - first)
            block += 1
        cursors[expert], start = start, end
    for i in range(3 * block, 3 * job.block_count):
        job.blocks[i] = 0
    for i in range(job.pick_count):
        job.places[i] = cursors[job.picks[i]]
        cursors[job.picks[i]] += 1


class Shuffle(NamedTuple):
    tokens: Values  # [tokens, dim]
    stride: int
    rows: Values  # [tokens * top_k, dim], in order of expert
    places: Ints
    weights: Floats
    top_k: int
    dim: int


def scatter(job: Shuffle, token: int, scratch: Bytes) -> None:
    for pick in range(token * job.top_k, (token + 1) * job.top_k):
        vec.copy(job.tokens + token * job.stride, job.rows + job.places[pick] * job.dim, job.dim, 1.0)


def combine(job: Shuffle, token: int, scratch: Bytes) -> None:
    for i in range(0, job.dim, LANES):
        sums = vec.splat(0)
        for pick in range(token * job.top_k, (token + 1) * job.top_k):
            sums += load(job.rows + job.places[pick] * job.dim + i, job.dim - i) * job.weights[pick]
        store(job.tokens + token * job.stride + i, sums, job.dim - i)
