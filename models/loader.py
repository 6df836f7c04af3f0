"""Reads this rank's slices straight into the merged matrices that the kernels use."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..configs.tensors import FP8_BLOCK, WHOLE, Shard
from ..kernels.backend import Backend, Matrix, Packed
from .sources import Source


class Part(NamedTuple):
    """A module's weight or, given `like`, one piece of it when it is cut to that module's shape."""

    module: str
    piece: int = 0
    like: str | None = None


class Loader:
    def __init__(
        self,
        source: Source,
        backend: Backend,
        device: torch.device,
        dtype: torch.dtype,
        shard: Shard,
        on_tensor: Callable[[], object],
    ) -> None:
        self.backend, self.device, self.dtype, self.shard = backend, device, dtype, shard
        self._source, self._on_tensor = source, on_tensor

    def has(self, name: str) -> bool:
        return name in self._source.specs

    def can_cut(self, part: Part) -> bool:
        """Whether the piece can lie beside its like: with no bias, in the same format, and in whole FP8 blocks."""
        name, like = f"{part.module}.weight", f"{part.like}.weight"
        if self.has(f"{part.module}.bias") or (fp8 := self._source.is_fp8(name)) != self._source.is_fp8(like):
            return False
        # Of the whole tensor, since every rank must come to the same answer.
        return not fp8 or self._part_spans(part, WHOLE)[1].start % FP8_BLOCK == 0

    def tensor(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """Dequantized, if it is FP8."""
        return self._read(name, self._spans(name), dtype or self.dtype)

    def linear(self, *modules: str, gated: bool = False) -> Packed:
        """One matrix whose rows are those of all the modules, so that they take one matmul."""
        values, _, scales = self._merge([Part(module) for module in modules])
        return self.backend.pack(Matrix(values, self._bias(modules), scales), gated)

    def experts(self, experts: Sequence[Sequence[Part]], gated: bool = False) -> Packed:
        values, _, scales = self._merge([part for expert in experts for part in expert])
        by_expert = (len(experts), -1)
        scales = None if scales is None else scales.unflatten(0, by_expert)
        return self.backend.pack(Matrix(values.unflatten(0, by_expert), None, scales), gated)

    def _merge(self, parts: Sequence[Part]) -> Matrix:
        names, spans = (
            [f"{part.module}.weight" for part in parts],
            [self._part_spans(part, self.shard) for part in parts],
        )
        heights = [len(rows) for rows, _ in spans]
        fp8 = all(self._source.is_fp8(name) and self._source.specs[name].quantized for name in names)
        dtype = torch.float8_e4m3fn if fp8 else self.dtype
        values = torch.empty(sum(heights), len(spans[0][1]), dtype=dtype, device=self.device)
        for name, span, rows in zip(names, spans, values.split(heights), strict=True):
            if self._source.is_fp8(name) and not fp8:
                rows.copy_(self._read(name, span, dtype))
            else:
                self._fill(name, span, rows)
        if not fp8:
            return Matrix(values)
        scales = [self._source.scales(name, span).to(self.device) for name, span in zip(names, spans, strict=True)]
        blocks = max(part.shape[1] for part in scales)
        return Matrix(values, scales=torch.cat([part.expand(-1, blocks) for part in scales]))

    def _bias(self, modules: Sequence[str]) -> Tensor | None:
        if not any(self.has(f"{module}.bias") for module in modules):
            return None
        parts = []
        for module in modules:
            # Ranks' partial products are summed, so only one of them adds the bias.
            elsewhere = self._source.specs[f"{module}.weight"].axis == 1 and self.shard.rank > 0
            if self.has(f"{module}.bias") and not elsewhere:
                parts.append(self.tensor(f"{module}.bias"))
            else:
                rows = len(self._spans(f"{module}.weight")[0])
                parts.append(torch.zeros(rows, dtype=self.dtype, device=self.device))
        return torch.cat(parts)

    def _spans(self, name: str) -> tuple[range, ...]:
        return self._source.specs[name].spans(self.shard)

    def _part_spans(self, part: Part, shard: Shard) -> tuple[range, ...]:
        spec = self._source.specs[f"{part.like or part.module}.weight"]
        shifts = (part.piece * size * (axis == spec.axis) for axis, size in enumerate(spec.shape))
        spans = zip(spec.spans(shard), shifts, strict=True)
        return tuple(range(span.start + shift, span.stop + shift) for span, shift in spans)

    def _read(self, name: str, spans: Sequence[range], dtype: torch.dtype) -> Tensor:
        fp8 = self._source.is_fp8(name)
        out = torch.empty(*map(len, spans), dtype=torch.float8_e4m3fn if fp8 else dtype, device=self.device)
        self._fill(name, spans, out)
        return Matrix(out, scales=self._source.scales(name, spans).to(self.device)).dequantized(dtype) if fp8 else out

    def _fill(self, name: str, spans: Sequence[range], out: Tensor) -> None:
        self._source.fill(name, spans, out)
        self._on_tensor()
