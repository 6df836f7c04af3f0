"""Everything that only CUDA has, and its CPU twin. The rest of the engine is the same code on both."""

import gc
import mmap
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from ..configs.blueprint import Blueprint
from ..configs.errors import OctavoError
from ..configs.machine import free_ram
from .driver import explain_missing_cuda, gpu_is_expected

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

Copies = Sequence[tuple[Tensor, Tensor]]  # (target, source)


class Mark(Protocol):
    """A point in a queue of device work, as a CUDA event is."""

    def query(self) -> bool: ...
    def synchronize(self) -> None: ...
    def elapsed_time(self, end: Any, /) -> float: ...  # milliseconds


class PassedMark:
    def __init__(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "PassedMark", /) -> float:
        return 1000 * (end.time - self.time)


class Device:
    """The CPU, where work is done by the time that it has been issued."""

    has_graphs = False
    depth = 1  # steps that may be pending at once
    better_dtypes: Mapping[torch.dtype, torch.dtype] = {torch.float16: torch.float32}  # CPUs have no fp16 dot product

    def __init__(self, torch_device: str = "cpu") -> None:
        self.torch_device = torch.device(torch_device)
        self.name = torch_device

    def total_bytes(self) -> int | None:
        """None where the memory is the host's."""
        return None

    def free_bytes(self) -> int:
        return free_ram()

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """Runs `work`, and returns the memory that it needed for a while."""
        work()
        return 0

    def pick_dtype(self, blueprint: Blueprint) -> torch.dtype:
        stored = DTYPES.get(blueprint.model.dtype, torch.float32)
        return DTYPES.get(blueprint.settings.dtype) or self.better_dtypes.get(stored, stored)

    def allocate(self, nbytes: int) -> Tensor:
        if self.torch_device.type != "cpu":
            return torch.empty(nbytes, dtype=torch.uint8, device=self.torch_device)
        return torch.from_numpy(_aligned_bytes(nbytes))

    def touch(self, page: Tensor) -> None:
        """Memory is slow the first time that it is written, above all in a VM. This changes no byte."""
        if page.is_cpu:
            page[:: mmap.PAGESIZE].add_(0)

    def allocate_host(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8)

    def upload(self, array: np.ndarray, into: Tensor | None = None) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.to(self.torch_device) if into is None else into.copy_(tensor)

    def download(self, tensor: Tensor) -> Tensor:
        """Readable once a later mark has passed."""
        return tensor.clone()

    def mark(self) -> Mark:
        return PassedMark()

    def transfer(self, copies: Copies, to_host: bool, after: Mark | None = None) -> tuple[Mark, Mark]:
        """Copies beside later steps, but after the mark, which by default follows every step launched so far."""
        start = self.mark()
        for target, source in copies:
            target.copy_(source)
        return start, self.mark()

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A function that repeats `work` on the same tensors. Its result lasts until the next replay."""
        return work

    def release_graphs(self) -> None:
        """No graph may be replayed after this."""


class CudaDevice(Device):
    has_graphs = True
    depth = 2
    better_dtypes: Mapping[torch.dtype, torch.dtype] = {torch.float32: torch.bfloat16}

    def __init__(self, index: int = 0) -> None:
        if index >= (found := torch.cuda.device_count()):
            raise OctavoError(f"This needs {index + 1} CUDA device(s), and torch {torch.__version__} finds {found}.")
        super().__init__(f"cuda:{index}")
        torch.cuda.set_device(index)
        self.name = torch.cuda.get_device_name()
        self._streams = {to_host: torch.cuda.Stream() for to_host in (False, True)}  # PCIe runs both ways at once
        self._capture_stream = torch.cuda.Stream()
        # Graphs share a pool, and live until all are released: destroying one frees cuBLAS's workspace for the others.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info()[1]

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def peak_bytes(self, work: Callable[[], object]) -> int:
        # What the allocator reserves counts: with its fragments, that can be twice what tensors hold.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        work()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()

    def allocate_host(self, nbytes: int) -> Tensor:
        # Pinning holds a lock that kernel launches need, so the slow part, the first write, comes before it.
        memory, runtime = _aligned_bytes(nbytes), cast(Any, torch.cuda.cudart())
        memory[:: mmap.PAGESIZE] = 0
        with torch.cuda.device(self.torch_device):  # called from a thread of its own
            torch.cuda.check_error(runtime.cudaHostRegister(memory.ctypes.data, nbytes, 0))
        weakref.finalize(memory, runtime.cudaHostUnregister, memory.ctypes.data).atexit = False
        return torch.from_numpy(memory)

    def upload(self, array: np.ndarray, into: Tensor | None = None) -> Tensor:
        # Each upload has its own pinned buffer, which torch does not reuse before the copy has run.
        staged = torch.empty_like(torch.from_numpy(array), pin_memory=True)
        np.copyto(staged.numpy(), array)  # torch's own copy would wake its threads
        if into is None:
            return staged.to(self.torch_device, non_blocking=True)
        return into.copy_(staged, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=True)

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream())
        return event

    def transfer(self, copies: Copies, to_host: bool, after: Mark | None = None) -> tuple[Mark, Mark]:
        stream = self._streams[to_host]
        stream.wait_event(cast(torch.cuda.Event, after or self.mark()))
        with torch.cuda.stream(stream):
            start = self.mark()
            try:
                for target, source in copies:
                    target.copy_(source, non_blocking=True)
            except RuntimeError:
                stream.synchronize()  # the pages are about to be released
                raise
            return start, self.mark()

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), self._capture_stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()  # compiles kernels and sets up cuBLAS on this stream, which a capture may not do
        pool = self._graphs[0].pool() if self._graphs else None
        with _no_collection(), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            result = work()
        self._graphs.append(graph)
        torch.cuda.current_stream().wait_stream(stream)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def release_graphs(self) -> None:
        self._graphs.clear()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collected garbage may hold a graph or an event, and destroying one of those fails a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _aligned_bytes(count: int) -> np.ndarray:
    """Whole pages of the system's, shared with nothing else. NumPy asks for huge ones, and torch does not."""
    raw = np.empty(count + 2 * mmap.PAGESIZE, np.uint8)
    return raw[-raw.ctypes.data % mmap.PAGESIZE :][:count]


def open_device(choice: str, index: int = 0) -> Device:
    """`auto` takes the CPU only where there is no sign of a GPU: a large model would crawl there, unnoticed."""
    if choice == "cpu":
        return Device()
    if torch.cuda.is_available():
        return CudaDevice(index)
    if choice == "auto" and not gpu_is_expected():
        return Device()
    raise OctavoError(f"No GPU can be used: {explain_missing_cuda()} To run on the CPU, give --device cpu.")


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """torch's own advice is for people who can change the code."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise OctavoError(
            "The GPU ran out of memory. Another process may have taken some of it. If not, lower "
            "--gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs."
        ) from None
