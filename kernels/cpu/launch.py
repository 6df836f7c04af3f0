"""Compiles kernels, and runs them on torch's own OpenMP threads so that two pools never compete.

A kernel is `function(job, task, scratch)`. It is called once for each task of a launch, like a GPU program.
`job` is declared as a NamedTuple and passed as 64-bit words, so that a launch converts no tensors.
"""

import ctypes
import hashlib
import mmap
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, NamedTuple, get_args

import numba
import torch
from llvmlite import binding, ir
from numba import types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_getattr_generic, models, register_model

from ...configs.errors import OctavoError
from .replay import RECORDING
from .vectors import BF16, FEATURES, FP16, I32, I64, INT8, call, primitive

# Fields of a job that hold addresses. 0 stands for an absent tensor.
Values = Annotated[Any, None]  # in the model's dtype
Floats = Annotated[Any, types.float32]
Ints = Annotated[Any, types.int32]
Longs = Annotated[Any, types.int64]
Bytes = Annotated[Any, INT8]
Kernel = Callable[[Any, int, Any], None]

STORED = {torch.float32: types.float32, torch.bfloat16: BF16, torch.float16: FP16}
SCRATCH_BYTES = 64 << 20  # of address space a thread; only what a kernel touches becomes memory
COUNTER_WORDS = 16  # each thread's counter has cache lines of its own
END = bytes(8)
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
def _openmp() -> Any:
    library = ctypes.CDLL(torch._C.__file__)  # symbols are also looked up in what it links to
    if not hasattr(library, "GOMP_parallel"):
        raise OctavoError("The CPU backend needs a build of torch with OpenMP.")
    for name in ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier"):
        binding.add_symbol(name, ctypes.cast(getattr(library, name), ctypes.c_void_p).value)
    library.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
    return library


@cache
def _fingerprint() -> str:
    sources = [path.read_bytes() for path in sorted(PACKAGE.glob("*.py"))]
    return hashlib.sha256(repr((sources, sorted(FEATURES))).encode()).hexdigest()[:16]


@cache
def _compile(function: Any, *arguments: Any) -> Any:
    # Numba only notices edits to the function's own file, and processes that add variants of one function
    # at once can overwrite each other's. So each variant of each version has a name, and files, of its own.
    variant = FunctionType(function.__code__, function.__globals__)
    variant.__qualname__ = f"{function.__name__}_{getattr(arguments[0], 'name', '')}_{_fingerprint()}"
    options = {"error_model": "numpy", "_nrt": False}
    with suppress(RuntimeError, OSError):  # nowhere to write
        return numba.cfunc(types.void(*arguments), cache=True, **options)(variant)
    return numba.cfunc(types.void(*arguments), **options)(variant)


_thread = primitive(types.int64)(lambda builder: builder.sext(call(builder, "omp_get_thread_num", I32), I64))
_threads = primitive(types.int64)(lambda builder: builder.sext(call(builder, "omp_get_num_threads", I32), I64))
_barrier = primitive(types.none)(lambda builder: call(builder, "GOMP_barrier", ir.VoidType()))
_count_down = primitive(types.int64)(lambda builder, left: builder.atomic_rmw("sub", left, I64(1), "monotonic"))
_peek = primitive(types.int64)(lambda builder, left: builder.load_atomic(left, "monotonic", 8))
_reset = primitive(types.none)(lambda builder, left, count: builder.store_atomic(count, left, "monotonic", 8))
_pointer = primitive(types.CPointer(types.int64))(lambda builder, word: builder.inttoptr(word, I64.as_pointer()))


@primitive(types.none)
def _call_kernel(builder: Any, address: Any, *args: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    builder.call(builder.inttoptr(address, kind.as_pointer()), args)


def _work(program: Longs) -> None:
    """Every thread runs this. `program` is (counters, scratch), launches, then 0.

    A launch is (its words, kernel, tasks, job). Each thread has an equal run of the tasks, so that it reads
    memory in order. When it has done those, it helps the others.
    """
    thread, threads = _thread(), _threads()
    counters, scratch = _pointer(program[0]), _pointer(program[1] + thread * SCRATCH_BYTES)
    launch = program + 2
    while launch[0]:
        tasks = launch[2]
        _reset(counters + thread * COUNTER_WORDS, tasks * (thread + 1) // threads - tasks * thread // threads)
        for turn in range(threads):
            owner = (thread + turn) % threads
            counter, end = counters + owner * COUNTER_WORDS, tasks * (owner + 1) // threads
            while _peek(counter) > 0:
                left = _count_down(counter)
                if left > 0:
                    _call_kernel(launch[1], launch + 3, end - left, scratch)
        launch = launch + launch[0]
        if launch[0]:
            _barrier()


def allowed_threads(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """torch's thread count, cut to the container's quota: threads beyond it get the whole process throttled."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((cgroups / name).read_text() for name in files).split())
            if quota > 0:
                return min(torch.get_num_threads(), max(1, quota // period))
    return torch.get_num_threads()


def reserve(size: int, huge: bool = False) -> torch.Tensor:
    """Zeroed bytes that take memory only once touched."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if huge:
        with suppress(AttributeError, OSError):  # the system has no huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Team:
    """Launches kernels for one dtype, from one Python thread at a time."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._stored = STORED[dtype]
        self.threads = allowed_threads()
        torch.set_num_threads(self.threads)
        self._parallel = _openmp().GOMP_parallel
        self._work = _compile(_work, types.CPointer(types.int64)).address
        self._alone = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self._work)
        self._memory = reserve(self.threads * COUNTER_WORDS * 8), reserve(self.threads * SCRATCH_BYTES)
        self._header = struct.pack("2q", *(memory.data_ptr() for memory in self._memory))
        self._kernels: dict[Kernel, tuple[Callable[..., bytes], int, int]] = {}

    def _load(self, kernel: Kernel) -> tuple[Callable[..., bytes], int, int]:
        fields = kernel.__annotations__["job"]
        codes = "".join("d" if leaf is float else "q" for leaf in _leaves(fields))
        uses_dtype = any(leaf is Values for leaf in _leaves(fields))
        job = JobType(fields, self._stored if uses_dtype else None)
        compiled = _compile(kernel, job, types.int64, types.CPointer(INT8))
        self._kernels[kernel] = struct.Struct(f"3q{codes}").pack, 3 + len(codes), compiled.address
        return self._kernels[kernel]

    def launch(self, kernel: Kernel, tasks: int, *job: float) -> None:
        """Returns when all tasks are done. `job` is the flattened fields of the kernel's job."""
        pack, words, address = self._kernels.get(kernel) or self._load(kernel)
        launch = pack(words, address, tasks, *job)
        if recording := RECORDING.get():
            recording.add(self._run, launch)
        elif tasks > 1:
            self._run(launch)
        else:
            self._alone(self._header + launch + END)

    def _run(self, launches: bytes) -> None:
        self._parallel(self._work, self._header + launches + END, self.threads, 0)
