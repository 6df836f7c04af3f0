"""Top-k, top-p and min-p sampling with no sort.

Every token gets a fixed noisy score, and the sample is the best of those that pass the filters. The first
kernel finds the best token of each chunk of a row, so that even one row fills the GPU. The second takes the
best of those and checks it. If it fails, so does every token that is no likelier, and it searches the rest.
Top-p p takes about 1 / p checks. Only top-k needs its threshold, which bisection finds exactly.
"""

# pyright: reportArgumentType=none, reportAttributeAccessIssue=none, reportCallIssue=none
# pyright: reportAssignmentType=none, reportGeneralTypeIssues=none, reportOperatorIssue=none

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import backend
from .blocks import INTERPRETED, Block, Pointer, Scalar, power_of_two

NO_TOKEN = tl.constexpr(backend.NO_TOKEN)
INF = tl.constexpr(float("inf"))
CHUNK, SWEEP = (1 << 14, 1 << 16) if INTERPRETED else (2048, 8192)  # logits in the first kernel, and the second


@triton.jit
def _mix(x: Block) -> Block:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _noise(ids: Block, key_low: Pointer, key_high: Pointer) -> Block:
    bits = _mix(_mix((ids ^ tl.load(key_low)).to(tl.uint32)) + tl.load(key_high).to(tl.uint32))
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _sharpness(temperature: Scalar) -> Scalar:
    return 1 / tl.maximum(temperature, 1e-30)


@triton.jit
def _load(logits: Pointer, ids: Block, VOCABULARY: tl.constexpr) -> Block:
    return tl.load(logits + ids, mask=ids < VOCABULARY, other=-INF)


