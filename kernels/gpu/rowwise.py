"""The residual add with its norm, and the gated activation."""

# pyright: reportArgumentType=none, reportAttributeAccessIssue=none, reportCallIssue=none
# pyright: reportAssignmentType=none, reportGeneralTypeIssues=none, reportOperatorIssue=none

import triton
import triton.language as tl
from torch import Tensor

from .blocks import INTERPRETED, Pointer, Scalar, load_rows, padded, silu, store_rows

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


@triton.jit(do_not_specialize=["tokens"])
def _gate_kernel(x: Pointer, out: Pointer, tokens: Scalar, DIM: tl.constexpr, ELEMENTS: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    live = index < tokens.to(tl.int64) * DIM
    gates = x + index // DIM * (2 * DIM) + index % DIM
    gate, up = tl.load(gates, mask=live, other=0), tl.load(gates + DIM, mask=live, other=0)
    tl.store(out + index, silu(gate.to(tl.float32)) * up, mask=live)


def norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Tensor:
    out, dim = x.new_empty(x.shape), x.shape[-1]
    heads, head_stride = (x.shape[1], x.stride(1)) if x.dim() == 3 else (1, 0)
    count, rows = len(x) * heads, max(1, ELEMENTS // padded(dim))
    _norm_kernel[(-(-count // rows),)](
        x, x.stride(0), head_stride, weight, residual, 0 if residual is None else residual.stride(-2), out, count,
        eps, heads, dim, rows, num_warps=min(16, max(4, padded(dim) // 512)),
    )  # fmt: skip
    return out


def gate(x: Tensor) -> Tensor:
    """silu(first half) * second half, of contiguous rows."""
    out = x.new_empty(len(x), x.shape[1] // 2)
    _gate_kernel[(-(-out.numel() // ELEMENTS),)](x, out, len(x), out.shape[1], ELEMENTS)
    return out
