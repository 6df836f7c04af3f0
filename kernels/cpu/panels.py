"""The one matrix product that linear layers and attention share, and the order that it reads.

A panel is 32 columns of the right-hand matrix, as [depth, 32] 32-bit words. A word holds one fp32 value, or
two 16-bit values that are neighbours in depth, which is what the bf16 dot instruction takes.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from . import vectors as vec
from .vectors import FLOATS, I32, I64, LANES, WORDS, primitive, read, write

PANEL = 2 * LANES
PANEL_ROW_BYTES = 4 * PANEL
TILE_ROWS = 8 if "+avx512f" in vec.FEATURES else 2  # as many as have their sums in registers


def _at(builder: Any, pointer: Any, row: int, stride: Any, column: int = 0) -> Any:
    return builder.gep(pointer, [builder.add(builder.mul(I64(row), stride), I64(column))])


def _unpack(builder: Any, words: Any, stored: Any) -> list[Any]:
    if stored == types.float32:
        return [builder.bitcast(words, FLOATS)]
    if stored == vec.BF16:
        halves = builder.shl(words, WORDS(16)), builder.and_(words, WORDS(0xFFFF0000))
        return [builder.bitcast(half, FLOATS) for half in halves]
    halves = words, builder.lshr(words, WORDS(16))
    return [vec.widen(builder, builder.trunc(half, ir.VectorType(vec.I16, LANES)), stored) for half in halves]


def _dot(builder: Any, sums: Any, a: Any, b: Any, stored: Any) -> Any:
    """Adds to each lane the dot product of its words in `a` and `b`."""
    if stored == vec.BF16 and vec.HAS_BF16_DOT:
        a, b = (builder.bitcast(words, ir.VectorType(vec.BFLOAT, 2 * LANES)) for words in (a, b))
        return vec.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, a, b)
    for x, y in zip(_unpack(builder, a, stored), _unpack(builder, b, stored), strict=True):
        sums = vec.call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, sums)
    return sums


def _emit_tile(builder: Any, rows: int, stored: Any, args: Any) -> None:
    a, a_stride, _, panel, depth, out, out_stride, accumulate, ahead, ahead_step = args
    per_word = 32 // stored.bitwidth
    places = [[_at(builder, out, row, out_stride, column) for column in (0, LANES)] for row in range(rows)]
    sums = [[cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in pair] for pair in places]
    pairs = [pair for row in zip(sums, places, strict=True) for pair in zip(*row, strict=True)]
    with builder.if_then(accumulate):
        for cell, place in pairs:
            builder.store(read(builder, place, FLOATS), cell)
    with cgutils.for_range(builder, builder.udiv(depth, I64(per_word))) as loop:
        column = builder.gep(a, [builder.mul(loop.index, I64(per_word))])
        words = builder.gep(builder.bitcast(panel, I32.as_pointer()), [builder.mul(loop.index, I64(PANEL))])
        right = [read(builder, builder.gep(words, [I64(half)]), WORDS) for half in (0, LANES)]
        vec.prefetch(builder, builder.gep(ahead, [builder.mul(loop.index, ahead_step)]))
        for row in range(rows):
            left = vec.spread(builder, read(builder, _at(builder, column, row, a_stride), I32))
            for cell, half in zip(sums[row], right, strict=True):
                builder.store(_dot(builder, builder.load(cell), left, half, stored), cell)
    for cell, place in pairs:
        write(builder, place, builder.load(cell))
    builder.ret_void()


@primitive(types.none)
def multiply(builder: Any, *args: Any) -> None:
    """multiply(a, a_stride, rows, panel, depth, out, out_stride, accumulate, ahead, ahead_step)

    fp32 out[rows, 32] = a[rows, depth] @ panel, plus `out` if `accumulate`, for 1 to TILE_ROWS rows.
    With each word of depth it prefetches 128 bytes at `ahead`, which then moves on by `ahead_step` bytes.
    """
    stored = args[0].stored
    kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, f"multiply_{stored}")
    if function.is_declaration:
        function.linkage = "internal"
        function.attributes.add("noinline")
        entry = ir.IRBuilder(function.append_basic_block())
        blocks = [function.append_basic_block() for _ in range(TILE_ROWS)]
        switch = entry.switch(function.args[2], blocks[-1])
        for rows, block in enumerate(blocks, 1):
            switch.add_case(I64(rows), block)
            _emit_tile(ir.IRBuilder(block), rows, stored, function.args)
    builder.call(function, args)


@primitive(types.none)
def transpose(builder: Any, source: Any, stride: Any, panel: Any) -> None:
    """16 words from each of 16 rows become 16 columns of a panel."""
    rows = [read(builder, _at(builder, source, row, stride), WORDS) for row in range(LANES)]
    for step in (1, 2, 4, 8):
        low = [lane - step + LANES if lane & step else lane for lane in range(LANES)]
        high = [lane + LANES if lane & step else lane + step for lane in range(LANES)]
        rows = [
            vec.shuffle(builder, rows[row & ~step], rows[row | step], high if row & step else low)
            for row in range(LANES)
        ]
    for row, words in enumerate(rows):
        write(builder, builder.gep(builder.bitcast(panel, vec.I8.as_pointer()), [I64(row * PANEL_ROW_BYTES)]), words)


@primitive(types.none)
def interleave(builder: Any, source: Any, stride: Any, panel: Any) -> None:
    """32 values from each of two rows become two steps of a panel's depth."""
    kind = ir.VectorType(source.type.pointee, PANEL)
    rows = [read(builder, _at(builder, source, row, stride), kind) for row in (0, 1)]
    paired = source.stored != types.float32
    order = [i // 2 + i % 2 * PANEL if paired else i for i in range(2 * PANEL)]
    write(builder, panel, vec.shuffle(builder, rows[0], rows[1], order))
