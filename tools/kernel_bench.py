"""The device that kernels are timed on: random inputs, a backend and a clock."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import triton
from torch import Tensor

from ..configs.layout import AttentionShape, CacheLayout, plan_layout
from ..configs.retention import Retention
from ..engine.device import open_device
from ..kernels.gpu.backend import TritonBackend
from ..kernels.gpu.launches import Entries

Call = Callable[[], Tensor]
GQA = AttentionShape(32, 8, 128, 128, Retention())


@dataclass
class Bench:
    """On a CPU everything shrinks, so that the interpreter can rehearse it."""

    device: torch.device
    entries: Entries | None = None

    def __post_init__(self) -> None:
        self.tiny = self.device.type == "cpu"
        self.dtype, self.layers = (torch.float32, 1) if self.tiny else (torch.bfloat16, 4)

    @classmethod
    def open(cls, rehearse: bool) -> "Bench":
        return cls(open_device("cpu" if rehearse else "cuda").torch_device)

    @property
    def machine(self) -> dict[str, str]:
        return {"gpu": open_device(self.device.type).name, "torch": torch.__version__, "triton": triton.__version__}

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def put(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int32)).to(self.device)

    def backend(self, layout: CacheLayout | None = None) -> TritonBackend:
        return TritonBackend(self.device, self.dtype, layout or plan_layout([GQA], "auto", 2), self.entries)

    def arena(self, pages: int, layout: CacheLayout) -> Tensor:
        return self.random(pages, layout.page_bytes // self.dtype.itemsize).view(torch.uint8)

    def time(self, calls: Sequence[Call]) -> tuple[float, Tensor]:
        """The median seconds of a call, replayed in a graph so that the host's time does not count, and a result."""
        device, rounds = open_device(self.device.type), 1 if self.tiny else 4
        replay = device.capture(lambda: [call() for call in [*calls] * rounds].pop())
        marks, result = [device.mark()], replay()
        for _ in range(0 if self.tiny else 8):
            marks.append(device.mark())
            replay()
        marks.append(device.mark())
        marks[-1].synchronize()
        milliseconds = statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))
        return milliseconds / 1000 / rounds / len(calls), result.float().clone()
