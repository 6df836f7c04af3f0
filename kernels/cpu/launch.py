"""Runs kernels on torch's own OpenMP threads, so that two pools never compete.

A program is the address of the threads' shared memory, launches, and 0. A launch is (its words, kernel, tasks,
job). Thread 0 hands out one launch at a time, and goes on when its tasks are done. It does not wait for the other
threads themselves, as a barrier would: on a busy machine, some have no core.
"""

import ctypes
import mmap
import platform
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types

from ...configs.errors import OctavoError
from ...configs.machine import cores_within_quota
from .jobs import Kernel, Longs, compile_function, compile_kernel
from .replay import RECORDING
from .vectors import FEATURES, I32, I64, call, device_function, primitive

# Words of the shared memory, each on cache lines of its own. Thread t's count of tasks left is word LEFT + t * LINE.
LINE = 16
LAUNCH, UNFINISHED, ENDED, LEFT = range(0, 4 * LINE, LINE)
SCRATCH_WORDS = 2 << 20  # for each thread. The sampler needs the most: 12 bytes for each token of the vocabulary.
SPINS_BEFORE_YIELD = 1024
END = bytes(8)

_thread = primitive(types.int64)(lambda builder: builder.sext(call(builder, "omp_get_thread_num", I32), I64))
_threads = primitive(types.int64)(lambda builder: builder.sext(call(builder, "omp_get_num_threads", I32), I64))
_yield = primitive(types.none)(lambda builder: call(builder, "sched_yield", I32))
_pause = primitive(types.none)(lambda b: "+sse2" in FEATURES and call(b, "llvm.x86.sse2.pause", ir.VoidType()))
_subtract = primitive(types.int64)(lambda builder, word, count: builder.atomic_rmw("sub", word, count, "acq_rel"))
_peek = primitive(types.int64)(lambda builder, word: builder.load_atomic(word, "acquire", 8))
_publish = primitive(types.none)(lambda builder, word, value: builder.store_atomic(value, word, "release", 8))
_pointer = primitive(types.CPointer(types.int64))(lambda builder, word: builder.inttoptr(word, I64.as_pointer()))
_address = primitive(types.int64)(lambda builder, pointer: builder.ptrtoint(pointer, I64))


@primitive(types.none)
def _call_kernel(builder: Any, address: Any, *args: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    builder.call(builder.inttoptr(address, kind.as_pointer()), args)


@device_function
def _idle(spins: int) -> int:
    _pause()
    if spins % SPINS_BEFORE_YIELD == SPINS_BEFORE_YIELD - 1:
        _yield()
    return spins + 1


@device_function
def _first_task(tasks: int, thread: int, threads: int) -> int:
    return (tasks * thread + threads - 1) // threads


@device_function
def _take_tasks(shared: Longs, thread: int, threads: int) -> None:
    """Each thread has a run of the tasks, so that it reads memory in order. After those, it helps the others."""
    for turn in range(threads):
        owner, done = (thread + turn) % threads, 0
        while _peek(shared + LEFT + owner * LINE) > 0:
            left = _subtract(shared + LEFT + owner * LINE, 1)
            if left > 0:
                launch = _pointer(shared[LAUNCH])  # which cannot change while this thread has a task
                task = _first_task(launch[2], owner + 1, threads) - left
                _call_kernel(launch[1], launch + 3, task, shared + (thread + 1) * SCRATCH_WORDS)
                done += 1
        if done:
            _subtract(shared + UNFINISHED, done)


def _work(program: Longs) -> None:
    thread, threads, shared, launch, spins = _thread(), _threads(), _pointer(program[0]), program + 1, 0
    while thread > 0:
        if _peek(shared + LEFT + thread * LINE) > 0:
            _take_tasks(shared, thread, threads)
            spins = 0
        elif _peek(shared + ENDED):
            return
        spins = _idle(spins)
    while launch[0]:
        tasks, spins = launch[2], 0
        shared[LAUNCH], shared[UNFINISHED] = _address(launch), tasks
        for owner in range(threads):
            share = _first_task(tasks, owner + 1, threads) - _first_task(tasks, owner, threads)
            _publish(shared + LEFT + owner * LINE, share)
        _take_tasks(shared, 0, threads)
        launch = launch + launch[0]
        _publish(shared + ENDED, 0 if launch[0] else 1)
        while _peek(shared + UNFINISHED):
            spins = _idle(spins)


@cache
def _openmp() -> Any:
    library = ctypes.CDLL(torch._C.__file__)  # symbols are also looked up in what it links to
    if not hasattr(library, "GOMP_parallel"):
        raise OctavoError("The CPU backend needs a build of torch with OpenMP.")
    for name in ("omp_get_thread_num", "omp_get_num_threads"):
        binding.add_symbol(name, ctypes.cast(getattr(library, name), ctypes.c_void_p).value)
    library.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
    return library


def allowed_threads() -> int:
    return cores_within_quota(min(torch.get_num_threads(), _usable_cores()))


def _usable_cores() -> int:
    """Without MKL, as on Arm, torch's own count ignores the cores that the process is confined to."""
    return _openmp().omp_get_num_procs()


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
        if dtype == torch.float16 and platform.machine() == "x86_64" and "+f16c" not in FEATURES:
            raise OctavoError("This CPU cannot convert float16. Use --dtype bfloat16 or float32.")
        self._dtype, self._threads, self._parallel = dtype, allowed_threads(), _openmp().GOMP_parallel
        torch.set_num_threads(self._threads)
        self._work = compile_function(_work, types.CPointer(types.int64)).address
        shared = reserve((self._threads + 1) * SCRATCH_WORDS * 8)
        self._shared, self._header = shared.view(torch.int64).numpy().data, struct.pack("q", shared.data_ptr())
        self._kernels: dict[Kernel, tuple[Callable[..., bytes], int, int]] = {}

    def load(self, kernel: Kernel) -> tuple[Callable[..., bytes], int, int]:
        address, codes = compile_kernel(kernel, self._dtype)
        return self._kernels.setdefault(kernel, (struct.Struct(f"3q{codes}").pack, 3 + len(codes), address))

    def launch(self, kernel: Kernel, tasks: int, *job: float) -> None:
        """Returns when all tasks are done, unless it is being recorded. `job` is the kernel's fields, flattened."""
        pack, words, address = self._kernels.get(kernel) or self.load(kernel)
        if recording := RECORDING.get():
            recording.add(self._run, pack(words, address, tasks, *job))
        else:
            self._run(pack(words, address, tasks, *job), tasks > 1)

    def _run(self, launches: bytes, together: bool = True) -> None:
        self._shared[ENDED] = 0
        self._parallel(self._work, self._header + launches + END, self._threads if together else 1, 0)
