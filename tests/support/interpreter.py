"""Makes Triton's interpreter (3.6 to 3.9) a stricter and truer stand-in for a GPU.

As shipped, it computes on the raw bits of bf16 and fp8, rounds to them wrongly, reads zeros where a GPU reads
anything, and lets a kernel touch any address. These patches are for tests: the product runs without them.
"""

import dataclasses
import functools

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# The types that NumPy lacks, which the interpreter holds as unsigned integers.
NARROW = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}
FP8_MAX = 448.0


@functools.cache
def install():
    """TRITON_INTERPRET=1 must be set before Triton is imported."""
    _compute_narrow_floats_in_fp32()
    _allow_run_time_loop_bounds()
    _check_bounds()
    _skip_repeated_work()


def _wrap(owner, name):
    """Replaces `owner.name` by the decorated function, which gets the original as its first argument."""

    def decorate(replacement):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))
        return replacement

    return decorate


def _is_narrow(dtype):
    return dtype.scalar.name in NARROW


def _widen(handle):
    if not _is_narrow(handle.dtype):
        return handle
    values = torch.from_numpy(np.array(handle.data)).view(NARROW[handle.dtype.scalar.name][0])
    return TensorHandle(values.float().numpy(), tl.float32)


def _narrow(values, dtype):
    """Rounds to nearest even. fp8 saturates, as a GPU's conversion does."""
    values = torch.from_numpy(np.array(values, np.float32))
    if dtype.scalar == tl.float8e4nv:
        values = values.clamp(-FP8_MAX, FP8_MAX)
    real, bits = NARROW[dtype.scalar.name]
    return TensorHandle(values.to(real).view(bits).numpy(), dtype.scalar)


def _compute_narrow_floats_in_fp32():
    InterpreterBuilder.get_bf16 = lambda self, value: _narrow([value], tl.bfloat16)
    InterpreterBuilder.create_fp_to_fp = lambda self, x, dtype, rounding: self.cast_impl(x, dtype)

    @_wrap(InterpreterBuilder, "cast_impl")
    def cast(original, self, x, dtype):
        return _narrow(_widen(x).data, dtype) if _is_narrow(dtype) else original(self, _widen(x), dtype)

    @_wrap(InterpreterBuilder, "binary_op")
    def binary(original, self, a, b, op):
        if not _is_narrow(a.dtype):
            return original(self, a, b, op)
        result = original(self, _widen(a), _widen(b), op)
        return result if result.data.dtype == bool else _narrow(result.data, a.dtype)

    @_wrap(InterpreterBuilder, "create_dot")
    def dot(original, self, a, b, *rest):
        return original(self, _widen(a), _widen(b), *rest)

    @_wrap(interpreter.ReduceOps, "sum")
    def total(original, self, x):
        assert not _is_narrow(x.dtype), "a sum of bf16 or fp8: cast to fp32 first"
        return original(self, x)


def _allow_run_time_loop_bounds():
    # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
    @_wrap(interpreter, "_patch_lang_tensor")
    def patch_tensor(original, tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _check_bounds():
    """Every unmasked access must be aligned and lie inside the one argument that its pointer came from."""

    @_wrap(interpreter, "_implicit_cvt")
    def convert(original, argument):
        converted = original(argument)
        if isinstance(argument, torch.Tensor):
            last = sum((size - 1) * step for size, step in zip(argument.shape, argument.stride(), strict=True))
            nbytes = (last + 1) * argument.element_size() if argument.numel() else 0
            converted.handle.attr["span"] = (argument.data_ptr(), nbytes)
        return converted

    def pass_span_on(name, source):
        @_wrap(InterpreterBuilder, name)
        def derive(original, self, *args):
            result = original(self, *args)
            if "span" in args[source].attr:
                result.attr["span"] = args[source].attr["span"]
            return result

    pass_span_on("create_splat", 1)
    for name in ("create_addptr", "create_broadcast", "create_expand_dims", "create_bitcast"):
        pass_span_on(name, 0)

    def check(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)]
        if "span" not in pointers.attr or not addresses.size:
            return
        start, nbytes = pointers.attr["span"]
        low, high = int(addresses.min()) - start, int(addresses.max()) - start
        if low < 0 or high >= nbytes:
            raise IndexError(f"bytes {low} to {high} of an argument of {nbytes} bytes")
        if (start + low) % max(1, pointers.get_element_ty().primitive_bitwidth // 8):
            raise IndexError(f"a misaligned access at byte {low}")

    @_wrap(InterpreterBuilder, "create_masked_load")
    def load(original, self, pointers, mask, other, *rest):
        check(pointers, mask)
        dtype = pointers.get_element_ty()
        if other is None and dtype.is_floating() and not mask.data.all():  # undefined on a GPU
            poison = TensorHandle(np.full(pointers.data.shape, np.nan, np.float32), tl.float32)
            other = self.cast_impl(poison, dtype)
        return original(self, pointers, mask, other, *rest)

    @_wrap(InterpreterBuilder, "create_masked_store")
    def store(original, self, pointers, values, mask, *rest):
        check(pointers, mask)
        return original(self, pointers, values, mask, *rest)


def _skip_repeated_work():
    # The overflow checks triple the cost of integer arithmetic, and the interpreter ignores their result.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patched = set()

    # Triton patches its whole language again for every launch and every nested call.
    @_wrap(interpreter, "_patch_lang")
    def patch_language(original, function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            original(function)
        return interpreter._LangPatchScope()
