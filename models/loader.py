"""Reads this rank's slices straight into the merged matrices that the kernels use."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..configs.tensors import Shard
from ..kernels.backend import Backend, Matrix, Packed
from .sources import Source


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

    def tensor(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """Dequantized, if it is FP8."""
        spans, dtype = self._spans(name), dtype or self.dtype
        fp8 = self._source.is_fp8(name)
        out = torch.empty(*map(len, spans), dtype=torch.float8_e4m3fn if fp8 else dtype, device=self.device)
        self._fill(name, out)
        return Matrix(out, scales=self._source.scales(name, spans).to(self.device)).dequantized(dtype) if fp8 else out

    def linear(self, *modules: str, gated: bool = False) -> Packed:
        """One matrix whose rows are those of all the modules, so that they take one matmul."""
        values, _, scales = self._merge(modules)
        return self.backend.pack(Matrix(values, self._bias(modules), scales), gated)

    def experts(self, modules: Sequence[Sequence[str]], gated: bool = False) -> Packed:
        values, _, scales = self._merge([module for expert in modules for module in expert])
        by_expert = (len(modules), -1)
        scales = None if scales is None else scales.unflatten(0, by_expert)
        return self.backend.pack(Matrix(values.unflatten(0, by_expert), None, scales), gated)

    def _merge(self, modules: Sequence[str]) -> Matrix:
        names = [f"{module}.weight" for module in modules]
        spans = [self._spans(name) for name in names]
        heights = [len(rows) for rows, _ in spans]
        fp8 = all(self._source.is_fp8(name) and self._source.specs[name].quantized for name in names)
        dtype = torch.float8_e4m3fn if fp8 else self.dtype
        values = torch.empty(sum(heights), len(spans[0][1]), dtype=dtype, device=self.device)
        for name, part in zip(names, values.split(heights), strict=True):
            if self._source.is_fp8(name) and not fp8:
                part.copy_(self.tensor(name))
            else:
                self._fill(name, part)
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

    def _fill(self, name: str, out: Tensor) -> None:
        self._source.fill(name, self._spans(name), out)
        self._on_tensor()
