"""The residual add with its norm, and what follows a matmul: the sum of its slices, and the gated activation."""

# pyright: reportArgumentType=none, reportAttributeAccessIssue=none, reportCallIssue=none
# pyright: reportAssignmentType=none, reportGeneralTypeIssues=none, reportOperatorIssue=none

import torch
import triton
import triton.language as tl
from torch import Tensor

from .blocks import INTERPRETED, Block, Pointer, Scalar, load_rows, padded, silu, store_rows

ELEMENTS = 1 << 17 if INTERPRETED else 1024  # that one program takes, unless a row to norm is longer


@triton.jit(do_not_specialize=["count"])
def _norm_kernel(
    x: Pointer, token_stride: Scalar, head_stride: Scalar, weight: Pointer, residual: Pointer,
    residual_stride: Scalar, out: Pointer, count: Scalar, eps: Scalar,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < count
    values = load_rows(x + row // HEADS * token_stride + row % HEADS * head_stride, live, DIM, padded(DIM))
    columns = tl.arange(0, padded(DIM))[None, :]
    gain = tl.load(weight + columns, mask=columns < DIM, other=0)
    if residual is not None:
        residual += row * residual_stride
        values += load_rows(residual, live, DIM, padded(DIM))
        store_rows(residual, values, live, DIM)
    values = values.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps)
    store_rows(out + row * DIM, values * gain, live, DIM)


@triton.jit
def _sum_slices(x: Pointer, live: Block, SLICES: tl.constexpr, WIDTH: tl.constexpr) -> Block:
    total = tl.load(x, mask=live, other=0).to(tl.float32)
    for part in tl.static_range(1, SLICES):
        total += tl.load(x + part * WIDTH, mask=live, other=0)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _finish_kernel(
    x: Pointer, out: Pointer, tokens: Scalar,
    DIM: tl.constexpr, SLICES: tl.constexpr, GATED: tl.constexpr, ELEMENTS: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = 2 * DIM if GATED else DIM
    index = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    live = index < tokens.to(tl.int64) * DIM
    x += index // DIM * (SLICES * WIDTH) + index % DIM
    result = _sum_slices(x, live, SLICES, WIDTH)
    if GATED:
        result = silu(result) * _sum_slices(x + DIM, live, SLICES, WIDTH)
    tl.store(out + index, result, mask=live)


def norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Tensor:
    out, dim = x.new_empty(x.shape), x.shape[-1]
    heads, head_stride = (x.shape[1], x.stride(1)) if x.dim() == 3 else (1, 0)
    count, rows = len(x) * heads, max(1, ELEMENTS // padded(dim))
    _norm_kernel[(-(-count // rows),)](
        x, x.stride(0), head_stride, weight, residual, 0 if residual is None else residual.stride(-2), out, count,
        eps, heads, dim, rows, num_warps=min(16, max(4, padded(dim) // 512)),
    )  # fmt: skip
    return out


def finish(x: Tensor, gated: bool, dtype: torch.dtype) -> Tensor:
    """Sums the slices of contiguous [tokens, slices, dim]. If `gated`, gives silu(first half) * second half of that."""
    tokens, slices, dim = x.shape
    out = x.new_empty(tokens, dim // 2 if gated else dim, dtype=dtype)
    _finish_kernel[(-(-out.numel() // ELEMENTS),)](x, out, tokens, out.shape[1], slices, gated, ELEMENTS)
    return out
