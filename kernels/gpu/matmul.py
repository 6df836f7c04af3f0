"""The matmul for what cuBLAS lacks: FP8 weights, and many experts in one launch.

It computes the transposed product. Weights are then the tensor cores' tall operand, which may come from
registers just after widening, and a tile may have as few as 16 tokens.
"""

# pyright: reportArgumentType=none, reportAttributeAccessIssue=none, reportCallIssue=none
# pyright: reportAssignmentType=none, reportGeneralTypeIssues=none, reportOperatorIssue=none

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...configs.tensors import FP8_BLOCK
from ..backend import Matrix
from .blocks import Pointer, Scalar, load_fields, load_rows, silu, store_rows, widen
from .launches import MatmulTile
from .rowwise import finish


class Weight(NamedTuple):
    """FP8 values are 16-bit words that pair each column of a block's first half with one of its second."""

    values: Tensor  # [experts,] out, in
    bias: Tensor | None
    scales: Tensor | None  # [experts,] blocks or 1, out
    gated: bool
    size: tuple[int, int]  # outputs and inputs


class Assignment(NamedTuple):
    """Which expert each (token, pick) pair goes to."""

    tiles: Tensor  # [tiles, 3]: the expert, its first place in `order`, and how many; or one token's picks
    order: Tensor | None  # the pairs, sorted by expert; None for one token


