"""Compiles kernels, and keeps them on disk.

A kernel is `function(job, task, scratch)`. It is called once for each task of a launch, like a GPU program.
`job` is declared as a NamedTuple and passed as 64-bit words, so that a launch converts no tensors.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from types import FunctionType
from typing import Annotated, Any, NamedTuple, get_args

import numba
import torch
from numba import types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_getattr_generic, models, register_model

from .vectors import BF16, FEATURES, FP16, I64, INT8

# Fields of a job that hold addresses. 0 stands for an absent tensor.
Values = Annotated[Any, None]  # in the model's dtype
Floats = Annotated[Any, types.float32]
Ints = Annotated[Any, types.int32]
Longs = Annotated[Any, types.int64]
Bytes = Annotated[Any, INT8]
Kernel = Callable[[Any, int, Any], None]

STORED = {torch.float32: types.float32, torch.bfloat16: BF16, torch.float16: FP16}
PACKAGE = Path(__file__).parent


class View(NamedTuple):
    """[tokens, heads, dim]"""

    data: Values
    stride: int
    head_stride: int


def _leaves(field: Any) -> Iterator[Any]:
    if hasattr(field, "_fields"):
        for inner in field.__annotations__.values():
            yield from _leaves(inner)
    else:
        yield field


class JobType(types.Type):
    """The address of a job's words. A NamedTuple inside it is laid out in place."""

    def __init__(self, fields: Any, stored: Any) -> None:
        self.members: dict[str, tuple[int, Any]] = {}
        word = 0
        for name, field in fields.__annotations__.items():
            if hasattr(field, "_fields"):
                kind = JobType(field, stored)
            else:
                kind = {int: types.int64, float: types.float64}.get(field)
            self.members[name] = word, kind or types.CPointer(get_args(field)[1] or stored)
            word += len(list(_leaves(field)))
        super().__init__(f"{fields.__name__}({stored})")


@register_model(JobType)
class JobModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: JobType) -> None:
        super().__init__(manager, kind, I64.as_pointer())


@infer_getattr
class JobAttributes(AttributeTemplate):
    key = JobType

    def generic_resolve(self, job: JobType, name: str) -> Any:
        return job.members[name][1]


@lower_getattr_generic(JobType)
def _read_member(context: Any, builder: Any, job: JobType, words: Any, name: str) -> Any:
    word, kind = job.members[name]
    address = builder.gep(words, [I64(word)])
    if isinstance(kind, JobType):
        return address
    value = builder.load(builder.bitcast(address, context.get_value_type(kind).as_pointer()))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


@cache
def _fingerprint() -> str:
    sources = [path.read_bytes() for path in sorted(PACKAGE.glob("*.py"))]
    return hashlib.sha256(repr((sources, sorted(FEATURES))).encode()).hexdigest()[:16]


@cache
def compile_function(function: Any, *arguments: Any) -> Any:
    # Numba only notices edits to the function's own file, and processes that add variants of one function
    # at once can overwrite each other's. So each variant of each version has a name, and files, of its own.
    variant = FunctionType(function.__code__, function.__globals__)
    variant.__qualname__ = f"{function.__name__}_{getattr(arguments[0], 'name', '')}_{_fingerprint()}"
    options = {"error_model": "numpy", "_nrt": False}
    with suppress(RuntimeError, OSError, EOFError, UnpicklingError):  # nowhere to write, or a file was cut off
        return numba.cfunc(types.void(*arguments), cache=True, **options)(variant)
    return numba.cfunc(types.void(*arguments), **options)(variant)


@cache
def compile_kernel(kernel: Kernel, dtype: torch.dtype) -> tuple[int, str]:
    """The kernel's address, and the `struct` codes of its job."""
    fields = kernel.__annotations__["job"]
    leaves = list(_leaves(fields))
    job = JobType(fields, STORED[dtype] if any(leaf is Values for leaf in leaves) else None)
    compiled = compile_function(kernel, job, types.int64, types.CPointer(INT8))
    return compiled.address, "".join("d" if leaf is float else "q" for leaf in leaves)
