"""Linear layers, for one matrix or for a layer's experts."""

from typing import NamedTuple

from . import vectors as vec
from .jobs import Bytes, Floats, Ints, Values, View
from .panels import PANEL, PANEL_ROW_BYTES, TILE_ROWS, multiply
from .vectors import LANES, LOG2_E, load, store

PREFETCH_BYTES = 4096


class Packed(NamedTuple):
    """A packed matrix. A gated one has 16 gate columns and their 16 up columns in each panel."""

    data: Values  # [experts, panels]
    bias: Floats  # in the panels' order
    panels: int
    depth: int
    outputs: int
    gated: int


class Linear(NamedTuple):
    weight: Packed
    x: View
    heads: int  # each has its own matrix, as an expert does
    rows: int
    block_count: int
    blocks: Ints  # for experts: [blocks, 3] of (expert, first row, rows)
    out: Bytes  # [rows, heads, outputs]
    wide: int  # the result is fp32


def linear(job: Linear, task: int, scratch: Bytes) -> None:
    """A task is one panel times one block of rows, which stays in the L2 cache from panel to panel."""
    weight, sums = job.weight, vec.as_floats(scratch)
    block, index = divmod(task, weight.panels)
    head, block = divmod(block, job.block_count)
    expert, first = head, job.rows * block // job.block_count
    rows = job.rows * (block + 1) // job.block_count - first
    if vec.is_given(job.blocks):
        expert, first, rows = job.blocks[3 * block], job.blocks[3 * block + 1], job.blocks[3 * block + 2]
    panel = weight.data + (expert * weight.panels + index) * weight.depth * PANEL
    panel_bytes = weight.depth * PANEL * vec.itemsize(panel)
    column = index * (LANES if weight.gated else PANEL)
    columns = weight.outputs - column
    low_bias = high_bias = vec.splat(0)
    if vec.is_given(weight.bias):
        low_bias, high_bias = load(weight.bias + index * PANEL), load(weight.bias + index * PANEL + LANES)

    tiles = -(-rows // TILE_ROWS)
    for tile in range(tiles):
        start, end = first + rows * tile // tiles, first + rows * (tile + 1) // tiles
        # One tile is bound by memory, and reads just ahead. Several share out fetching the next panel.
        ahead = vec.as_int8(panel) + (PREFETCH_BYTES if tiles == 1 else panel_bytes + panel_bytes * tile // tiles)
        x, step = job.x.data + start * job.x.stride + head * job.x.head_stride, -(-PANEL_ROW_BYTES // tiles)
        multiply(x, job.x.stride, end - start, panel, weight.depth, sums, PANEL, False, ahead, step)
        for row in range(end - start):
            low, high = load(sums + row * PANEL) + low_bias, load(sums + row * PANEL + LANES) + high_bias
            place = ((start + row) * job.heads + head) * weight.outputs + column
            out, wide_out = vec.as_type_of(job.out, x) + place, vec.as_floats(job.out) + place
            if weight.gated:
                store(out, low * high / (1 + vec.exp2(vec.maximum(low, -87) * -LOG2_E)), columns)
            elif job.wide:
                store(wide_out, low, columns)
                store(wide_out + LANES, high, columns - LANES)
            else:
                store(out, low, columns)
                store(out + LANES, high, columns - LANES)


class Embed(NamedTuple):
    table: Packed
    tokens: Ints
    out: Values  # [tokens, depth]


def embed(job: Embed, task: int, scratch: Bytes) -> None:
    depth, (index, column) = job.table.depth, divmod(job.tokens[task], PANEL)
    panel, out = vec.as_floats(job.table.data + index * depth * PANEL), vec.as_floats(job.out + task * depth)
    for word in range(depth * vec.itemsize(job.out) // 4):
        out[word] = panel[word * PANEL + column]