def pack(matrix: Matrix, gated: bool) -> Weight:
    values, bias, scales = matrix
    size = values.shape[-2], values.shape[-1]
    if scales is None:
        # Matrices by head are views of one that is also packed whole.
        return Weight(values if values.dim() == 3 else values.contiguous(), bias, None, gated, size)
    values = values.view(torch.uint8)
    if missing := -values.shape[-1] % FP8_BLOCK:
        values = torch.nn.functional.pad(values, (0, missing))
    words = values.unflatten(-1, (-1, 2, FP8_BLOCK // 2)).mT.flatten(-3).view(torch.int16)
    return Weight(words, bias, scales.mT.contiguous(), gated, size)


def unpack(weight: Weight) -> Matrix:
    """What `pack` took."""
    if weight.scales is None:
        return Matrix(weight.values, weight.bias)
    values = (
        weight.values.view(torch.uint8).unflatten(-1, (-1, FP8_BLOCK // 2, 2)).mT.flatten(-3)[..., : weight.size[1]]
    )
    return Matrix(values.view(torch.float8_e4m3fn), weight.bias, weight.scales.mT)


@triton.jit(do_not_specialize=["tiles", "pair_weights", "count"])
def _matmul_kernel(
    x: Pointer, x_stride: Scalar, values: Pointer, scales: Pointer, bias: Pointer, out: Pointer, tiles: Pointer,
    order: Pointer, pair_weights: Pointer, count: Scalar,
    INPUTS: tl.constexpr, STRIDE: tl.constexpr, OUTPUTS: tl.constexpr, BLOCKS: tl.constexpr, GATED: tl.constexpr,
    PICKS: tl.constexpr, CHANNELS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles in a band, blocks of channels times SLICES, bands). A band's tiles share weights through L2.

    `count` counts tiles if there are experts, and else tokens. PICKS rows of `out` share one of `x`.
    Each slice of the inputs has its own part of a row of `out`.
    """
    tile, place = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.arange(0, TOKENS)
    if tiles is None:
        expert, size, pair = tile * 0, count - tile * TOKENS, tile * TOKENS + place
    elif order is None:
        expert, pair = tl.load(tiles + tile), tile + place
        size = (expert >= 0).to(tl.int32)
    else:
        expert, first, size = load_fields(tiles + 3 * tl.minimum(tile, count - 1), 3)
        size = tl.where(tile < count, size, 0)
        pair = tl.load(order + first + place, mask=place < size, other=0)
    if size <= 0:
        return
    live = place < size
    x += (pair // PICKS).to(tl.int64) * x_stride

    RESULTS: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    SPAN: tl.constexpr = CHANNELS // 2 if GATED else CHANNELS
    first_result, row = tl.program_id(1) // SLICES * SPAN, tl.arange(0, CHANNELS)
    if GATED:  # eight gates, then their eight ups, which puts each pair in one thread
        channel = tl.minimum(first_result + row // 16 * 8 + row % 8, RESULTS - 1) + row // 8 % 2 * RESULTS
    else:
        channel = tl.minimum(first_result + row, RESULTS - 1)
    values += (expert.to(tl.int64) * OUTPUTS + channel) * STRIDE
    if BLOCKS:
        scales += expert.to(tl.int64) * BLOCKS * OUTPUTS + channel

    sums = tl.full([CHANNELS, TOKENS], 0, tl.float32)
    STEPS: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    part = tl.program_id(1) % SLICES
    # Naming the stages here also prefetches the scales, which feed no dot.
    for step in tl.range(STEPS * part // SLICES, STEPS * (part + 1) // SLICES, num_stages=STAGES):
        left = DEPTH if INPUTS % DEPTH == 0 else INPUTS - step * DEPTH
        if BLOCKS:
            HALF: tl.constexpr = DEPTH // 2
            words = tl.load(values[:, None] + step * HALF + tl.arange(0, HALF)[None, :])
            block = sums if BLOCKS == 1 else tl.full([CHANNELS, TOKENS], 0, tl.float32)
            for byte in tl.static_range(2):
                inputs = load_rows(x + step * DEPTH + byte * HALF, live, left - byte * HALF, HALF)
                block = tl.dot(
                    widen(words, byte, 8, True, inputs.dtype), tl.trans(inputs), block, input_precision="ieee"
                )
            sums = block if BLOCKS == 1 else sums + block * tl.load(scales + step * OUTPUTS)[:, None]
        else:
            weights = load_rows(values + step * DEPTH, row >= 0, left, DEPTH)
            inputs = load_rows(x + step * DEPTH, live, left, DEPTH)
            sums = tl.dot(weights, tl.trans(inputs), sums, input_precision="ieee")

    if BLOCKS == 1:
        sums *= tl.load(scales)[:, None]
    if bias is not None:
        sums += tl.where(part == 0, tl.load(bias + channel), 0)[:, None]
    results = tl.trans(sums)
    if GATED:
        gate, up = results.reshape(TOKENS, CHANNELS // 16, 2, 8).permute(0, 1, 3, 2).split()
        results = (silu(gate) * up).reshape(TOKENS, SPAN)
    if pair_weights is not None:
        results *= tl.load(pair_weights + pair, mask=live, other=0)[:, None]
    store_rows(
        out + (pair.to(tl.int64) * SLICES + part) * RESULTS + first_result, results, live, RESULTS - first_result
    )


def matmul(
    x: Tensor, weight: Weight, tile: MatmulTile, dtype: torch.dtype,
    assignment: Assignment | None = None, picks: int = 1, pair_weights: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """With an assignment, each row of `x` gives `picks` rows, each through its own expert."""
    assert weight.values.is_contiguous()
    outputs, stride = weight.values.shape[-2:]
    # Slices are summed in fp32 and in a fixed order, so a result is the same on every run. Only their sum is gated.
    is_sliced = tile.slices > 1
    gates = weight.gated and not is_sliced
    size = len(x) * picks, tile.slices, outputs // 2 if gates else outputs
    out = x.new_empty(size, dtype=torch.float32 if is_sliced else dtype)
    tiles, order = assignment or (None, None)
    count = len(x) if tiles is None else len(tiles)
    tile_count = -(-count // tile.tokens) if tiles is None else count
    band = min(8, tile_count) if tile.tokens >= 64 else 1
    blocks, depth = (0, tile.depth) if weight.scales is None else (weight.scales.shape[-2], FP8_BLOCK)
    _matmul_kernel[band, -(-outputs // tile.channels) * tile.slices, -(-tile_count // band)](
        x, x.stride(0), weight.values, weight.scales, weight.bias, out, tiles, order, pair_weights, count,
        x.shape[1], stride, outputs, blocks, gates, picks, tile.channels, tile.tokens, depth, tile.stages,
        tile.slices, num_warps=tile.warps,
    )  # fmt: skip
    return finish(out, weight.gated, dtype) if is_sliced else out[:, 0]
