"""Vectors of 16 floats for Numba, as portable LLVM IR. LLVM splits them to fit the machine's registers.

A pointer's type says how its values are stored. `load` widens them to fp32, and `store` rounds them.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_jitable, register_model

LANES = 16
LOG2_E = math.log2(math.e)
_CHOSEN = vars(config)["CPU_FEATURES"]  # by NUMBA_CPU_NAME or NUMBA_CPU_FEATURES
FEATURES = set((codegen.get_host_cpu_features() if _CHOSEN is None else _CHOSEN).split(","))
HAS_BF16_DOT = "+avx512bf16" in FEATURES

# Numba has no narrow floats, so an integer of the same size stands for each.
BF16, FP16, FP8, INT8 = types.uint16, types.int16, types.uint8, types.int8
I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

# Compiles a function into the kernels that call it.
device_function: Any = register_jitable(error_model="numpy", forceinline=True, _nrt=False, no_cfunc_wrapper=True)


class _BFloat(ir.Type):
    """llvmlite lacks LLVM's `bfloat`."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloat()


class VectorType(types.Type):
    def __init__(self, element: ir.Type) -> None:
        self.element = element
        super().__init__(f"vector({element})")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(kind.element, LANES))


VECTOR, MASK = VectorType(F32), VectorType(ir.IntType(1))


