"""Attention over keys and values that are in no page: MLA's, once they have been expanded."""

# pyright: reportArgumentType=none, reportAttributeAccessIssue=none, reportCallIssue=none
# pyright: reportAssignmentType=none, reportGeneralTypeIssues=none, reportOperatorIssue=none

import triton
import triton.language as tl
from torch import Tensor

from .blocks import Block, Pointer, Scalar, load_rows, padded, store_rows
from .launches import AttentionTile
from .softmax import FLOOR, HIDDEN, LOG2_E, at_most, fold, score


@triton.jit
def _load_split(rows: Pointer, live: Block, DIM: tl.constexpr) -> Block:
    """192 columns are planes of 128 and 64, which saves a quarter of a padded dot."""
    MOST: tl.constexpr = padded(DIM // 2 + 1)
    planes = (load_rows(rows, live, DIM, MOST),)
    if DIM > MOST:
        planes += (load_rows(rows + MOST, live, DIM - MOST, padded(DIM - MOST)),)
    return planes


@triton.jit(do_not_specialize=["lse", "tokens", "key_count", "offset"])
def _dense_kernel(
    q: Pointer, k: Pointer, v: Pointer, out: Pointer, lse: Pointer, q_strides: Scalar, k_strides: Scalar,
    v_strides: Scalar, out_strides: Scalar, lse_stride: Scalar, tokens: Scalar, key_count: Scalar, offset: Scalar,
    scale: Scalar, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles of queries, heads). `out` and `lse` are the state that the softmax goes on from."""
    first_token, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES, tl.program_id(1).to(tl.int64)
    stop = tl.minimum(key_count, tl.minimum(first_token + QUERIES, tokens) + offset)
    if stop <= 0:
        return
    token = first_token + tl.arange(0, QUERIES)
    asks = token < tokens
    queries = _load_split(q + token.to(tl.int64) * q_strides[0] + head * q_strides[1], asks, KEY_DIM)
    out += token.to(tl.int64) * out_strides[0] + head * out_strides[1]
    lse += token * lse_stride + head
    top = tl.maximum(tl.load(lse, mask=asks, other=0) * LOG2_E, FLOOR, propagate_nan=tl.PropagateNan.ALL)
    total, sums = tl.full([QUERIES], 1, tl.float32), (load_rows(out, asks, VALUE_DIM, padded(VALUE_DIM)),)
    for first in range(0, stop, KEYS):
        key = first + tl.arange(0, KEYS)
        keys = _load_split(k + key.to(tl.int64) * k_strides[0] + head * k_strides[1], key < stop, KEY_DIM)
        value_rows = v + key.to(tl.int64) * v_strides[0] + head * v_strides[1]
        values = (load_rows(value_rows, key < stop, VALUE_DIM, padded(VALUE_DIM)),)
        scores = score(queries, keys)
        if first + KEYS > tl.minimum(stop, first_token + offset + 1):
            seen = at_most(tl.minimum(token + offset, stop - 1)[:, None] - first, KEYS)
            scores = tl.where(seen, scores, HIDDEN)
        top, total, sums = fold((top, total, sums), scores, scale, values, None)
    store_rows(out, sums[0] * (1 / total)[:, None], asks, VALUE_DIM)
    tl.store(lse, tl.where(top == FLOOR, HIDDEN, (top + tl.log2(total)) / LOG2_E), mask=asks)


def attend_dense(
    q: Tensor, k: Tensor, v: Tensor, scale: float, offset: int, out: Tensor, lse: Tensor, tile: AttentionTile
) -> None:
    tokens, heads, key_dim = q.shape
    _dense_kernel[-(-tokens // tile.queries), heads](
        q, k, v, out, lse, *(x.stride()[:2] for x in (q, k, v, out)), lse.stride(0), tokens, len(k), offset,
        scale * LOG2_E.value, key_dim, v.shape[-1], tile.queries, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