@triton.jit
def _chunk_kernel(
    logits: Pointer, stride: Scalar, temperatures: Pointer, key_low: Pointer, key_high: Pointer, tops: Pointer,
    scores: Pointer, winners: Pointer, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Stores a chunk's largest logit (+inf if one is NaN), its best token, and its score against that logit."""
    row, first = tl.program_id(0), tl.program_id(1) * CHUNK
    ids = first + tl.arange(0, CHUNK)
    x = _load(logits + row.to(tl.int64) * stride, ids, VOCABULARY)
    top, temperature = tl.max(tl.where(x == x, x, INF)), tl.load(temperatures + row)
    is_finite = tl.abs(top) < INF
    score = (tl.where(is_finite, x, 0) - tl.where(is_finite, top, 0)) * _sharpness(temperature)
    if temperature > 0:
        score += _noise(ids, key_low + row, key_high + row)
    best, place = tl.max(score, 0, return_indices=True)
    chunk = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(tops + chunk, top)
    tl.store(scores + chunk, best)
    tl.store(winners + chunk, first + place)


@triton.jit
def _kth_largest(logits: Pointer, k: Scalar, top: Scalar, VOCABULARY: tl.constexpr, SWEEP: tl.constexpr) -> Scalar:
    """Or the smallest finite logit. Both ends of the interval snap to real logits, so few passes are needed."""
    low, high, pivot = tl.full([], -INF, tl.float32), top, top - 8
    while low < high:
        counts = tl.full([SWEEP], 0, tl.int32)
        above, below = tl.full([SWEEP], INF, tl.float32), tl.full([SWEEP], -INF, tl.float32)
        for first in tl.range(0, VOCABULARY, SWEEP, num_stages=3):
            x = _load(logits, first + tl.arange(0, SWEEP), VOCABULARY)
            counts += (x >= pivot).to(tl.int32)
            above = tl.minimum(above, tl.where(x >= pivot, x, INF))
            below = tl.maximum(below, tl.where(x >= pivot, -INF, x))
        count, least_above, most_below = tl.sum(counts), tl.min(above), tl.max(below)
        is_exact = (count == k) | ((count < k) & (most_below == -INF))
        low = tl.where(is_exact | (count > k), least_above, low)
        high = tl.where(is_exact, low, tl.where(count < k, most_below, high))
        pivot = tl.where(low == -INF, high - (top - high), low / 2 + high / 2)
        pivot = tl.where((pivot > low) & (pivot <= high), pivot, high)
    return high


@triton.jit
def _share_above(
    logits: Pointer, value: Scalar, floor: Scalar, top: Scalar, sharpness: Scalar,
    VOCABULARY: tl.constexpr, SWEEP: tl.constexpr,
) -> Scalar:  # fmt: skip
    """The probability of the logits over `value`, among those from `floor` up."""
    above, total = tl.full([SWEEP], 0, tl.float32), tl.full([SWEEP], 0, tl.float32)
    for first in tl.range(0, VOCABULARY, SWEEP, num_stages=3):
        x = _load(logits, first + tl.arange(0, SWEEP), VOCABULARY)
        weight = tl.exp((x - top) * sharpness)
        above += tl.where(x > value, weight, 0)
        total += tl.where(x >= floor, weight, 0)
    return tl.sum(above) / tl.sum(total)


@triton.jit
def _settle_kernel(
    logits: Pointer, stride: Scalar, temperatures: Pointer, top_ks: Pointer, top_ps: Pointer, min_ps: Pointer,
    key_low: Pointer, key_high: Pointer, tops: Pointer, scores: Pointer, winners: Pointer, out: Pointer,
    VOCABULARY: tl.constexpr, CHUNKS: tl.constexpr, SWEEP: tl.constexpr,
) -> None:  # fmt: skip
    row, chunk = tl.program_id(0), tl.arange(0, power_of_two(CHUNKS))
    logits += row.to(tl.int64) * stride
    chunk_tops = tl.load(tops + row * CHUNKS + chunk, mask=chunk < CHUNKS, other=-INF)
    top, temperature = tl.max(chunk_tops), tl.load(temperatures + row)
    if tl.abs(top) == INF:
        tl.store(out + row, NO_TOKEN)
        return
    sharpness = _sharpness(temperature)
    chunk_scores = tl.load(scores + row * CHUNKS + chunk, mask=chunk < CHUNKS, other=0)
    token = tl.load(winners + row * CHUNKS + tl.argmax(chunk_scores + (chunk_tops - top) * sharpness, 0))
    value = tl.load(logits + token)

    if value < top:  # the likeliest token passes every filter
        top_k, top_p, min_p = tl.load(top_ks + row), tl.load(top_ps + row), tl.load(min_ps + row)
        floor = tl.full([], -INF, tl.float32)
        if (top_k > 0) & (top_k < VOCABULARY):
            floor = _kth_largest(logits, top_k, top, VOCABULARY, SWEEP)
        cut = floor
        if min_p > 0:
            cut = tl.maximum(floor, top + tl.log(min_p) * temperature)
        searching = value < top
        while searching:
            searching = value < cut
            if (value >= cut) & (top_p < 1):
                searching = _share_above(logits, value, floor, top, sharpness, VOCABULARY, SWEEP) >= top_p
            if searching:
                best = tl.full([], -INF, tl.float32)
                for first in range(0, VOCABULARY, SWEEP):
                    ids = first + tl.arange(0, SWEEP)
                    x = _load(logits, ids, VOCABULARY)
                    x = tl.where((x > value) & (x >= cut), x, -INF)
                    if tl.max(x) > -INF:
                        noisy = (x - top) * sharpness + _noise(ids, key_low + row, key_high + row)
                        score, place = tl.max(noisy, 0, return_indices=True)
                        token, best = tl.where(score > best, first + place, token), tl.maximum(best, score)
                rejected, value = value, tl.load(logits + token)
                searching = (value > rejected) & (value < top)
    tl.store(out + row, token)


def sample(logits: Tensor, draws: backend.Draws) -> Tensor:
    rows, vocabulary = logits.shape
    chunk, sweep = (min(size, power_of_two(vocabulary)) for size in (CHUNK, SWEEP))
    chunks = -(-vocabulary // chunk)
    found = [logits.new_empty(rows, chunks, dtype=dtype) for dtype in (torch.float32, torch.float32, torch.int32)]
    out = logits.new_empty(rows, dtype=torch.int32)
    noise = draws.temperature, draws.key_low, draws.key_high
    _chunk_kernel[rows, chunks](logits, logits.stride(0), *noise, *found, vocabulary, chunk, num_warps=8)
    _settle_kernel[(rows,)](logits, logits.stride(0), *draws, *found, out, vocabulary, chunks, sweep, num_warps=16)
    return out