def primitive(result: Any, name: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *arguments)` callable from kernels, or the meaning of the operator `name`.

    `result` is a Numba type, or a function from the arguments' types to one (to None, to decline).
    Integers arrive as int64 and floats as fp32. A pointer arrives with its element type in `.stored`.
    """

    def register(emit: Callable[..., Any]) -> Any:
        def narrowed(kind: Any) -> Any:
            return {types.Integer: types.int64, types.Float: types.float32}.get(type(kind), kind)

        class Typing(AbstractTemplate):
            key = name or emit

            def generic(self, args: Any, kws: Any) -> Any:
                kinds = [narrowed(types.unliteral(kind)) for kind in args]
                returned = result if isinstance(result, types.Type) else result(*kinds)
                return returned and returned(*kinds)

            def get_impl_key(self, sig: Any) -> Any:
                return emit

        @lower_builtin(emit, types.VarArg(types.Any))
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            for value, kind in zip(args, signature.args, strict=True):
                value.stored = getattr(kind, "dtype", None)
            value = emit(builder, *args)
            return context.get_dummy_value() if signature.return_type == types.none else value

        infer_global(name or emit, types.Function(Typing))
        return emit

    return register


def call(builder: Any, name: str, result: ir.Type, *args: Any, flags: tuple[str, ...] = ()) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, fastmath=flags)


def shuffle(builder: Any, a: Any, b: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(order))(order))


def spread(builder: Any, x: Any) -> Any:
    """A scalar in every lane. A vector stays as it is."""
    if isinstance(x.type, ir.VectorType):
        return x
    if x.type == I64:
        x = builder.sitofp(x, F32)
    first = builder.insert_element(ir.VectorType(x.type, LANES)(ir.Undefined), x, I32(0))
    return shuffle(builder, first, first, [0] * LANES)


def read(builder: Any, pointer: Any, kind: ir.Type) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def widen(builder: Any, raw: Any, stored: Any) -> Any:
    if stored == BF16:
        return builder.bitcast(builder.shl(builder.zext(raw, WORDS), WORDS(16)), FLOATS)
    if stored == FP16:
        return builder.fpext(builder.bitcast(raw, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    if stored == INT8:
        return builder.sitofp(raw, FLOATS)
    if stored == FP8:
        # The sign, exponent and fraction move to their places in an fp32, whose exponent is biased by 120 more.
        bits = builder.and_(builder.shl(builder.sext(raw, WORDS), WORDS(20)), WORDS(0x87F00000))
        return builder.fmul(builder.bitcast(bits, FLOATS), FLOATS(2.0**120))
    return raw


def _drop_bits(builder: Any, x: Any, count: int) -> Any:
    """The bits of fp32 `x` without the last `count`, rounded to the nearest even."""
    bits = builder.bitcast(x, WORDS)
    odd = builder.and_(builder.lshr(bits, WORDS(count)), WORDS(1))
    return builder.lshr(builder.add(bits, builder.add(odd, WORDS(2 ** (count - 1) - 1))), WORDS(count))


def _narrow(builder: Any, x: Any, stored: Any) -> Any:
    halves, octets = ir.VectorType(I16, LANES), ir.VectorType(I8, LANES)
    if stored == FP16 or (stored == BF16 and HAS_BF16_DOT):
        element = ir.HalfType() if stored == FP16 else BFLOAT
        return builder.bitcast(builder.fptrunc(x, ir.VectorType(element, LANES)), halves)
    if stored == BF16:
        is_nan = builder.fcmp_unordered("uno", x, x)
        return builder.trunc(builder.select(is_nan, WORDS(0x7FC0), _drop_bits(builder, x, 16)), halves)
    if stored == INT8:  # the sum's last bits are the nearest integer
        return builder.trunc(builder.bitcast(builder.fadd(x, FLOATS(1.5 * 2**23)), WORDS), octets)
    if stored == FP8:
        bits = _drop_bits(builder, builder.fmul(x, FLOATS(2.0**-120)), 20)
        return builder.trunc(builder.or_(bits, builder.and_(builder.lshr(bits, WORDS(4)), WORDS(128))), octets)
    return x


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), spread(builder, builder.trunc(count, I32)))


def _masked(action: str, kind: Any) -> str:
    return f"llvm.masked.{action}.v{LANES}{kind.element.intrinsic_name}.p0"


@primitive(VECTOR)
def load(builder: Any, pointer: Any, count: Any = I64(LANES)) -> Any:  # noqa: B008
    """Touches only the first `count` values. Other lanes are 0."""
    kind = ir.VectorType(pointer.type.pointee, LANES)
    raw = cgutils.alloca_once(builder, kind)
    # Masked moves are slow on most machines, so whole vectors avoid them.
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(read(builder, pointer, kind), raw)
        with part:
            mask = _first_lanes(builder, count)
            builder.store(call(builder, _masked("load", kind), kind, pointer, I32(1), mask, kind(None)), raw)
    return widen(builder, builder.load(raw), pointer.stored)


@primitive(types.none)
def store(builder: Any, pointer: Any, x: Any, count: Any = I64(LANES)) -> None:  # noqa: B008
    raw = _narrow(builder, spread(builder, x), pointer.stored)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            write(builder, pointer, raw)
        with part:
            call(builder, _masked("store", raw.type), ir.VoidType(), raw, pointer, I32(1), _first_lanes(builder, count))


def _define(name: Any, result: VectorType, emit: Callable[..., Any]) -> None:
    @primitive(lambda *kinds: result if VECTOR in kinds else None, name)
    def apply(builder: Any, a: Any, b: Any) -> Any:
        return emit(builder, spread(builder, a), spread(builder, b))


for _name, _opcode in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _operator in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _define(_operator, VECTOR, lambda b, x, y, opcode=_opcode: getattr(b, opcode)(x, y, flags=["contract"]))
for _operator, _sign in {operator.lt: "<", operator.gt: ">", operator.ge: ">="}.items():
    _define(_operator, MASK, lambda b, x, y, sign=_sign: b.fcmp_ordered(sign, x, y))

splat = primitive(VECTOR)(lambda builder, x: spread(builder, x))
lane_numbers = primitive(VECTOR)(lambda builder: FLOATS([float(lane) for lane in range(LANES)]))
where = primitive(VECTOR)(lambda builder, mask, a, b: builder.select(mask, spread(builder, a), spread(builder, b)))
floor = primitive(VECTOR)(lambda builder, x: call(builder, f"llvm.floor.v{LANES}f32", FLOATS, x))
any_lane = primitive(types.boolean)(lambda b, mask: b.icmp_unsigned("!=", b.bitcast(mask, I16), I16(0)))


@primitive(VECTOR)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """`a` where either is NaN."""
    a, b = spread(builder, a), spread(builder, b)
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


@primitive(types.float32)
def total(builder: Any, x: Any) -> Any:
    return call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", F32, F32(-0.0), x, flags=("reassoc",))


@primitive(types.float32)
def largest(builder: Any, x: Any) -> Any:
    """`x` must have no NaN."""
    return call(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", F32, x, flags=("nnan",))


@primitive(VECTOR)
def butterfly(builder: Any, x: Any, size: Any) -> Any:
    """The unscaled Hadamard transform of every `size` lanes, or of all if there are fewer."""
    for step in (1, 2, 4, 8):
        signed = builder.fmul(x, FLOATS([-1.0 if lane & step else 1.0 for lane in range(LANES)]))
        mixed = builder.fadd(signed, shuffle(builder, x, x, [lane ^ step for lane in range(LANES)]))
        x = builder.select(builder.icmp_signed("<", I64(step), size), mixed, x)
    return x


# (2**x - 1) / x on [-0.5, 0.5], highest power first. The relative errors of 2**x are 1e-4 and 2e-7.
_ROUGH = (0.05500893, 0.24221096, 0.69328293)
_EXACT = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147)


@primitive(VECTOR)
def exp2(builder: Any, x: Any, target: Any = None) -> Any:
    """2**x for x < 127, and 0 from -127 down. Only as exact as `target` can store."""
    x = maximum(builder, x, FLOATS(-127.0))
    magic = FLOATS(1.5 * 2**23 + 127)  # the sum's last bits are the biased exponent
    shifted = builder.fadd(x, magic)
    fraction = builder.fsub(x, builder.fsub(shifted, magic))
    first, *others = _ROUGH if target is not None and target.stored == BF16 else _EXACT
    power = FLOATS(first)
    for coefficient in (*others, 1.0):
        power = call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, power, fraction, FLOATS(coefficient))
    return builder.fmul(power, builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS(23)), FLOATS))


@primitive(lambda *kinds: kinds[0] if isinstance(kinds[0], types.CPointer) else None, operator.add)
def _advance(builder: Any, pointer: Any, count: Any) -> Any:
    return builder.gep(pointer, [count])


@primitive(types.none)
def prefetch(builder: Any, pointer: Any) -> None:
    """Starts to read two cache lines. Any address will do."""
    for line in (0, 64):
        address = builder.gep(builder.bitcast(pointer, I8.as_pointer()), [I64(line)])
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


def _cast(stored: Any, element: ir.Type) -> Any:
    return primitive(types.CPointer(stored))(lambda builder, pointer: builder.bitcast(pointer, element.as_pointer()))


as_floats, as_bf16, as_int8, as_fp8 = _cast(types.float32, F32), _cast(BF16, I16), _cast(INT8, I8), _cast(FP8, I8)
as_type_of = primitive(lambda _, other: other)(lambda builder, pointer, other: builder.bitcast(pointer, other.type))
itemsize = primitive(types.int64)(lambda builder, pointer: I64(pointer.stored.bitwidth // 8))
is_given = primitive(types.boolean)(cgutils.is_not_null)


@device_function
def copy(source: Any, target: Any, count: int, scale: float) -> None:
    for i in range(0, count, LANES):
        store(target + i, load(source + i, count - i) * scale, count - i)


@device_function
def move(source: Any, target: Any, count: int) -> None:
    """Copies whole 32-bit words as they are."""
    words = count * itemsize(source) // 4
    for i in range(0, words, LANES):
        store(as_floats(target) + i, load(as_floats(source) + i, words - i), words - i)
