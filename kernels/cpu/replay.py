"""The CPU's counterpart of a CUDA graph: a step's launches, recorded once and then run with no Python between."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Recording(TorchDispatchMode):
    """Collects launches instead of running them. torch's own operations are kept, to be called between them."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[partial[Any]] = []
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Memory that lasts as long as the recording. It is handed out again once the tensor has died."""
        free = self._free[size := torch.Size(shape).numel() * dtype.itemsize]
        memory = free.pop() if free else np.empty(size + 64, np.uint8)
        lease = memory[-memory.ctypes.data % 64 :][:size]
        weakref.finalize(lease, free.append, memory).atexit = False
        return torch.frombuffer(lease, dtype=dtype).view(shape)

    def add(self, run: Callable[[bytes], None], launch: bytes) -> None:
        """Launches that follow each other become one run."""
        earlier = self.steps.pop().args[0] if self.steps and self.steps[-1].func == run else b""
        self.steps.append(partial(run, earlier + launch))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **(kwargs or {}))
        result = call()
        results = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if func._schema.is_mutable:
            self.steps.append(call)
        elif not (func.is_view and results[0].untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()):
            self.steps.append(partial(_recompute, call, results))
        return result


def _recompute(call: Callable[[], Any], results: list[Tensor]) -> None:
    for kept, new in zip(results, (call(),) if len(results) == 1 else call(), strict=True):
        kept.copy_(new)


RECORDING: ContextVar[Recording | None] = ContextVar("recording", default=None)


def capture(work: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A function that does `work` on the same tensors. `work` may not look at values, nor talk to other ranks."""
    recording = Recording()
    outside = RECORDING.set(recording)
    try:
        with recording:
            result = work()
    finally:
        RECORDING.reset(outside)

    def replay() -> Tensor:
        for step in recording.steps:
            step()
        return result

    return replay
