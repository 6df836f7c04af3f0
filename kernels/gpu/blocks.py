"""What the kernels share: padded loads and stores, and the widening of quantized values."""

# pyright: reportArgumentType=none, reportAttributeAccessIssue=none, reportCallIssue=none
# pyright: reportAssignmentType=none, reportGeneralTypeIssues=none, reportOperatorIssue=none

from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl

# Triton's values are typed only once it traces a kernel. Constants are written in capitals.
if TYPE_CHECKING:
    Pointer = Any
    Block = Any
    Scalar = Any
else:
    Pointer = Block = Scalar = tl.tensor
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
triton.knobs.language.default_fp_fusion = True  # Triton 3.10 turns it off


@triton.constexpr_function
def power_of_two(size: Any) -> Any:
    return 1 << (size - 1).bit_length()


@triton.constexpr_function
def padded(size: Any) -> Any:
    """Blocks are powers of two, and a dot sums at least 16 products."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def silu(x: Block) -> Block:
    return x / (1 + tl.exp(tl.minimum(-x, 80)))


@triton.jit
def load_fields(record: Pointer, COUNT: tl.constexpr) -> Scalar:
    fields = ()
    for field in tl.static_range(COUNT):
        fields += (tl.load(record + field),)
    return fields


@triton.jit
def load_rows(rows: Pointer, live: Block, width: Scalar, PADDED: tl.constexpr) -> Block:
    """[rows, PADDED] from a pointer to each row. What is not live, or is padding, reads as 0."""
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(rows[:, None] + columns, mask=live[:, None] & (columns < width), other=0.0)


@triton.jit
def store_rows(rows: Pointer, values: Block, live: Block, width: Scalar) -> None:
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(rows[:, None] + columns, values, mask=live[:, None] & (columns < width))


@triton.constexpr_function
def to_bf16_ptx(field: Any, bits: Any, fp8: Any) -> Any:
    """Widens one field of each half of a register. Triton's own casts take twice the instructions."""
    if fp8:
        # Extend the sign, move the bits to where bf16 has them, and multiply by 2^120 for the exponent's bias.
        steps = f"""prmt.b32 a, $1, 0, {"0xB391" if field else "0xA280"}; shl.b32 a, a, 4;
            and.b32 a, a, 0x87F087F0; mov.b32 b, 0x7B807B80; mov.b32 c, 0x80008000;"""
    elif bits == 8:
        # 128 plus the low seven bits, less 128 or, if the sign is set, 256. 0xEA is (x & y) | z.
        steps = f"""shr.b32 c, $1, {8 * field}; lop3.b32 a, c, 0x007F007F, 0x43004300, 0xEA;
            lop3.b32 c, c, 0x00800080, 0xC300C300, 0xEA; mov.b32 b, 0x3F803F80;"""
    else:
        # 64 plus the four bits, less 71.5.
        steps = f"""{"shr" if field else "shl"}.b32 a, $1, {abs(4 * field - 1)};
            lop3.b32 a, a, 0x001E001E, 0x42804280, 0xEA; mov.b32 b, 0x3F803F80; mov.b32 c, 0xC28FC28F;"""
    return f"{{ .reg .b32 a, b, c; {steps} fma.rn.bf16x2 $0, a, b, c; }}"


@triton.jit
def widen(words: Block, FIELD: tl.constexpr, BITS: tl.constexpr, FP8: tl.constexpr, DTYPE: tl.constexpr) -> Block:
    """One field of each 16-bit word: an int8, an fp8, or one of the 16 levels from -7.5 to 7.5.

    Narrow values are loaded in words because a GPU moves whole tiles of those from shared memory to a dot,
    even transposed, but would fetch bytes one at a time.
    """
    if DTYPE.is_bf16() and not INTERPRETED:
        values = tl.inline_asm_elementwise(to_bf16_ptx(FIELD, BITS, FP8), "=r,r", [words], tl.bfloat16, True, 2)
    elif FP8:
        values = (words >> 8 * FIELD).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(DTYPE)
    elif BITS == 8:
        values = (words >> 8 * FIELD).to(tl.int8).to(DTYPE)
    else:
        values = ((words >> 4 * FIELD & 15).to(tl.float32) - 7.5).to(DTYPE)
    return values
