"""Picks each token's experts, and sorts the picks into tiles for the matmul, all without the host."""

# pyright: reportArgumentType=none, reportAttributeAccessIssue=none, reportCallIssue=none
# pyright: reportAssignmentType=none, reportGeneralTypeIssues=none, reportOperatorIssue=none

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...configs.routing import Routing
from .. import backend
from .blocks import INTERPRETED, Pointer, Scalar, power_of_two
from .matmul import Assignment

NO_EXPERT = tl.constexpr(backend.NO_EXPERT)
ROUTED_TOKENS = 64 if INTERPRETED else 1  # by one program
SORTED_PAIRS = 1024  # at a time


@triton.jit(do_not_specialize=["slots", "tokens"])
def _route_kernel(
    logits: Pointer, stride: Scalar, bias: Pointer, slots: Pointer, picks: Pointer, weights: Pointer, tokens: Scalar,
    R: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    SIZE: tl.constexpr = R.experts // R.groups
    PICKS: tl.constexpr = R.top_k
    SHARED: tl.constexpr = R.shared
    GROUPS: tl.constexpr = power_of_two(R.groups)
    PLACES: tl.constexpr = power_of_two(SIZE)
    token = tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tokens - 1)[:, None]
    column = tl.arange(0, GROUPS * PLACES)[None, :]
    real = (column // PLACES < R.groups) & (column % PLACES < SIZE)
    expert = column // PLACES * SIZE + column % PLACES
    x = tl.load(logits + token * stride + expert, mask=real, other=-float("inf"))
    if R.scoring == "softmax":
        scores = tl.exp(x - tl.max(x, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = 1 / (1 + tl.exp(-x))
    merit = scores
    if bias is not None:
        merit += tl.load(bias + expert, mask=real, other=0)
    # Even an expert with a NaN score beats one that is padding, closed or taken.
    merit = tl.where(real, tl.where(merit > -1e30, merit, -1e30), -float("inf"))

    if R.top_groups < R.groups:
        grouped = merit.reshape(TOKENS, GROUPS, PLACES)
        worth, best = tl.max(grouped, 2, return_indices=True)
        if R.group_best == 2:
            worth += tl.max(tl.where(tl.arange(0, PLACES) == best[:, :, None], -float("inf"), grouped), 2)
        own, rival, group = worth[:, :, None], worth[:, None, :], tl.arange(0, GROUPS)
        beaten = (rival > own) | ((rival == own) & (group[None, None, :] < group[None, :, None]))
        is_open = tl.sum(beaten.to(tl.int32), 2, keep_dims=True) < R.top_groups
        merit = tl.where(is_open, grouped, -float("inf")).reshape(TOKENS, GROUPS * PLACES)

    rank = tl.full([TOKENS, GROUPS * PLACES], -1, tl.int32)
    for pick in tl.static_range(PICKS):
        taken = column == tl.argmax(merit, 1)[:, None]
        rank, merit = tl.where(taken, pick, rank), tl.where(taken, -float("inf"), merit)
    if R.renormalize:
        scores /= tl.sum(tl.where(rank >= 0, scores, 0), 1, keep_dims=True) + 1e-20
    first_pick, is_padding = token * (PICKS + SHARED), tl.load(slots + token) < 0
    tl.store(picks + first_pick + rank, tl.where(is_padding, NO_EXPERT, expert), mask=rank >= 0)
    tl.store(weights + first_pick + rank, scores * R.scale, mask=rank >= 0)
    for shared in tl.static_range(SHARED):
        tl.store(picks + first_pick + PICKS + shared, tl.where(is_padding, NO_EXPERT, R.experts + shared))
        tl.store(weights + first_pick + PICKS + shared, 1.0)


@triton.jit(do_not_specialize=["pairs", "tile_count", "tile_tokens"])
def _sort_kernel(
    picks: Pointer, order: Pointer, tiles: Pointer, pairs: Scalar, tile_count: Scalar, tile_tokens: Scalar,
    EXPERTS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """A counting sort with a program for each expert. Each counts for itself, so none waits for another."""
    expert, others, lane = tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, PAIRS)
    counts = tl.full([EXPERTS], 0, tl.int32)
    for start in range(0, pairs, PAIRS):
        picked = tl.load(picks + start + lane, mask=start + lane < pairs, other=NO_EXPERT)
        counts += tl.histogram(tl.maximum(picked, 0), EXPERTS, mask=picked != NO_EXPERT)
    spans = (counts + tile_tokens - 1) // tile_tokens
    first, count = tl.sum(tl.where(others < expert, counts, 0)), tl.sum(tl.where(others == expert, counts, 0))
    first_tile = tl.sum(tl.where(others < expert, spans, 0))

    for spare in range(tl.sum(spans) + expert, tile_count, tl.num_programs(0)):
        tl.store(tiles + 3 * spare + 2, 0)
    for start in range(0, count, PAIRS * tile_tokens):
        skipped = start + lane * tile_tokens
        tile = tiles + 3 * (first_tile + skipped // tile_tokens)
        tl.store(tile, expert, mask=skipped < count)
        tl.store(tile + 1, first + skipped, mask=skipped < count)
        tl.store(tile + 2, tl.minimum(count - skipped, tile_tokens), mask=skipped < count)
    for start in range(0, tl.where(count > 0, pairs, 0), PAIRS):
        mine = (tl.load(picks + start + lane, mask=start + lane < pairs, other=NO_EXPERT) == expert).to(tl.int32)
        tl.store(order + first + tl.cumsum(mine) - 1, start + lane, mask=mine == 1)
        first += tl.sum(mine)


def route(logits: Tensor, bias: Tensor | None, routing: Routing, slots: Tensor) -> tuple[Tensor, Tensor]:
    tokens = len(logits)
    picks = logits.new_empty(tokens, routing.picks, dtype=torch.int32)
    weights = logits.new_empty(tokens, routing.picks)
    _route_kernel[(-(-tokens // ROUTED_TOKENS),)](
        logits, logits.stride(0), bias, slots, picks, weights, tokens, routing, ROUTED_TOKENS, num_warps=1
    )
    return picks, weights


def assign(picks: Tensor, experts: int, tile_tokens: int) -> Assignment:
    pairs = picks.numel()
    if len(picks) == 1:
        return Assignment(picks[0], None)
    tiles, order = picks.new_empty(min(pairs, pairs // tile_tokens + experts), 3), picks.new_empty(pairs)
    bins = max(32, power_of_two(experts))
    _sort_kernel[(experts,)](picks, order, tiles, pairs, len(tiles), tile_tokens, bins, SORTED_PAIRS, num_warps=8)
    return Assignment(tiles, order)
