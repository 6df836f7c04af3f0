"""Sends all of a step's arrays to the device in one copy, and replays graphs over them."""

from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor, float32

from ..kernels.cpu import replay
from .device import Device

ALIGNMENT = 4  # values; Triton compiles another kernel for a pointer that is not 16-byte aligned
_PADDING = [np.zeros(count, np.int32) for count in range(ALIGNMENT)]

Arrays = Mapping[str, np.ndarray]  # of int32 or float32
Tensors = dict[str, Tensor]
Work = Callable[[Tensors], Tensor]
Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]


def upload(device: Device, arrays: Arrays) -> Tensors:
    return _views(device.upload(_join(arrays)), arrays)


class Graph:
    """`work`, captured once, for arrays of the names and shapes that `example` has."""

    def __init__(self, device: Device, work: Work, example: Arrays, capture: Capture | None = None) -> None:
        self._device, self._buffer = device, device.upload(_join(example))
        inputs = _views(self._buffer, example)
        self._replay = (capture or device.capture)(lambda: work(inputs))

    def __call__(self, arrays: Arrays) -> Tensor:
        self._device.upload(_join(arrays), into=self._buffer)
        return self._replay()


class Recordings:
    """For a CPU, where padding costs as much as real rows: graphs for the exact shapes that keep coming up."""

    MAX_TOKENS = 64  # in larger steps, Python's share is small
    SIGHTINGS = 4  # before shapes are worth the time that recording takes
    KEPT = 64

    def __init__(self, device: Device, work: Work) -> None:
        self._device, self._work = device, work
        self._recent: dict[tuple, Graph | int] = {}  # least recently used first

    def find(self, arrays: Arrays) -> Graph | None:
        if len(arrays["tokens"]) > self.MAX_TOKENS:
            return None
        shapes = tuple((name, array.shape) for name, array in arrays.items())
        found = self._recent.pop(shapes, 0)
        if isinstance(found, int) and (found := found + 1) == self.SIGHTINGS:
            found = Graph(self._device, self._work, arrays, replay.capture)
        self._recent[shapes] = found
        if len(self._recent) > self.KEPT:
            del self._recent[next(iter(self._recent))]
        return None if isinstance(found, int) else found


def _join(arrays: Arrays) -> np.ndarray:
    parts = []
    for array in arrays.values():
        parts += array.ravel().view(np.int32), _PADDING[-array.size % ALIGNMENT]
    return np.concatenate(parts)


def _views(buffer: Tensor, arrays: Arrays) -> Tensors:
    views, start = {}, 0
    for name, array in arrays.items():
        view = buffer[start : start + array.size]
        view = view.view(float32) if array.dtype == np.float32 else view
        views[name] = view if array.ndim == 1 else view.view(array.shape)
        start += array.size + -array.size % ALIGNMENT
    return views
