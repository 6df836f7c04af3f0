"""The online softmax that all attention shares. Scores are in base 2, and all that is summed is fp32.

Its state is, for each query: the largest score, the sum of weights, and planes of weighted values.
"""

# pyright: reportArgumentType=none, reportAttributeAccessIssue=none, reportCallIssue=none
# pyright: reportAssignmentType=none, reportGeneralTypeIssues=none, reportOperatorIssue=none

import math

import triton
import triton.language as tl

from .blocks import Block, Scalar

LOG2_E = tl.constexpr(math.log2(math.e))
# Where a running maximum starts. It is finite so that a query that sees no key gives 0 and not NaN.
FLOOR = tl.constexpr(-1e30)
HIDDEN = tl.constexpr(-math.inf)


@triton.jit
def score(queries: Block, keys: Block) -> Block:
    """[queries, keys], from planes of both."""
    scores = tl.full([queries[0].shape[0], keys[0].shape[0]], 0, tl.float32)
    for plane in tl.static_range(len(keys)):
        scores = tl.dot(queries[plane], tl.trans(keys[plane]), scores, input_precision="ieee")
    return scores


@triton.jit
def fold(state: Block, scores: Block, scale: Scalar, values: Block, value_scales: Block) -> Block:
    """Adds a tile of keys to the state."""
    top, total, sums = state
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    decay = tl.exp2(top - new_top)
    weights = tl.exp2(scores * scale - new_top[:, None])
    total = total * decay + tl.sum(weights, 1)
    if value_scales is not None:
        weights *= value_scales[None, :]
    weights = weights.to(values[0].dtype)
    new_sums = ()
    for plane in tl.static_range(len(values)):
        new_sums += (tl.dot(weights, values[plane], sums[plane] * decay[:, None], input_precision="ieee"),)
    return new_top, total, new_sums


@triton.jit
def at_most(limits: Block, KEYS: tl.constexpr) -> Block:
    """Whether each column is within its row's limit.

    Only bits 1 and 2 of a score's column differ between threads. Apart from them, the columns are constants
    and take no registers.
    """
    columns = tl.arange(0, KEYS)[None, :]
    return (columns & ~6) <= limits - (columns & 6)
