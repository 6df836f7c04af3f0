"""Safetensors files, each opened once: where their tensors lie, and their bytes."""

import math
import mmap
import os
import re
import weakref
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..configs.errors import OctavoError

PLAIN_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
DTYPES = PLAIN_DTYPES | {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}


class File:
    """Open for as long as anything refers to it."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


class Extent(NamedTuple):
    """Consecutive bytes of a file."""

    file: File
    start: int
    size: int


class Stored(NamedTuple):
    extent: Extent
    shape: tuple[int, ...]
    dtype: str

    def rows(self, span: range) -> "Stored":
        """A slice of the first dimension."""
        file, start, size = self.extent
        row_bytes = size // self.shape[0]
        extent = Extent(file, start + span.start * row_bytes, len(span) * row_bytes)
        return Stored(extent, (len(span), *self.shape[1:]), self.dtype)

    def mapped(self) -> Tensor:
        """Its pages leave the process's memory when the tensor is dropped."""
        file, start, size = self.extent
        lead = start % mmap.ALLOCATIONGRANULARITY
        try:
            pages = mmap.mmap(file.descriptor, lead + size, access=mmap.ACCESS_COPY, offset=start - lead)
        except (OSError, ValueError) as error:
            raise _damaged(file.path, error) from None
        raw, dtype = torch.frombuffer(pages, dtype=torch.uint8, offset=lead), DTYPES[self.dtype]
        return (raw.clone() if start % dtype.itemsize else raw).view(dtype).view(self.shape)


def read_header(path: Path) -> dict[str, Stored]:
    """Refuses a file that is cut off or damaged."""
    try:
        file, stored = File(path), {}
        with safe_open(path, "pt", backend="pread") as header:
            # safetensors gives no offsets, but has checked that the tensors fill the file to its end with no gap.
            end = os.fstat(file.descriptor).st_size
            for name in reversed(header.offset_keys()):
                view = header.get_slice(name)
                shape, dtype = tuple(view.get_shape()), view.get_dtype()
                size = math.prod(shape) * _bits(dtype) // 8
                end -= size
                stored[name] = Stored(Extent(file, end, size), shape, dtype)
    except (SafetensorError, OSError) as error:
        raise _damaged(path, error) from None
    return stored


def _bits(dtype: str) -> int:
    """The first number in the name of every dtype but BOOL."""
    number = re.search(r"\d+", dtype)
    return int(number[0]) if number else 8


def _damaged(path: Path, error: Exception) -> OctavoError:
    return OctavoError(f"{path} is cut off or damaged ({error}). Download it again.")
